"""What is fuzzed, and how inputs are damaged. The only allowed outcomes: a result or ModelError."""

import signal
import struct
from contextlib import contextmanager

import litelower
from litelower.planning.plan import Plan
from litelower_lowering.analysis.memory import check_planned_memory
from litelower_models.format.reader import read_model

BACKENDS = ["numpy", "jit"]
LARGEST_RUN_BYTES = 2**22
NOTABLE_WORDS = [*range(-2, 9), 16, 17, 127, 128, 255, 256, 2**15, 2**16, 2**31 - 1, -(2**31)]
NOTABLE_WORDS += struct.unpack(
    "<5i", struct.pack("<5f", 1e-38, -1, 3e38, float("inf"), float("nan"))
)


def sample_graphs(seeds):
    """The small ones among the generated models of every operator."""
    from support.generators import GENERATORS, cases

    found = (case.model for op in sorted(GENERATORS) for seed in seeds for case in cases(op, seed))
    return [model for model in found if len(model) <= 6000]


def damage(content, rng):
    """Overwrite a word or two. Most fields of a flatbuffer are aligned 32-bit words."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3]) if len(data) >= 12 else 0):
        at = 4 * rng.randrange(2, len(data) // 4)
        (old,) = struct.unpack_from("<i", data, at)
        new = rng.choice([*[rng.choice(NOTABLE_WORDS)] * 3, old + 1, old - 1, old + 4])
        new = new if rng.random() < 0.8 else old ^ 1 << rng.randrange(32)
        struct.pack_into("<I", data, at, new % 2**32)
    return bytes(data)


class EndlessLoop(BaseException):
    pass


@contextmanager
def bounded_loops(plan):
    """A valid WHILE may never end, so a model with one gets a second of processor time."""

    def stop(*_):
        raise EndlessLoop

    if any(step.name == "WHILE" for graph in plan.graphs for step in graph.steps):
        signal.signal(signal.SIGVTALRM, stop)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def exercise(content, backends=BACKENDS):
    """Read, validate and run `content`. Tell how far it got."""
    try:
        plan = Plan(read_model(content), backends, has_own_host=False)
        plan.raise_for_errors()
        # LiteRT's own kernels are not under test, and large tensors only cost time.
        is_foreign = any(step.verdict == "foreign" for graph in plan.graphs for step in graph.steps)
        if is_foreign or check_planned_memory(plan.entries.values(), LARGEST_RUN_BYTES):
            return "accepted"
        graph = plan.entries[0]
        inputs = litelower.random_inputs(graph)
        for backend in backends:
            with bounded_loops(plan):
                outputs = litelower.load(plan.model, [backend, "numpy"])(*inputs)
            for output, value in zip(outputs, graph.outputs, strict=True):
                assert value.dynamic or (output.shape, output.dtype) == (value.shape, value.dtype)
    except litelower.ModelError:
        return "refused"
    except EndlessLoop:
        return "accepted"
    return "ran"
