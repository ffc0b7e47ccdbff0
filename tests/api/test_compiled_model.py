"""`litelower.compiled_model`, beside LiteRT's."""

import gc
import pickle
import weakref

import ai_edge_litert.compiled_model as theirs
import numpy as np
import pytest

import litelower
import litelower.compiled_model as ours
from litelower_lowering.execution.alignment import aligned_zeros
from litelower_lowering.execution.programs import BufferedRunner
from support.transformers import Decoder

BACKENDS = [None, ["jit"], ["xnnpack", "numpy"], ["numpy"]]
host = ours.TensorBuffer.create_from_host_memory


def pair(shape=(2, 3), key="both", type="float32"):
    """z - a and z + a, with a signature that lists its names in another order."""
    b = litelower.Builder()
    z, a = (b.input(shape, type, name=name) for name in "za")
    y, c = (b.output(shape, type, name=name) for name in "yc")
    b.node("SUB", [z, a], [y], "SubOptions")
    b.node("ADD", [z, a], [c], "AddOptions")
    if key:
        b.signature(key)
        signature = b.model.signatures[0]
        signature.inputs, signature.outputs = {"A": a, "Z": z}, {"C": c, "Y": y}
    return b.build()


def numbers(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def contents(buffer):
    details = buffer.get_tensor_details()
    return buffer.read(int(np.prod(details["shape"])), details["dtype"]).reshape(details["shape"])


def test_it_has_all_that_litert_has():
    for name in ("CompiledModel", "TensorBuffer", "Environment"):
        instance = ours.CompiledModel.from_buffer(pair())
        mine = {"CompiledModel": instance, "Environment": instance.environment}.get(name)
        public = {each for each in dir(getattr(theirs, name)) if not each.startswith("_")}
        assert public <= set(dir(mine or ours.TensorBuffer))
    classes = [name for name, each in vars(theirs).items() if "litert" in str(each)]
    for name in classes:
        if name[0].isupper() and not name.endswith("Metrics"):
            assert hasattr(ours, name), name


@pytest.mark.parametrize("key", ["both", None])
@pytest.mark.parametrize("shape", [(2, 3), (-1, 3)])
def test_it_describes_a_model_as_litert_does(key, shape):
    def description(module):
        model = module.CompiledModel.from_buffer(pair(shape, key))
        (name,) = model.get_signature_list()
        found = [
            model.get_signature_list(),
            model.get_signature_by_index(0),
            model.get_num_signatures(),
            [model.get_signature_index(each) for each in (name, "", "other")],
            model.is_fully_accelerated(),
        ]
        for rows in (2, 5) if -1 in shape else (2,):
            for position in (0, 1):
                model.resize_input_tensor(position, [rows, 3])
            found += [
                model.get_input_tensor_details(name),
                model.get_output_tensor_details(name),
                model.get_input_buffer_requirements(1),
                model.get_output_buffer_requirements(1),
                [each.get_tensor_details() for each in model.create_input_buffers(0)],
                [each.get_tensor_details() for each in model.create_output_buffers(0)],
            ]
        if hasattr(theirs.CompiledModel, "get_delegation_metrics"):
            found.append(model.get_delegation_metrics())
        return found

    assert description(ours) == description(theirs)


MISUSES = {
    "Signature not found": lambda m, i, o: m.get_input_tensor_details("other"),
    "Input index out of range": lambda m, i, o: m.get_input_buffer_requirements(5),
    "Input tensor not found": lambda m, i, o: m.create_input_buffer_by_name("both", "q"),
    "Input buffer size mismatch": lambda m, i, o: m.run_by_index(0, i[:1], o),
    "Output buffer size mismatch": lambda m, i, o: m.run_by_index(0, i, o[:1]),
    "missing some output": lambda m, i, o: m.run_by_name("both", dict(Z=i[0], A=i[1]), {}),  # noqa: C408
    "not compatible with current shape": lambda m, i, o: m.resize_input_tensor(0, [4, 3]),
    "rank does not match": lambda m, i, o: m.resize_input_tensor(0, [6]),
    "Unknown input": lambda m, i, o: m.resize_input_tensor_by_name("both", "q", [2, 3]),
    "Unknown signature": lambda m, i, o: m.resize_input_tensor_by_name("q", "A", [2, 3]),
    "larger than the tensor buffer": lambda m, i, o: i[0].write(numbers(7)),
    "destination buffer is larger": lambda m, i, o: i[0].read(7, np.float32),
    "Unsupported dtype: float64": lambda m, i, o: i[0].write(np.ones(2)),
    "must be a NumPy array": lambda m, i, o: i[0].write([1.0]),
    "C-contiguous": lambda m, i, o: i[0].create_from_host_memory(numbers(2, 3).T),
    "has been destroyed": lambda m, i, o: (i[0].destroy(), m.run_by_index(0, i, o)),
    "Failed to invoke": lambda m, i, o: m.run_by_index(
        0, i, [o[0], o[0].create_from_host_memory(numbers(5))]
    ),
    "Cannot auto-resize": lambda m, i, o: m.run_by_index(
        0, [i[0], i[0].create_from_host_memory(numbers(3, 3))], o
    ),
    "Failed to load model from file": lambda m, i, o: m.from_file("no such file"),
    "either options or hardware_accel": lambda m, i, o: m.from_buffer(
        pair(), ours.HardwareAccelerator.CPU, options=ours.Options()
    ),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_raises_what_litert_raises(words):
    kinds = []
    for module in (ours, theirs):
        model = module.CompiledModel.from_buffer(pair())
        buffers = model.create_input_buffers(0), model.create_output_buffers(0)
        model.run_by_index(0, *buffers)
        model.run_by_index(0, *buffers)
        with pytest.raises((RuntimeError, ValueError), match=words) as caught:
            MISUSES[words](model, *buffers)
        kinds.append(caught.type)
    assert kinds[0] is kinds[1]


@pytest.mark.parametrize("wanted", [2, 3, 4, 5])
def test_it_refuses_other_hardware(wanted):
    accelerators = ours.HardwareAccelerator(wanted)
    message = f"only on the CPU, but this asks for the {'GPU' if wanted & 2 else 'NPU'}"
    with pytest.raises(RuntimeError, match=message):
        ours.CompiledModel.from_buffer(pair(), accelerators)
    with pytest.raises(RuntimeError, match=message):
        ours.CompiledModel.from_buffer(pair(), options=ours.Options(accelerators))


def test_mistakes_that_litert_lets_through_are_refused():
    with ours.CompiledModel.from_buffer(pair()) as model:
        inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
        with pytest.raises(RuntimeError, match="is float32, but its buffer holds int32"):
            model.run_by_index(0, [inputs[0], host(np.ones((2, 3), np.int32))], outputs)
        with pytest.raises(RuntimeError, match=r"missing some input TensorBuffers: \['Z'\]"):
            model.run_by_name("both", {"A": inputs[0]}, dict(zip("YC", outputs, strict=True)))
        with pytest.raises(RuntimeError, match="read-only"):
            model.run_by_index(0, inputs, [outputs[0], host(np.frombuffer(bytes(24), "f"))])
        with pytest.raises(RuntimeError, match="Signature not found"):
            model.get_signature_by_index(3)
        with pytest.raises(TypeError, match=r"litelower\.compiled_model\.TensorBuffer"):
            model.run_by_index(0, [inputs[0], numbers(2, 3)], outputs)
        model.run_by_index(0, inputs, outputs)
    with pytest.raises(RuntimeError, match="closed"):
        model.run_by_index(0, inputs, outputs)
    with pytest.raises(RuntimeError, match="not-tflite"):
        ours.CompiledModel.from_buffer(b"some other file")


def test_options_choose_threads_and_kernels():
    cpu = ours.CpuOptions(num_threads=2, kernel_mode=ours.CpuKernelMode.REFERENCE)
    with ours.Environment.create(runtime_path="anywhere") as environment:
        options = ours.Options(cpu_options=cpu)
        model = ours.CompiledModel.from_buffer(pair(), environment=environment, options=options)
    assert {node.backend for node in model.report.nodes} == {"numpy"}
    assert model._sizes.runtime.threads == 2
    assert model.environment is environment


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize("offset", [0, 1, 4, 20])
def test_host_memory_of_any_alignment_is_read_and_written_where_it_lies(backends, offset):
    model = ours.CompiledModel.from_buffer(pair((5, 7)), backends=backends)
    z, a, y, c = (np.ndarray((5, 7), "f", np.zeros(200, "B"), offset) for _ in range(4))
    inputs, outputs = [host(z), host(a)], [host(y), host(c)]
    for turn in range(3):  # copied, then bound, then from the kept binding
        z[...], a[...] = numbers(5, 7, start=turn), turn
        model.run_by_index(0, inputs, outputs)
        assert np.array_equal(y, z - a) and np.array_equal(c, z + a)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize("starts", [(0, 8, 0, 8), (0, 8, 8, 0), (0, 0, 0, 8), (0, 8, 2, 10)])
def test_outputs_may_overlap_inputs(backends, starts):
    model, memory = ours.CompiledModel.from_buffer(pair(), backends=backends), numbers(16)
    z, a, y, c = arrays = [memory[start : start + 6].reshape(2, 3) for start in starts]
    buffers = list(map(host, arrays))
    for _ in range(3):
        expected = z - a, z + a
        model.run_by_index(0, buffers[:2], buffers[2:])
        assert np.array_equal((y, c), expected)


def test_partitions_do_not_overwrite_what_a_later_one_reads():
    b = litelower.Builder()
    x, w = b.input([4]), b.input([4])
    first, middle, last = b.output([4]), b.tensor([4]), b.output([4])
    b.node("ADD", [x, w], [first], "AddOptions")
    b.node("REVERSE_V2", [first, b.constant([0])], [middle])
    b.node("SUB", [middle, x], [last], "SubOptions")
    b.graph.outputs += (x, first)
    model = ours.CompiledModel.from_buffer(b.build(), backends=["xnnpack", "jit"])
    assert [node.backend for node in model.report.nodes] == ["xnnpack", "jit", "xnnpack"]
    arrays = [numbers(4, start=i) for i in range(4)]
    buffers = list(map(host, arrays))
    for _ in range(3):
        x, w = arrays[0].copy(), arrays[1].copy()
        model.run_by_index(0, buffers[:2], buffers)
        assert np.array_equal(arrays, [x + w, (x + w)[::-1] - x, x, x + w])


@pytest.mark.parametrize("form", ["norms", "composites"])
def test_a_cache_updated_in_place_gives_litert_s_logits(form):
    decoder = Decoder(form=form)

    def logits(module):
        model, found = module.CompiledModel.from_buffer(decoder.build()), []
        cache = {n: model.create_input_buffer_by_name("decode", n) for n in decoder.empty_cache()}
        for name, zeros in decoder.empty_cache().items():
            cache[name].write(zeros)
        for key, steps in {"prefill_8": [0], "decode": [8, 9, 10, 11]}.items():
            names = decoder.inputs(key, [0])
            inputs = {name: model.create_input_buffer_by_name(key, name) for name in names}
            result = model.create_output_buffer_by_name(key, "logits")
            for start in steps:
                tokens = range(start + 1, start + 1 + decoder.lengths[key])
                for name, array in decoder.inputs(key, tokens, start).items():
                    inputs[name].write(array)
                model.run_by_name(key, inputs | cache, cache | {"logits": result})
                found.append(contents(result)[0, -1])
        return found

    np.testing.assert_allclose(logits(ours), logits(theirs), atol=1e-4)


def test_buffers_that_come_again_are_bound_once_and_can_be_freed(monkeypatch):
    model, bound = ours.CompiledModel.from_buffer(pair(), backends=["xnnpack"]), []
    original = BufferedRunner.bound
    monkeypatch.setattr(BufferedRunner, "bound", lambda *x: bound.append(1) or original(*x))
    sets = [model.create_input_buffers(0), model.create_output_buffers(0)]
    for _ in range(10):
        model.run_by_index(0, *sets)
        model.run_by_index(0, *reversed(sets))
    assert len(bound) == 4
    gc.disable()
    try:
        for turn in range(20):  # a new buffer often gets the address of the one before
            array = numbers(2, 3, start=turn).copy()
            inputs, alive = [host(array), host(array)], weakref.ref(array)
            model.run_by_index(0, inputs, sets[1])
            model.run_by_index(0, inputs, sets[1])
            assert np.array_equal(contents(sets[1][1]), 2 * array)
            del array, inputs
            assert alive() is None
    finally:
        gc.enable()


def test_open_sizes_follow_the_buffers():
    model = ours.CompiledModel.from_buffer(pair((-1, 3)), backends=["xnnpack"])
    arrays = {rows: [numbers(rows, 3, start=i) for i in range(4)] for rows in (2, 5)}
    buffers = {rows: list(map(host, each)) for rows, each in arrays.items()}
    for rows in (2, 2, 2, 5, 2, 5):
        z, a, _, c = arrays[rows]
        z += 1
        model.run_by_index(0, buffers[rows][:2], buffers[rows][2:])
        assert np.array_equal(c, z + a)
        assert model.get_output_tensor_details("both")["C"]["shape"] == [rows, 3]


def test_an_output_that_is_sized_at_run_time_sizes_its_buffer():
    b = litelower.Builder()
    b.node("WHERE", [b.input([4], "bool")], [b.output([-1, 1], "int64")])
    model = ours.CompiledModel.from_buffer(b.build())
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for flags in ([1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0]):
        inputs[0].write(np.array(flags, bool))
        model.run_by_index(0, inputs, outputs)
        assert np.array_equal(contents(outputs[0]), np.argwhere(flags))
    assert not model.is_fully_accelerated()
    with pytest.raises(RuntimeError, match="needs 8 bytes"):
        model.run_by_index(0, inputs, [host(np.zeros(0, np.int64))])


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_scalar_buffer_serves_an_input_of_one_element(module):
    model = module.CompiledModel.from_buffer(pair((1,)))
    memory = aligned_zeros(4).view(np.float32).reshape(())
    memory[...] = 3
    outputs = model.create_output_buffers(0)
    model.run_by_index(0, [module.TensorBuffer.create_from_host_memory(memory)] * 2, outputs)
    assert contents(outputs[1]).tolist() == [6]


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_strict_resize_goes_by_the_current_shape(module):
    model = module.CompiledModel.from_buffer(pair())
    model.resize_input_tensor(0, [4, 3], strict=False)
    model.resize_input_tensor(0, [4, 3])
    with pytest.raises(RuntimeError, match="not compatible with current shape"):
        model.resize_input_tensor(0, [2, 3])


@pytest.mark.parametrize("module", [ours, theirs])
def test_a_model_of_strings_loads_and_lists_its_signature(module):
    b = litelower.Builder()
    words, rows = b.input([4], "string", name="words"), b.input([2], "int32", name="rows")
    b.node("GATHER", [words, rows], [b.output([2], "string", name="chosen")], "GatherOptions")
    b.signature("pick")
    listed = module.CompiledModel.from_buffer(b.build()).get_signature_list()
    assert listed == {"pick": {"inputs": ["words", "rows"], "outputs": ["chosen"]}}


def test_pickling_raises_type_error_and_names_what_can_be_pickled():
    for model in (ours.CompiledModel(pair()), litelower.Interpreter(model_content=pair())):
        with pytest.raises(TypeError, match=r"cannot pickle .* use litelower\.load"):
            pickle.dumps(model)


def test_scalars_and_16_bit_tensors_have_buffers():
    buffer = host(array := np.array(3, np.int16))
    buffer.write(np.array([7], np.int16))
    assert array == 7 and buffer.get_tensor_details() == {"dtype": "int16", "shape": []}
