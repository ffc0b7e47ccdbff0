"""The fused attention kernel: where it is found, what it gives, and what it leaves unread."""

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.kernels.attention import Attention
from litelower_lowering.backends.jit.kernels.reduction import SoftmaxKernel
from support import jit, oracle
from support.generators.control_flow import apply
from support.transformers import FORMS, Decoder, Encoder

pytestmark = jit.needs_jit


class Head:
    """Attention over `groups` caches, each of which `repeats` heads share."""

    def __init__(
        self,
        rows,
        keys,
        depth=16,
        width=16,
        *,
        groups=2,
        repeats=1,
        turned=(False, False),
        mask="added",
        copies=False,
        capped=False,
    ):
        b = self.b = litelower.Builder()
        self.mask, self.turned, heads = mask, turned, groups * repeats
        self.shapes = [(1, heads, rows, depth), (1, groups, keys, depth), (1, groups, keys, width)]
        stored = [
            (*s[:2], s[3], s[2]) if is_turned else s
            for s, is_turned in zip(self.shapes, (False, *turned), strict=True)
        ]
        q, k, v = map(b.input, stored)
        lead = (1, heads, rows) if copies else (1, groups, repeats * rows)
        if copies:
            k, v = (
                self.repeated(x, shape, repeats)
                for x, shape in zip((k, v), stored[1:], strict=True)
            )
        q, whole = self.reshape(q, (*lead, depth)), (1, heads, rows, keys)
        table = "BatchMatMulOptions"
        scores = self.reshape(
            apply(b, "BATCH_MATMUL", [q, k], (*lead, keys), "float32", table, adj_y=not turned[0]),
            whole,
        )
        scores = apply(b, "MUL", [scores, b.constant(depth**-0.5)], whole, "float32", "MulOptions")
        scores = apply(b, "TANH", [scores], whole) if capped else scores
        if mask == "added":
            inputs = [scores, b.input((1, 1, rows, keys))]
            scores = apply(b, "ADD", inputs, whole, "float32", "AddOptions")
        elif mask == "selected":
            inputs = [b.input((1, 1, rows, keys), "bool"), scores, b.constant(-10000.0)]
            scores = apply(b, "SELECT_V2", inputs, whole)
        weights = apply(b, "SOFTMAX", [scores], whole, "float32", "SoftmaxOptions", beta=0.7)
        inputs = [self.reshape(weights, (*lead, keys)), v]
        b.node("BATCH_MATMUL", inputs, [b.output((*lead, width))], table, adj_y=turned[1])

    def reshape(self, x, shape):
        return apply(self.b, "RESHAPE", [x, self.b.constant(list(shape))], shape)

    def repeated(self, x, shape, times):
        spread = (*shape[:2], times, *shape[2:])
        inputs = [self.reshape(x, (*shape[:2], 1, *shape[2:])), self.b.constant(list(spread))]
        return self.reshape(
            apply(self.b, "BROADCAST_TO", inputs, spread), (1, shape[1] * times, *shape[2:])
        )

    def inputs(self, visible, hidden=-1e30, spoil=False):
        """With `spoil`, the whole blocks of keys that no query sees are NaN."""
        rng = np.random.default_rng(0)
        arrays = [rng.normal(0, 1.5, shape).astype(np.float32) for shape in self.shapes]
        for start in range(0, visible.shape[1] - 31, 32) if spoil else ():
            if not visible[:, start : start + 32].any():
                arrays[1][:, :, start : start + 32] = arrays[2][:, :, start : start + 32] = np.nan
        arrays = [
            x.swapaxes(2, 3).copy() if t else x
            for x, t in zip(arrays, (False, *self.turned), strict=True)
        ]
        masks = {"added": np.where(visible, 0, hidden).astype(np.float32), "selected": visible}
        return arrays + ([masks[self.mask][None, None]] if self.mask else [])

    def expected(self, inputs, path="reference"):
        return oracle.run_litert(self.b.build(), [inputs], path)[0][0]


def causal(rows, keys, start, window=10**6):
    distance = start + np.arange(rows)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < window)


def kernels_of(model):
    with jit.image_for(jit.targets.host_target()) as images:
        run = litelower.load(model, ["jit"], fallback=False)
    assert run.report.partitions
    return [kernel for image in images for kernel in image.names]


def assert_fused(model, count=1):
    kernels = kernels_of(model)
    assert not any(isinstance(kernel, SoftmaxKernel) for kernel in kernels)
    assert sum(isinstance(kernel, Attention) for kernel in kernels) >= count


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_layout_and_mask_on_any_target(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rows, keys = pick(1, 1, 2, 5, 16, 17, 47, 70), pick(3, 32, 64, 77, 100, 300, 545)
    head = Head(
        rows, keys, pick(5, 16, 24, 64), pick(7, 16, 40, 64), repeats=pick(1, 3),
        turned=(pick(False, True), pick(False, True)), mask=pick("added", "selected", None),
        copies=pick(False, True), capped=pick(False, False, True),
    )  # fmt: skip
    assert_fused(head.b.build())
    inputs = head.inputs(
        causal(rows, keys, rng.integers(keys), pick(40, 10**6)) | (np.arange(keys) == 0),
        pick(-1e30, -np.inf, -1e9, -50),
    )
    with (
        jit.on_target(jit.NAMES[seed % len(jit.NAMES)]),
        jit.guard_pages("end" if seed % 3 else "start"),
        jit.eager_threads(),
    ):
        (actual,) = litelower.load(head.b.build(), ["jit"], num_threads=1 + seed % 2)(*inputs)
    oracle.assert_matches(actual, head.expected(inputs))


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize(("name", "rows"), [("avx512-vnni", 7), ("avx2", 4), ("neon", 3)])
def test_a_few_queries_over_a_long_cache(name, rows, turned):
    head = Head(rows, 2100, 32, 48, turned=turned, mask="added")
    inputs = head.inputs(causal(rows, 2100, 2045, 1500), -1e30)
    with jit.on_target(name), jit.guard_pages("end"):
        (actual,) = litelower.load(head.b.build(), ["jit"])(*inputs)
    oracle.assert_matches(actual, head.expected(inputs))


@pytest.mark.parametrize("mask", ["added", "selected"])
@pytest.mark.parametrize("rows", [1, 20])
def test_hidden_blocks_are_never_read(rows, mask):
    head, visible = Head(rows, 640, mask=mask, turned=(False, True)), causal(rows, 640, 300, 90)
    (actual,) = litelower.load(head.b.build(), ["jit"])(*head.inputs(visible, spoil=True))
    oracle.assert_matches(actual, head.expected(head.inputs(visible)))


@pytest.mark.parametrize(
    ("mask", "hidden"), [("added", -1e30), ("added", -np.inf), ("selected", 0)]
)
@pytest.mark.parametrize("rows", [2, 20])
def test_a_query_that_sees_nothing_gets_what_litert_gives(rows, mask, hidden):
    head, visible = Head(rows, 128, mask=mask), causal(rows, 128, 5)
    visible[1] = False
    (actual,) = litelower.load(head.b.build(), ["jit"])(*(inputs := head.inputs(visible, hidden)))
    # The reference's ADD turns -inf into the lowest float, and so hides the NaN.
    oracle.assert_matches(actual, head.expected(inputs, "xnnpack"))


@pytest.mark.parametrize("rows", [1, 20])
def test_a_mask_that_the_scores_outweigh_hides_nothing(rows):
    for mask, hidden in (("added", -1e4), ("selected", 0)):
        head = Head(rows, 128, mask=mask)
        inputs = head.inputs(causal(rows, 128, 3), hidden)
        inputs[0][...], inputs[1][:, :, :64], inputs[1][:, :, 100] = 1, -4096, 4096
        (actual,) = litelower.load(head.b.build(), ["jit"])(*inputs)
        oracle.assert_matches(actual, head.expected(inputs))


def test_scores_that_are_also_an_output_stay_in_memory():
    head = Head(4, 64)
    head.b.graph.outputs += (next(n for n in head.b.graph.nodes if n.op == "SOFTMAX").outputs[0],)
    inputs = head.inputs(causal(4, 64, 9))
    results = litelower.load(head.b.build(), ["jit"])(*inputs)
    for pair in zip(results, oracle.run_litert(head.b.build(), [inputs])[0], strict=True):
        oracle.assert_matches(*pair)


@pytest.mark.parametrize("form", FORMS)
def test_it_is_found_in_every_layer_of_a_decoder(form):
    assert_fused(Decoder("float32", form).build(), 1)


def test_it_is_found_in_an_encoder():
    assert_fused(Encoder("dynamic-int8").build())
