"""Seeded graphs of cache updates and moves, with outputs in the memory of their inputs."""

import numpy as np
import pytest

import litelower
from litelower.compiled_model import CompiledModel, CpuOptions, Options
from support import jit, oracle
from support.c_programs import Driver

SHAPE = ROWS, COLUMNS = 600, 256  # large enough to be used where it lies, and cut into strips


def shuffler(rng):
    """A model of exact operators, its inputs, and the input whose memory an output has."""
    b = litelower.Builder()
    caches = int(rng.integers(1, 4))
    tensors = [b.input(SHAPE) for _ in range(caches)]
    position, update = b.input([2], "int32"), b.input([2, COLUMNS])

    def pick():
        return tensors[rng.integers(len(tensors))]

    def ints(*values):
        return b.constant(np.array(values, np.int32))

    def rows(start, count):
        part = b.tensor([count, COLUMNS])
        b.node("SLICE", [pick(), ints(start, 0), ints(count, COLUMNS)], [part])
        return part

    for kind in rng.integers(6, size=rng.integers(2, 6)):
        x, y = pick(), b.tensor(SHAPE)
        match kind:
            case 0 | 1:
                b.node("DYNAMIC_UPDATE_SLICE", [x, rows(3, 8) if kind else update, position], [y])
            case 2:
                b.node("SUB", [x, pick()], [y], "SubOptions")
            case 3:
                b.node("REVERSE_V2", [x, ints(0)], [y])
            case 4:
                b.node("RESHAPE", [x, ints(*SHAPE)], [y])
            case 5:
                b.node("CONCATENATION", [rows(2, ROWS - 2), update], [y], "ConcatenationOptions")
        tensors.append(y)
    b.graph.outputs += tuple(dict.fromkeys([pick(), tensors[-1], pick()]))
    inputs = [rng.standard_normal(SHAPE, np.float32) for _ in range(caches)]
    inputs += [np.int32([5, 0]), rng.standard_normal((2, COLUMNS), np.float32)]
    orders = (rng.permutation(count).tolist() for count in (len(b.graph.outputs), caches))
    return b.build(), inputs, dict(zip(*orders, strict=False))


@pytest.mark.parametrize("seed", range(12))
def test_compiled_model_gives_what_litert_gives_in_separate_memory(seed):
    content, arrays, sharing = shuffler(np.random.default_rng(seed))
    options = Options(cpu_options=CpuOptions(num_threads=1 + seed % 2))
    model = CompiledModel.from_buffer(content, options=options)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(inputs, arrays, strict=True):
        buffer.write(array)
    for output, input in sharing.items():
        outputs[output] = inputs[input]
    for _ in range(3):
        (expected,) = oracle.run_litert(content, [arrays])
        model.run_by_index(0, inputs, outputs)
        for buffer, array in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(buffer.read(array.size, array.dtype), array.ravel())
        for output, input in sharing.items():
            arrays[input] = expected[output]


@jit.needs_jit
@pytest.mark.parametrize("seed", range(12, 16))
def test_an_object_file_gives_what_litert_gives_in_separate_memory(seed, tmp_path):
    content, arrays, sharing = shuffler(np.random.default_rng(seed))
    (expected,) = oracle.run_litert(content, [arrays])
    Driver(content, tmp_path).assert_same_bits([(None, arrays, expected)], 2, sharing)
