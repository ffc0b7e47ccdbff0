"""Read an .npz of inputs and labels, and give its rows to a model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from litelower.tools.media.arrays import squeezed
from litelower.tools.media.encoding import badly_clipped, describe_storage, to_stored
from litelower.tools.media.samples import Preprocessing
from litelower.tools.media.stacks import (
    holds_labels,
    keys_for,
    opened_stacks,
    pixel_reader,
    split_of,
)
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import Metadata, TensorMetadata
from litelower_models.graph import Array

log = logging.getLogger("litelower")


def read_archive(
    given: str | os.PathLike[str] | Mapping[str, Array],
) -> tuple[dict[str, Array], list[str], bool]:
    """The inputs by name, each sample's label, and whether the labels are numbers."""
    if isinstance(given, Mapping):
        return _split(given, "the data")
    with opened_stacks(Path(given)) as stored:
        arrays = {key: stored[key] for key in _held_out(list(stored), str(given))}
    return _split(arrays, str(given))


def _held_out(keys: list[str], subject: str) -> list[str]:
    """Data sets hold x_test and y_test, or x_val and y_val, beside the training data."""
    for split in ("test", "val"):
        if len(chosen := [key for key in keys if split_of(key) == split]) > 1:
            if chosen != keys:
                log.warning("%s: only %s are used", subject, chosen)
            return chosen
    return keys


def _split(given: Mapping[str, Array], subject: str) -> tuple[dict[str, Array], list[str], bool]:
    arrays = {key: np.asarray(given[key]) for key in _held_out(list(given), subject)}
    if len(arrays) > 2:  # a list of the classes' names may stand beside the samples
        rows = max(arrays.values(), key=np.size).shape[:1]
        texts = [key for key, array in arrays.items() if array.dtype.kind in "SU"]
        arrays = {k: a for k, a in arrays.items() if a.shape[:1] == rows or k not in texts}
    named = list(filter(holds_labels, arrays))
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
        keys = keys_for(inputs, stacks)
        for position, (key, value) in enumerate(zip(keys, inputs.values(), strict=True)):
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
    row = squeezed(stack.shape[1:])
    if (
        stack.dtype.kind == "f"
        and not np.isfinite([stack.min(initial=0), stack.max(initial=0)]).all()
    ):
        raise ValueError(f"{key!r} holds NaN or an infinity")
    if settings.is_for_pixels or (stack.dtype == np.uint8 and value.type != "uint8" and row[1:]):
        pictures = pixel_reader(stack, key, value, metadata, settings)
        return pictures.from_pixels, pictures.description.partition("; ")[2]
    if row not in (squeezed(value.shape), squeezed(value.shape[1:])):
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
    if problem := badly_clipped(stack, value):
        log.warning("%r %s", key, problem)
    is_plain_integer = value.dtype.kind in "iu" and not value.quant
    if is_plain_integer and not np.array_equal(to_stored(stack, value), stack):
        raise ValueError(f"{misfit}, and these numbers are not of that type")
    return lambda real: fill(to_stored(np.asarray(real), value)), describe_storage(value)
