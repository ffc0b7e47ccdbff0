"""Typical inputs, as calls of a model that has not been converted yet."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from litelower.tools.convert.job import Calibration, Tensors
from litelower.tools.media.finding import Listing, find_files, kind_of
from litelower.tools.media.samples import Preprocessing, Samples
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import Metadata
from litelower_models.graph import Array


def read_calibration(
    given: Calibration,
    inputs: Mapping[str, Value],
    preprocessing: Preprocessing,
    most: float = math.inf,
) -> Iterator[Tensors]:
    """Every call, or those of `most` evenly spaced batches or files. An open size is -1."""
    if isinstance(given, str | os.PathLike):
        if Path(given).is_dir() or kind_of(Path(given)) != "array":
            return _from_files(find_files([given]), inputs, preprocessing, most)
        given = _load(Path(given))
    stacks = dict(given) if isinstance(given, Mapping) else {"arr_0": given}
    calls = {}
    for position, (name, value) in enumerate(inputs.items()):
        keys = [name, f"arr_{position}", *(stacks if len(stacks) == len(inputs) == 1 else ())]
        key = next((key for key in keys if key in stacks), None)
        if key is None:
            raise ValueError(f"the calibration data has {list(stacks)}, but no array {name!r}")
        calls[name] = _batches(np.asarray(stacks[key]), name, value)
    if len({len(each) for each in calls.values()}) > 1:
        raise ValueError("the calibration data must have as many samples for each input")
    every = [dict(zip(calls, arrays, strict=True)) for arrays in zip(*calls.values(), strict=True)]
    return iter(every[:: math.ceil(len(every) / most) or 1])


def _load(path: Path) -> Array | Mapping[str, Array]:
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            return dict(stored) if isinstance(stored, Mapping) else np.asarray(stored)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError(f"{path} is not a whole .npy or .npz file of numbers") from None


def _batches(stack: Array, name: str, value: Value) -> list[Array]:
    """The last batch is filled up from the first samples."""
    sample = value.shape[1:]
    if stack.ndim == value.rank + 1:  # a stack of whole batches
        stack = stack.reshape(-1, *stack.shape[2:]) if value.rank and stack.size else stack
    is_fitting = stack.ndim == len(sample) + 1 and all(
        wanted in (-1, size) for wanted, size in zip(sample, stack.shape[1:], strict=True)
    )
    if not is_fitting or not stack.size or stack.dtype.kind not in "biuf":
        wanted = brackets(["samples", *sample])
        found = f"{stack.dtype} {brackets(stack.shape)}"
        raise ValueError(f"the calibration data for {name!r} is {found}, but must be {wanted}")
    if not np.isfinite(stack).all():
        raise ValueError(f"the calibration data for {name!r} holds NaN or an infinity")
    stack = stack.astype(value.dtype, copy=False)
    if not value.rank:
        return list(map(np.asarray, stack))
    batch = max(value.shape[0], 1)
    starts = range(0, len(stack), batch)
    return [stack.take(range(start, start + batch), 0, mode="wrap") for start in starts]


def _from_files(
    found: Listing, inputs: Mapping[str, Value], preprocessing: Preprocessing, most: float
) -> Iterator[Tensors]:
    for name, value in inputs.items():
        if -1 in value.shape[1:]:
            raise ValueError(f"the input {name!r} has open sizes; choose them with --input-shape")
    sized = {name: replace(v, shape=tuple(map(abs, v.shape))) for name, v in inputs.items()}
    samples = Samples(found, sized, Metadata(), preprocessing)
    for group in samples.groups[:: math.ceil(len(samples.groups) / most) or 1]:
        try:
            yield from (dict(zip(inputs, arrays, strict=True)) for arrays in samples.read(group))
        except ValueError as error:
            raise ValueError(f"{group[0]}: {error}") from None
