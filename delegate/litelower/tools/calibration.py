"""Typical inputs, as calls of a model."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from litelower.planning.plan import Plan
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.media.finding import Listing, find_files, kind_of
from litelower.tools.media.samples import Preprocessing, Samples
from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets
from litelower_models.format.metadata import Metadata, read_metadata
from litelower_models.graph import Array, Model

# Samples stacked along the first axis, for the one input or by input name, or a file or a folder.
Calibration = Array | Mapping[str, Array] | str | os.PathLike[str]
Tensors = dict[str, Array]

_RANDOM_CALLS = 4
_MOST_HELD_BYTES = 2**28


@dataclass(frozen=True)
class _Reread:
    """Calls that are too many to hold."""

    read: Callable[[], Iterator[list[Array]]]

    def __iter__(self) -> Iterator[list[Array]]:
        return self.read()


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
    if isinstance(given, str | os.PathLike):
        if Path(given).is_dir() or kind_of(Path(given)) != "array":
            found = find_files([given])
            return _from_files(found, inputs, metadata or Metadata(), preprocessing, most)
        given = _load(Path(given))
    stacks = dict(given) if isinstance(given, Mapping) else {"arr_0": given}
    calls = {}
    for position, (name, value) in enumerate(inputs.items()):
        names = [f"{key}/{name}", name, value.tensor.name, f"input{position}", f"arr_{position}"]
        names += stacks if len(stacks) == len(inputs) == 1 else ()
        if (chosen := next((each for each in names if each in stacks), None)) is None:
            raise ValueError(f"the calibration data has {list(stacks)}, but no array {name!r}")
        calls[name] = _batches(np.asarray(stacks[chosen]), name, value)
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
