"""The process that runs TensorFlow: a pickled Job on stdin, and its answer on stdout."""

from __future__ import annotations

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from litelower.tools.convert.calibration import read_calibration
from litelower.tools.convert.job import TENSORFLOW_FAILED, Job, Tensors, Translation
from litelower.tools.convert.sources import Inputs, KerasSource, SavedModelSource, Source
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import ModelError
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Array

_EXAMPLES = 4
_TRIAL_SIZES = (32, 96, 224)  # for open sizes other than the batch
_LONGEST_MESSAGE = 300


def main() -> None:
    with open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        job = pickle.load(sys.stdin.buffer)
        answer: Translation | Exception
        try:
            answer = run(job)
        except (ModelError, OSError) as error:
            answer = error
        except ValueError as error:
            answer = ValueError(str(error))
        except Exception as error:
            answer = _failure("TensorFlow failed", error)
        pickle.dump(answer, answers)


def run(job: Job) -> Translation:
    notes: list[str] = []
    source = _load(job, notes)
    signatures = {
        key: _sized(inputs, job, is_first=position == 0)
        for position, (key, inputs) in enumerate(source.signatures.items())
    }
    calls = _calls(job, source, signatures)
    try:
        content = _convert(source, signatures, job.quantize, calls)
    except ModelError:
        # Recurrent layers convert only with a fixed batch.
        fixed = {key: _sized(inputs, replace(job, batch=1)) for key, inputs in signatures.items()}
        if not any(v.shape[:1] == (-1,) for inputs in signatures.values() for v in inputs.values()):
            raise
        signatures, calls = fixed, _calls(job, source, fixed)
        content = _convert(source, signatures, job.quantize, calls)
        notes.append("the batch is 1, as TensorFlow cannot convert this model with an open one")
    names = source.output_names()
    examples = {
        key: [
            (inputs, {names.get(n, n): array for n, array in source.call(key, inputs).items()})
            for inputs in each[:: -(-len(each) // _EXAMPLES)]
        ]
        for key, each in calls.items()
    }
    return Translation(_in_order(content, signatures, names), examples, notes)


def _load(job: Job, notes: list[str]) -> Source:
    path = job.source.parent if job.source.name == "saved_model.pb" else job.source
    try:
        if path.is_dir():
            return SavedModelSource(path)
        source = KerasSource(path)
    except Exception as error:
        raise ValueError(f"TensorFlow cannot load {job.source}: {_gist(error)}") from None
    if job.quantize == "int8" and source.unroll():
        notes.append("recurrent layers are unrolled, as TensorFlow cannot calibrate a loop")
    return source


def _sized(inputs: Inputs, job: Job, *, is_first: bool = False) -> Inputs:
    """Only open sizes are filled in. Fixed ones are changed later, in the .tflite model."""
    given = job.input_shapes if is_first and job.input_shapes else {}
    shapes = dict(given.items() if isinstance(given, Mapping) else enumerate(given))
    if unknown := shapes.keys() - {*inputs, *range(len(inputs))}:
        raise ValueError(f"the model has no input {unknown.pop()!r}; it has {list(inputs)}")
    sized = {}
    for position, (name, value) in enumerate(inputs.items()):
        wanted = list(shapes.get(name, shapes.get(position, value.shape)))
        if len(wanted) != value.rank:
            raise ValueError(f"the input {name!r} has {value.rank} dimensions, not {len(wanted)}")
        wanted[:1] = [job.batch] if job.batch and wanted else wanted[:1]
        pairs = zip(value.shape, wanted, strict=True)
        sized[name] = replace(value, shape=tuple(new if old == -1 else old for old, new in pairs))
    return sized


def _calls(job: Job, source: Source, signatures: dict[str, Inputs]) -> dict[str, list[Tensors]]:
    if job.calibration is None:
        return {key: _random_calls(source, key, inputs) for key, inputs in signatures.items()}
    return {
        key: read_calibration(job.calibration, inputs, job.preprocessing)
        for key, inputs in signatures.items()
    }


def _random_calls(source: Source, key: str, inputs: Inputs) -> list[Tensors]:
    rng = np.random.default_rng(0)

    def draw(value: Value, size: int) -> Array:
        shape = [(size if axis else 2) if n == -1 else n for axis, n in enumerate(value.shape)]
        if value.type == "string":
            return np.full(shape, b"text", object)
        low = -1 if value.dtype.kind == "f" else 0
        return np.asarray(rng.uniform(low, low + 2, shape)).astype(value.dtype)

    for size in _TRIAL_SIZES:
        calls = [{name: draw(value, size) for name, value in inputs.items()} for _ in range(2)]
        try:
            source.call(key, calls[0])
            break
        except Exception as error:
            if size == _TRIAL_SIZES[-1]:
                raise _failure("the source does not run on random inputs", error) from None
    return calls


def _convert(
    source: Source, signatures: dict[str, Inputs], quantize: str, calls: dict[str, list[Tensors]]
) -> bytes:
    import tensorflow as tf

    try:
        with tempfile.TemporaryDirectory() as scratch:
            converter = source.converter(signatures, Path(scratch))
            if quantize != "none":
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
            if quantize == "float16":
                converter.target_spec.supported_types = [tf.float16]
            if quantize == "int8":
                keyed = [(key, inputs) for key, each in calls.items() for inputs in each]
                converter.representative_dataset = lambda: iter(keyed)
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
                converter.inference_input_type = converter.inference_output_type = tf.int8
            return bytes(converter.convert())
    except Exception as error:
        raise _failure("TensorFlow cannot convert the model", error) from None


def _in_order(content: bytes, signatures: dict[str, Inputs], names: dict[str, str]) -> bytes:
    """TensorFlow shuffles inputs and outputs. They get the source's order back."""
    model = read_model(content)
    for signature in model.signatures:
        graph = model.subgraphs[signature.subgraph]
        signature.inputs = {name: signature.inputs[name] for name in signatures[signature.key]}
        if names:
            signature.outputs = {new: signature.outputs[old] for old, new in names.items()}
        graph.inputs = tuple(signature.inputs.values())
        graph.outputs = tuple(signature.outputs.values())
    return write_model(model)


def _failure(what: str, error: Exception) -> ModelError:
    return ModelError([TENSORFLOW_FAILED(f"{what}: {_gist(error)}")])


def _gist(error: Exception) -> str:
    """The start of a message, without terminal colours and the compiler's source locations."""
    text = re.sub(r"\x1b\[\d+m|<unknown>:0: error: loc\(.*?\): ", "", str(error))
    return " ".join(text.split("<unknown>")[0].split())[:_LONGEST_MESSAGE] or type(error).__name__


if __name__ == "__main__":
    main()
