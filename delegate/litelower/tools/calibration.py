"""Typical inputs, as calls of a model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from litelower.planning.plan import Plan
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.evaluate.tables import read_table
from litelower.tools.media.arrays import squeezed
from litelower.tools.media.finding import Listing, find_files, kind_of
from litelower.tools.media.samples import Preprocessing, Samples
from litelower.tools.media.stacks import keys_for, opened_stacks, pixel_reader
from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import Metadata, TensorMetadata, read_metadata
from litelower_models.graph import Array, Model, fits

# Samples stacked along the first axis, for the one input or by input name, or a file or a folder.
Calibration = Array | Mapping[str, Array] | str | os.PathLike[str]
# Or one call at a time, as from TensorFlow's `representative_dataset`.
AnyCalibration = Calibration | Iterable[Any] | Callable[[], Iterable[Any]]
Tensors = dict[str, Array]

_RANDOM_CALLS = 4
_MOST_HELD_BYTES = 2**28


@dataclass(frozen=True)
class _Reread:
    """Calls that are too many to hold."""

    read: Callable[[], Iterator[list[Array]]]

    def __iter__(self) -> Iterator[list[Array]]:
        return self.read()


def stacked(given: AnyCalibration) -> Calibration:
    """Each call may be an array, a list with one for each input, or a dictionary of them."""
    if isinstance(given, str | os.PathLike | np.ndarray | Mapping):
        return given
    calls = list(given() if callable(given) else given)
    if not calls:
        raise ValueError("the calibration data holds no sample")
    try:
        if isinstance(calls[0], Mapping):
            return {name: np.stack([call[name] for call in calls]) for name in calls[0]}
        if isinstance(calls[0], list | tuple) and getattr(calls[0][0], "shape", ()) != ():
            inputs = zip(*calls, strict=True)
            return {f"input{position}": np.stack(each) for position, each in enumerate(inputs)}
        return np.stack(calls)
    except (ValueError, KeyError, TypeError, IndexError):
        raise ValueError("the calibration samples differ in their inputs or shapes") from None


def entry_calls(
    model: Model,
    resizes: Resizes,
    given: Calibration | None,
    preprocessing: Preprocessing,
    only: Container[int] | None = None,
) -> dict[int, Iterable[list[Array]]]:
    """Real numbers, for each subgraph that a user can call. Without data they are random."""
    found: dict[int, Iterable[list[Array]]] = {}
    metadata = read_metadata(model)
    for index, graph in Plan(model, [], resizes, has_own_host=False).entries.items():
        if only is not None and index not in only:
            continue
        if given is None:
            found[index] = [random_inputs(graph, seed) for seed in range(_RANDOM_CALLS)]
            continue
        signature = next((each for each in model.signatures if each.subgraph == index), None)
        aliases = {i: name for name, i in signature.inputs.items()} if signature else {}
        inputs = {
            aliases.get(v.index, v.tensor.name or f"input{i}"): replace(
                v, shape=v.tensor.shape_signature or v.shape, type="float32" if v.quant else v.type
            )
            for i, v in enumerate(graph.inputs)
        }
        key = signature.key if signature else ""

        def read(inputs: dict[str, Value] = inputs, key: str = key) -> Iterator[list[Array]]:
            calls = read_calibration(given, inputs, preprocessing, key=key, metadata=metadata)
            return (list(call.values()) for call in calls)

        found[index] = _held(_Reread(read))
    return found


def _held(calls: _Reread) -> Iterable[list[Array]]:
    held, size = [], 0
    for call in calls:
        held.append(call)
        if (size := size + sum(array.nbytes for array in call)) > _MOST_HELD_BYTES:
            return calls
    if not held:
        raise ValueError("the calibration data holds no sample")
    return held


def read_calibration(
    given: Calibration,
    inputs: Mapping[str, Value],
    preprocessing: Preprocessing,
    most: float = math.inf,
    *,
    key: str = "",
    metadata: Metadata | None = None,
) -> Iterator[Tensors]:
    """Every call, or those of `most` evenly spaced batches or files. An open size is -1.

    `key` is the signature's, which may stand before an array's name, as in "decode/tokens".
    """
    metadata = metadata or Metadata()
    if not isinstance(given, str | os.PathLike):
        stacks = given if isinstance(given, Mapping) else {"arr_0": given}
    elif (path := Path(given)).is_dir() or kind_of(path) != "array":
        is_table = path.suffix.lower() in (".csv", ".tsv")
        found = Listing(read_table(path)[0]) if is_table else find_files([path])
        return _from_files(found, inputs, metadata, preprocessing, most)
    else:
        with opened_stacks(path) as stored:
            stacks = dict(stored)
    calls, chosen = {}, list(keys_for(inputs, stacks, key))
    for position, (name, value) in enumerate(inputs.items()):
        stack = np.asarray(stacks[chosen[position]])
        known = metadata.inputs.get(position, TensorMetadata())
        is_described = stack.dtype == np.uint8 and value.dtype.kind == "f" and known.std
        if (preprocessing.is_for_pixels or is_described) and stack.ndim > 2 and stack.size:
            stack = _normalised(stack, chosen[position], value, known, preprocessing)
        calls[name] = _batches(stack, name, value)
    if len({len(each) for each in calls.values()}) > 1:
        raise ValueError("the calibration data must have as many samples for each input")
    every = [dict(zip(calls, arrays, strict=True)) for arrays in zip(*calls.values(), strict=True)]
    return iter(every[:: math.ceil(len(every) / most) or 1])


def _normalised(
    pixels: Array, key: str, value: Value, metadata: TensorMetadata, preprocessing: Preprocessing
) -> Array:
    is_open = -1 in value.shape[1:]
    one = replace(value, shape=(1, *(pixels.shape if is_open else value.shape)[1:]))
    pictures = pixel_reader(pixels, key, one, metadata, preprocessing)
    return np.concatenate(list(map(pictures.from_pixels, pixels)))


def _batches(stack: Array, name: str, value: Value) -> list[Array]:
    """The last batch is filled up from the first samples."""
    sample = value.shape[1:]
    if stack.ndim == value.rank + 1:  # a stack of whole batches
        stack = stack.reshape(-1, *stack.shape[2:]) if value.rank and stack.size else stack
    if 0 < stack.ndim < value.rank and squeezed(stack.shape[1:]) == squeezed(sample):
        stack = stack.reshape(len(stack), *sample)  # as grey pictures without their one channel
    is_fitting = fits(stack.shape, (-1, *sample))
    if not is_fitting or not stack.size or stack.dtype.kind not in "biuf":
        wanted = brackets(["samples", *sample])
        found = f"{stack.dtype} {brackets(stack.shape)}"
        raise ValueError(f"the calibration data for {name!r} is {found}, but must be {wanted}")
    if not np.isfinite(stack).all():
        raise ValueError(f"the calibration data for {name!r} holds NaN or an infinity")
    if value.dtype.kind in "iu" and (stack.astype(value.dtype) != stack).any():
        raise ValueError(f"the calibration data for {name!r} does not fit its type, {value.type}")
    stack = stack.astype(value.dtype, copy=False)
    if not value.rank:
        return list(map(np.asarray, stack))
    batch = max(value.shape[0], 1)
    starts = range(0, len(stack), batch)
    return [stack.take(range(start, start + batch), 0, mode="wrap") for start in starts]


def _from_files(
    found: Listing,
    inputs: Mapping[str, Value],
    metadata: Metadata,
    preprocessing: Preprocessing,
    most: float,
) -> Iterator[Tensors]:
    for name, value in inputs.items():
        if -1 in value.shape[1:]:
            raise ValueError(f"the input {name!r} has open sizes; choose them with --input-shape")
    sized = {name: replace(v, shape=tuple(map(abs, v.shape))) for name, v in inputs.items()}
    samples = Samples(found, sized, metadata, preprocessing)
    for group in samples.groups[:: math.ceil(len(samples.groups) / most) or 1]:
        try:
            yield from (dict(zip(inputs, arrays, strict=True)) for arrays in samples.read(group))
        except ValueError as error:
            raise ValueError(f"{group[0]}: {error}") from None
