"""The verifier, which every other test runs too, must notice each kind of broken pass."""

from types import SimpleNamespace

import pytest

from litelower_lowering.backends.jit.ir.expressions import constant, load
from litelower_lowering.backends.jit.ir.views import temporary
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.passes.verifier import Verifier, VerifierError
from litelower_lowering.backends.jit.runtime.image import Image


def fill(view):
    return Elementwise(view, constant(1))


def copy(target, source):
    return Elementwise(target, load(source))


def register():
    view = temporary((8,))
    view.buffer.is_mutable = True
    return view


def test_it_runs_in_every_test():
    assert Image.verifier is Verifier


@pytest.mark.parametrize(
    ("kernels", "complaint"),
    [
        (lambda a, b: [copy(b, a), fill(a)], "nothing has written"),
        (lambda a, b: [fill(a.slice(0, 0, 7)), copy(b, a)], "nothing has written"),
        (lambda a, b: [fill(a), fill(a.slice(0, 0, 4, 2))], "writes an element again"),
        (lambda a, b: [fill(a.slice(0, 4, 5))], "outside a buffer"),
        (lambda a, b: [fill(a), Elementwise(b, load(a).apply("sqr"))], "unknown operation 'sqr'"),
        (lambda a, b: [fill(a), Elementwise(b, load(a).apply("add"))], "'add' of 1 arguments"),
        (lambda a, b: [fill(a), Elementwise(a, load(a) + 1)], "reads what it writes"),
    ],
)
def test_ill_formed_kernels(kernels, complaint):
    with pytest.raises(VerifierError, match=complaint):
        Verifier(kernels(temporary((8,)), temporary((8,))))


@pytest.mark.parametrize("order", [(1, 0, 2, 3, 4), (0, 2, 1, 3, 4), (0, 1, 2, 4, 3)])
def test_uses_of_a_mutable_buffer_keep_their_order(order):
    a = register()
    part, reads = a.slice(0, 0, 4), [copy(temporary((8,)), a) for _ in range(2)]
    kernels = [fill(a), fill(part), *reads, fill(a)]
    verifier = Verifier(kernels)
    verifier.check_items([kernels[i] for i in (0, 1, 3, 2, 4)], "swapping two reads")
    with pytest.raises(VerifierError, match=r"after a pass, the uses of .* in another order"):
        verifier.check_items([kernels[i] for i in order], "a pass")


def test_a_chain_of_strips_may_not_overwrite_its_input():
    a, b = register(), temporary((8,))
    kernels = [fill(a), copy(b, a), copy(a, b)]
    with pytest.raises(VerifierError, match="reads what its chain writes"):
        Verifier(kernels).check_schedule(SimpleNamespace(chains=[kernels[1:]]))
