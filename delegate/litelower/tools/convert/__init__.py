"""`convert`: write a .tflite file that is checked against its source."""

from __future__ import annotations

import io
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from litelower.planning.plan import InputShapes, Plan, resolve_shapes
from litelower.stock import predict_stock
from litelower.tools.calibration import AnyCalibration, entry_calls, stacked
from litelower.tools.convert.checking import check_rewrite
from litelower.tools.convert.job import Job, needs_tensorflow
from litelower.tools.convert.quantize import quantize_model, require_floats
from litelower.tools.convert.quantize.report import Mend
from litelower.tools.convert.quantize.request import Request
from litelower.tools.convert.worker import translate
from litelower.tools.extras import is_installed, require
from litelower.tools.media.samples import Preprocessing
from litelower.tools.tolerances import CONVERSION_TOLERANCES, Difference
from litelower_lowering.litert.stock import LITERT_ERRORS, Session
from litelower_lowering.rewrite import Change, rewrite_model
from litelower_lowering.rewrite.metadata import refresh_metadata
from litelower_lowering.targets.catalogue import find_target
from litelower_models.files import refuse_to_overwrite, write_atomically
from litelower_models.format.reader import ModelSource, read_model, split_role
from litelower_models.format.writer import write_model
from litelower_models.graph import Model


@dataclass(frozen=True)
class Summary:
    """Of one file, with what stock LiteRT's XNNPACK delegate makes of it."""

    size: int
    nodes: int
    xnnpack_partitions: int
    nodes_outside_xnnpack: int
    nodes_left_out: int  # by the target
    loads: bool  # on the target
    warnings: int  # nodes that the target takes, and fails on or gets wrong


@dataclass(frozen=True)
class Conversion:
    content: bytes
    changes: tuple[Change, ...]
    differences: tuple[Difference, ...]  # of each output from the source's; empty if unchecked
    before: Summary  # of the .tflite source, or of what TensorFlow made
    after: Summary
    stock_refusal: str | None  # why stock LiteRT still cannot load the result
    mends: tuple[Mend, ...] = ()  # what keeps a quantized result accurate
    plain_error: float | None = None  # of the worst output, had nothing been mended
    target: str = "xnnpack"

    def as_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "content"}
        return {"format_version": 1, **fields}


def convert(
    source: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    input_shapes: InputShapes | None = None,
    batch: int | None = None,
    quantize: str = "none",
    calibration: AnyCalibration | None = None,
    preprocessing: Preprocessing | None = None,
    tolerance: float | None = None,
    keep_float: str | Sequence[str] = (),
    io_type: str | None = None,
    target: str = "xnnpack",
    check: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
) -> Conversion:
    """Convert a .tflite model, a .keras or .h5 file, or a SavedModel folder.

    `tolerance` is the largest relative RMS error of an output, and by default suits `quantize`.
    A quantized result that is further off is mended. `keep_float` names layers to leave alone.
    Raises ModelError, and writes nothing, if the result is ill-formed or differs from the source.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    is_foreign = path is not None and needs_tensorflow(path)
    _check_arguments(quantize, calibration, batch, is_foreign)
    target = find_target(target).name
    calibration = None if calibration is None else stacked(calibration)
    patterns = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    is_micro, has_data = target == "micro", calibration is not None
    request = Request(quantize, tolerance, patterns, io_type, is_micro, check, has_data, progress)
    is_due, preprocessing = quantize != "none", preprocessing or Preprocessing()
    if is_due and (request.is_beyond_tensorflow or not is_foreign):
        require("quantize", "quantizing this way" if is_foreign else "quantizing a .tflite model")
    inputs = [Path(split_role(path)[0])] if path else []
    inputs += [Path(calibration)] if isinstance(calibration, str | os.PathLike) else []
    if output is not None:
        _check_output(Path(output), inputs)
    changes, differences = list[Change](), list[Difference]()
    if path and is_foreign:
        progress("converting with TensorFlow")
        settings = (calibration, preprocessing, check, tolerance)
        mending = (is_installed("quantize"), request.is_beyond_tensorflow)
        translation = translate(Job(path, quantize, input_shapes, batch, *settings, *mending))
        is_due &= not translation.is_quantized
        source, differences = translation.content, translation.differences
        changes = [Change("shape", note) for note in translation.notes]
    model = read_model(source)
    if is_due:
        require_floats(model)
    if output is not None:
        refuse_to_overwrite(Path(output), model.weight_files)
    changes += [Change("repair", f"took in the weights of {f.name}") for f in model.weight_files]
    progress("rewriting")
    rewritten = rewrite_model(model, resolve_shapes(model, input_shapes), batch, target)
    data = {}
    if is_due:  # bad data is refused before the long part
        data = entry_calls(rewritten.model, rewritten.sample_shapes[0], calibration, preprocessing)
    content = _file_content(rewritten.model, model)
    result = read_model(content)
    Plan(result, [], rewritten.sample_shapes[0], has_own_host=False).raise_for_errors()
    if check:
        progress("comparing")
        found = check_rewrite(result, rewritten, tolerance)
        differences = differences or found
    changes += rewritten.changes
    mends, plain_error = list[Mend](), None
    if is_due:
        quantized = quantize_model(rewritten.model, model, data, request)
        mends, plain_error = quantized.mends, quantized.plain_error
        changes += refresh_metadata(rewritten.model, quantized.model)
        # Some nodes trouble the target only in their quantized form.
        content = _file_content(rewrite_model(quantized.model, target=target).model, model)
        result, differences = read_model(content), quantized.differences
    conversion = Conversion(
        content,
        tuple(changes),
        tuple(differences),
        _summarise(model, target),
        _summarise(result, target),
        _stock_refusal(content),
        tuple(mends),
        plain_error,
        target,
    )
    if output is not None:
        write_atomically(output, content, inputs=inputs)
    return conversion


def _check_arguments(
    quantize: str, calibration: object, batch: int | None, is_foreign: bool
) -> None:
    if quantize not in CONVERSION_TOLERANCES:
        modes = ", ".join(CONVERSION_TOLERANCES)
        raise ValueError(f"quantize must be one of {modes}, not {quantize!r}")
    if calibration is not None and quantize == "none" and not is_foreign:
        raise ValueError("calibration data is for --quantize, or for checking a Keras source")
    if batch is not None and batch < 1:
        raise ValueError(f"the batch must be 1 or more, not {batch}")


def _check_output(output: Path, inputs: list[Path]) -> None:
    """What can be told before the long part."""
    refuse_to_overwrite(output, inputs)
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"{output} must name a file in a folder that exists")


def _file_content(model: Model, source: Model) -> bytes:
    if any(node.op == "DISPATCH_OP" for graph in model.subgraphs for node in graph.nodes):
        raise ValueError(
            "the model was compiled for an NPU, and its code would be lost; convert the model that "
            "it was compiled from"
        )
    # That entry tells other tools that the buffers follow the flatbuffer.
    content = write_model(model, buffers_by_offset="buffer_location" in model.metadata)
    return _with_appended_files(content, source)


def _with_appended_files(content: bytes, source: Model) -> bytes:
    """Label files travel in a ZIP archive after the flatbuffer, whose offsets count from byte 0."""
    original, result = io.BytesIO(source.file or b""), io.BytesIO(content)
    if not zipfile.is_zipfile(original):
        return content
    try:
        with zipfile.ZipFile(original) as old, zipfile.ZipFile(result, "a") as new:
            for member in old.infolist():
                new.writestr(member, old.read(member))
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise ValueError(f"the files appended to the model are damaged: {error}") from None
    return result.getvalue()


def _summarise(model: Model, target: str) -> Summary:
    stock = predict_stock(model, try_convert=False)
    aimed = (
        stock if target == stock.target else predict_stock(model, target=target, try_convert=False)
    )
    figures = (len(model.file or b""), stock.nodes, stock.partitions, len(stock.left_out))
    return Summary(*figures, len(aimed.left_out), aimed.loads, len(aimed.warnings))


def _stock_refusal(content: bytes) -> str | None:
    try:
        Session(content, "xnnpack")
    except LITERT_ERRORS as error:
        return str(error).partition("\n")[0]
    return None
