"""Have TensorFlow translate a model, in a process of its own.

Its converter writes pages of text to both streams, and crashes on some models.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from litelower.tools.calibration import Tensors, read_calibration
from litelower.tools.convert.checking import CONVERSION_MISMATCH, check_translation, random_calls
from litelower.tools.convert.job import TENSORFLOW_FAILED, Job, Translation, check_source
from litelower.tools.convert.sources import Inputs, KerasSource, SavedModelSource, Source
from litelower_lowering.litert import child
from litelower_models.diagnostics import Diagnostic, ModelError
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Model

_MOST_CALIBRATION_CALLS = 500  # ranges have long settled by then
_LONGEST_MESSAGE = 300
_ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"}


def translate(job: Job) -> Translation:
    """Raises ModelError if TensorFlow fails, or if the result's outputs are not the source's."""
    check_source(job.source)
    try:
        return child.call(run, job, environment=_ENVIRONMENT)
    except child.ChildFailed as error:
        raise ModelError([TENSORFLOW_FAILED(f"TensorFlow {error}")]) from None


def run(job: Job) -> Translation:
    """The child's work. None of TensorFlow's own exceptions leaves it."""
    try:
        return _translate(job)
    except (ModelError, OSError):
        raise
    except ValueError as error:
        raise ValueError(str(error)) from None
    except Exception as error:
        raise _failure("TensorFlow failed", error) from None


def _translate(job: Job) -> Translation:
    notes: list[str] = []
    source = _load(job, notes)
    if job.quantize != "none" and not job.needs_quantizer:
        try:
            return _translate_loaded(source, job, list(notes))
        except ModelError as error:
            if not job.can_mend:
                raise ModelError(map(_with_hint, error.diagnostics)) from None
    tolerance = job.tolerance if job.quantize == "none" else None
    return _translate_loaded(source, replace(job, quantize="none", tolerance=tolerance), notes)


def _with_hint(finding: Diagnostic) -> Diagnostic:
    if finding.code != CONVERSION_MISMATCH("").code:
        return finding
    hint = "with pip install 'litelower[quantize]', convert mends such a loss"
    return replace(finding, fix=f"{hint}; {finding.fix}" if finding.fix else hint)


def _translate_loaded(source: Source, job: Job, notes: list[str]) -> Translation:
    signatures = {
        key: _sized(inputs, job, is_first=position == 0)
        for position, (key, inputs) in enumerate(source.signatures.items())
    }
    try:
        model = _convert(source, signatures, job)
    except ModelError:
        # Recurrent layers convert only with a fixed batch.
        if not any(v.shape[:1] == (-1,) for inputs in signatures.values() for v in inputs.values()):
            raise
        signatures = {key: _sized(each, replace(job, batch=1)) for key, each in signatures.items()}
        model = _convert(source, signatures, job)
        notes.append("the batch is 1, as TensorFlow cannot convert this model with an open one")
    names = source.output_names()
    _restore_order(model, signatures, names)

    def examples(key: str) -> Iterator[tuple[Tensors, Tensors]]:
        for inputs in (
            random_calls(model, key)
            if job.calibration is None
            else read_calibration(job.calibration, signatures[key], job.preprocessing)
        ):
            yield inputs, {names.get(n, n): array for n, array in source.call(key, inputs).items()}

    differences = check_translation(model, examples, job) if job.check else []
    return Translation(write_model(model), differences, notes, job.quantize != "none")


def _load(job: Job, notes: list[str]) -> Source:
    path = job.source.parent if job.source.name == "saved_model.pb" else job.source
    try:
        if path.is_dir():
            return SavedModelSource(path)
        source = KerasSource(path)
    except Exception as error:
        raise ValueError(f"TensorFlow cannot load {job.source}: {_gist(error)}") from None
    if job.quantize in ("int8", "int16") and source.unroll():
        notes.append("recurrent layers are unrolled, as a loop cannot be calibrated")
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


def _convert(source: Source, signatures: dict[str, Inputs], job: Job) -> Model:
    import tensorflow as tf

    quantize, given = job.quantize, job.calibration
    keyed = [
        (key, call)
        for key, inputs in signatures.items()
        if given is not None and quantize == "int8"
        for call in read_calibration(given, inputs, job.preprocessing, _MOST_CALIBRATION_CALLS)
    ]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            converter = source.converter(signatures, Path(scratch))
            if quantize != "none":
                converter.optimizations = [tf.lite.Optimize.DEFAULT]
            if quantize == "float16":
                converter.target_spec.supported_types = [tf.float16]
            if quantize == "int8":
                converter.representative_dataset = lambda: iter(keyed)
                converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
                converter.inference_input_type = converter.inference_output_type = tf.int8
            return read_model(bytes(converter.convert()))
    except Exception as error:
        raise _failure("TensorFlow cannot convert the model", error) from None


def _restore_order(model: Model, signatures: dict[str, Inputs], names: dict[str, str]) -> None:
    """TensorFlow shuffles inputs and outputs. They get the source's order back."""
    for signature in model.signatures:
        graph = model.subgraphs[signature.subgraph]
        signature.inputs = {name: signature.inputs[name] for name in signatures[signature.key]}
        if names:
            signature.outputs = {new: signature.outputs[old] for old, new in names.items()}
        graph.inputs = tuple(signature.inputs.values())
        graph.outputs = tuple(signature.outputs.values())


def _failure(what: str, error: Exception) -> ModelError:
    return ModelError([TENSORFLOW_FAILED(f"{what}: {_gist(error)}")])


def _gist(error: Exception) -> str:
    """The start of a message, without terminal colours and the compiler's source locations."""
    text = re.sub(r"\x1b\[\d+m|<unknown>:0: error: loc\(.*?\): ", "", str(error))
    return " ".join(text.split("<unknown>")[0].split())[:_LONGEST_MESSAGE] or type(error).__name__
