"""Read an .npz of inputs and labels, and give its rows to a model."""

from __future__ import annotations

import logging
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from litelower.tools.media.encoding import describe_storage, to_real, to_stored
from litelower.tools.media.samples import Preprocessing
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import Metadata, TensorMetadata
from litelower_models.graph import Array

log = logging.getLogger("litelower")

_LABELS = re.compile(r"y|labels?|targets?|class(es)?|truths?", re.IGNORECASE)
_TEST_SPLIT = re.compile(r"^test_|_test$", re.IGNORECASE)


def read_archive(
    given: str | os.PathLike[str] | Mapping[str, Array],
) -> tuple[dict[str, Array], list[str], bool]:
    """The inputs by name, each sample's label, and whether the labels are numbers."""
    if isinstance(given, Mapping):
        return _split(given, "the data")
    with open(given, "rb") as file:
        try:
            stored = np.load(file)
            arrays = {key: stored[key] for key in _test_split(list(stored.files), str(given))}
        except (ValueError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error):
            raise ValueError(
                f"{given} is not a whole .npz file of numbers or text; pickled objects are not read"
            ) from None
    return _split(arrays, str(given))


def _test_split(keys: list[str], subject: str) -> list[str]:
    """Keras's data sets hold x_test and y_test beside the training data."""
    tested = [key for key in keys if _TEST_SPLIT.search(key)]
    if 1 < len(tested) < len(keys):
        log.warning("%s: only %s are used", subject, tested)
    return tested if len(tested) > 1 else keys


def _split(given: Mapping[str, Array], subject: str) -> tuple[dict[str, Array], list[str], bool]:
    arrays = {key: np.asarray(given[key]) for key in _test_split(list(given), subject)}
    named = [key for key in arrays if _LABELS.fullmatch(_TEST_SPLIT.sub("", key))]
    if list(arrays) == [f"arr_{position}" for position in range(len(arrays))]:
        named = list(arrays)[-1:]
    if len(named) != 1 or len(arrays) < 2:
        raise ValueError(
            f"{subject} has the arrays {list(arrays)}; it needs the model's inputs and one array "
            "called y or labels, as from numpy.savez(file, x=inputs, y=labels)"
        )
    labels = arrays.pop(named[0])
    if not labels.ndim or not labels.size:
        raise ValueError(f"{subject} has no samples: {named[0]!r} is {brackets(labels.shape)}")
    for key, stack in arrays.items():
        if stack.shape[:1] != labels.shape[:1]:
            raise ValueError(
                f"{subject} has {len(labels)} labels, but {key!r} is {brackets(stack.shape)}; "
                "each array needs one row for each sample"
            )
    return arrays, *_truths(labels.reshape(len(labels), -1), f"{subject}: {named[0]!r}")


def _truths(rows: Array, subject: str) -> tuple[list[str], bool]:
    if rows.dtype.kind in "SUO" and rows.shape[1] == 1:
        names = rows[:, 0].tolist()
        return [
            n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names
        ], False
    if rows.dtype.kind in "biuf":
        if rows.shape[1] > 1 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all():
            rows = rows.argmax(1, keepdims=True)
        if rows.shape[1] == 1 and np.isfinite(rows).all() and (rows == np.floor(1.0 * rows)).all():
            return [str(int(number)) for number in rows[:, 0].tolist()], True
    raise ValueError(f"{subject} must hold one whole number, name or one-hot row for each sample")


class StackReader:
    """The rows of the arrays as calls. Raises ValueError if they do not fit the model."""

    def __init__(
        self,
        stacks: Mapping[str, Array],
        inputs: Mapping[str, Value],
        metadata: Metadata,
        settings: Preprocessing,
    ) -> None:
        self._feeds, descriptions = list[tuple[Array, Callable[[Array], Array]]](), {}
        for position, (name, value) in enumerate(inputs.items()):
            plain = re.sub(r"^serving_default_|:\d+$", "", value.tensor.name)
            keys = [name, value.tensor.name, plain, f"input{position}", f"arr_{position}"]
            keys += stacks if len(stacks) == len(inputs) == 1 else ("x", "images", "inputs")
            keys = keys[: None if len(inputs) == 1 else -3]
            if (key := next((key for key in keys if key in stacks), None)) is None:
                raise ValueError(f"the data has {list(stacks)}, but the model takes {list(inputs)}")
            known = metadata.inputs.get(position, TensorMetadata())
            convert, descriptions[key] = _converter(stacks[key], key, value, known, settings)
            self._feeds.append((stacks[key], convert))
        self.description = "; ".join(f"{key}: {text}" for key, text in descriptions.items())

    def __call__(self, sample: int) -> list[Array]:
        return [convert(stack[sample]) for stack, convert in self._feeds]


def _converter(
    stack: Array, key: str, value: Value, metadata: TensorMetadata, settings: Preprocessing
) -> tuple[Callable[[Array], Array], str]:
    """From a row to the input, and that in words."""
    found = f"{key!r} is {stack.dtype.name} {brackets(stack.shape)}"
    misfit = f"{found}, but the model takes {value.type} {brackets(value.shape)} for each sample"
    row = _squeezed(stack.shape[1:])
    if (
        stack.dtype.kind == "f"
        and not np.isfinite([stack.min(initial=0), stack.max(initial=0)]).all()
    ):
        raise ValueError(f"{key!r} holds NaN or an infinity")
    is_asked = bool(settings.mean or settings.std or settings.bgr)
    if is_asked or (stack.dtype == np.uint8 and value.type != "uint8" and len(row) > 1):
        from litelower.tools.media.pictures import PictureReader

        pictures = PictureReader(value, metadata, settings.mean, settings.std, settings.bgr)
        if row != _squeezed(pictures.shape) or stack.dtype.kind not in "iuf":
            raise ValueError(f"{found}, but the pictures must be {brackets(pictures.shape)} each")
        return (
            lambda pixels: pictures.from_pixels(pixels.reshape(pictures.shape).astype(np.float32)),
            pictures.description.partition("; ")[2],
        )
    if row not in (_squeezed(value.shape), _squeezed(value.shape[1:])):
        raise ValueError(misfit)
    fill = partial(np.resize, new_shape=value.shape)  # a batch is filled with copies
    if value.type == "string" and stack.dtype.kind in "SU":
        if stack.dtype.kind == "U":
            return lambda text: fill(np.char.encode(text)).astype(object), "text as UTF-8"
        return lambda text: fill(text).astype(object), "text"
    if stack.dtype == value.dtype:
        return fill, f"{value.type} as it is"
    # Bytes of another type were quantized for another model, by scales that are not known.
    is_real = stack.dtype.kind == "f" or (stack.dtype.kind in "iub" and stack.dtype != np.int8)
    if not is_real or value.dtype.kind in "ObcSU":
        raise ValueError(misfit)
    if value.quant:
        _warn_of_clipping(stack, key, value)
    elif value.dtype.kind in "iu" and not np.array_equal(to_stored(stack, value), stack):
        raise ValueError(f"{misfit}, and these numbers are not of that type")
    return lambda real: fill(to_stored(np.asarray(real), value)), describe_storage(value)


def _warn_of_clipping(stack: Array, key: str, value: Value) -> None:
    ends = np.array([stack.min(), stack.max()], np.float64)
    if value.quant and value.quant.scales.size == 1:
        kept = to_real(to_stored(ends, value), value)
        if np.abs(kept - ends).max() > (ends[1] - ends[0]) / 2 + value.quant.scale:
            message = "%r runs from %g to %g, but the quantized input keeps only %g to %g of that"
            log.warning(message, key, *ends, *kept)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
