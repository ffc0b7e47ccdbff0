"""Even out the ranges of channels between the layers that write them and those that read them.

A channel that is divided in its writer's weights and multiplied in its readers' leaves the outputs
as they were. The factors are powers of two, so not even the rounding of floats changes. Under
RELU6 that holds only while a channel stays below the limit, before and after.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from litelower.tools.convert.quantize.baseline import Entry
from litelower.tools.damage.gradients import option
from litelower.tools.damage.running import FILTERS
from litelower_lowering.execution.evaluation import static_kernel
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.runtime import Runtime
from litelower_models.format import storage
from litelower_models.graph import Array, Subgraph

_LEAST_GAIN = 1.5  # by which the expected noise must fall
_LEAST_SHIFT, _MOST_SHIFT = 2, 24  # in bits; less is as likely an accident of the samples
# With any positive factor for each channel, f(factor * x) = factor * f(x).
_SPATIAL = frozenset({
    "MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
    "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND",
})  # fmt: skip
_HOMOGENEOUS = _SPATIAL | {
    "RELU", "RELU6", "LEAKY_RELU", "PRELU", "ABS", "NEG", "PAD", "MIRROR_PAD",
}  # fmt: skip
_REARRANGING = frozenset({
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V",
    "UNPACK", "GATHER", "TILE", "REVERSE_V2", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE",
})  # fmt: skip
_NONE, _RELU, _RELU6 = 0, 1, 3  # fused activations
_BELOW_CLAMP = 3  # half of RELU6's limit, which leaves room for inputs that were not seen
_FIXED = 0  # the channel that stands for all that may not be scaled


@dataclass(frozen=True)
class _Channels:
    axis: int  # counted from the end, so -1 is the last
    numbers: Array

    def along(self, per_channel: Array) -> Array:
        return per_channel.reshape(-1, *[1] * (-self.axis - 1))

    def spread(self, value: Value) -> Array:
        """The channel of each element."""
        return np.broadcast_to(self.along(self.numbers), value.shape)


def _along_one_axis(numbers: Array) -> _Channels | None:
    for axis in range(-1, -numbers.ndim - 1, -1):
        found = _Channels(axis, np.moveaxis(numbers, axis, -1)[(0,) * (numbers.ndim - 1)])
        if (numbers == found.along(found.numbers)).all():
            return found
    return None


@dataclass(frozen=True)
class _Edit:
    step: Step
    position: int  # of a constant
    channels: _Channels
    power: int  # 1 in a reader, and -1 in a writer


class _Sets:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find(self, member: int) -> int:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, first: Array, second: Array | int) -> None:
        for a, b in np.broadcast(first, second):
            low, high = sorted((self.find(int(a)), self.find(int(b))))
            self._parents[high] = low


def equalise(
    entry: Entry, subgraph: Subgraph, judged: set[int], *, trusts_ranges: bool
) -> Iterator[tuple[Step, str]]:
    """Edit the constants of `subgraph`, and tell of each group of layers by its first writer.

    The tensors in `judged` keep their numbers. So do those of a RELU6, unless the model will rely
    on the calibrated ranges anyway.
    """
    tracker = _Tracker(entry)
    for value, channels in tracker.tracked.items():
        is_clamp_unknown = value in tracker.clamped and not (trusts_ranges and channels.axis == -1)
        if value.index in judged or is_clamp_unknown:
            tracker.same.join(channels.numbers, _FIXED)
    roots = np.array([tracker.same.find(number) for number in range(tracker.count)])
    peaks, weights, neighbours = np.zeros(len(roots)), np.zeros(len(roots)), _Sets()
    clamped = np.zeros(len(roots))
    for value, channels in tracker.tracked.items():
        members, seen = roots[channels.numbers], entry.extremes.peaks(value.index)
        if channels.axis == -1 and seen.shape == members.shape:
            np.maximum.at(peaks, members, seen)
            np.maximum.at(clamped, members, seen * (value in tracker.clamped))
        if (free := members[members != _FIXED]).size:
            neighbours.join(np.unique(free), int(free[0]))
    for edit in (edit for edit in tracker.edits if edit.power > 0):
        np.add.at(weights, roots[edit.channels.numbers], _importance(edit, entry))
    regions = np.array([neighbours.find(root) for root in roots.tolist()])
    shifts, weights = np.zeros(len(roots)), np.sqrt(weights)
    for region in np.unique(regions[roots != _FIXED]):
        members = np.unique(roots[regions == region])
        shifts[members] = found = _shifts(peaks[members], weights[members], clamped[members])
        if found.any():
            edits = [e for e in tracker.edits if shifts[roots[e.channels.numbers]].any()]
            edits = [e for e in edits if region in regions[e.channels.numbers]]
            writer = next(edit for edit in edits if edit.power < 0)
            own = np.abs(shifts[roots[writer.channels.numbers]])
            count, layers = np.count_nonzero(found), len({edit.step for edit in edits})
            message = (
                f"rescaled {count} of {len(members)} channels in {layers} layers, "
                f"channel {own.argmax()} by {2 ** own.max():.0f} times"
            )
            yield writer.step, message
    _apply(tracker.edits, 2 ** shifts[roots], subgraph)


def _importance(edit: _Edit, entry: Entry) -> Array:
    """The square of what a unit of each channel adds to the reader's outputs, of their ranges."""
    constant, step = edit.step.input(edit.position).array, edit.step
    ranges = entry.extremes.peaks(step.output.index)
    floor = np.median(ranges[ranges > 0]) / 8 if ranges.any() else 1
    squares = np.square(constant, dtype=np.float64)
    if step.name in ("DEPTHWISE_CONV_2D", "MUL"):
        sums = squares.reshape(-1, squares.shape[-1]).sum(0)
        return np.asarray(sums / np.maximum(ranges, floor) ** 2)
    squares = squares.T if edit.channels.axis == -2 else squares  # a matrix on the right
    sums = squares.reshape(len(squares), -1, squares.shape[-1]).sum(1)
    return np.asarray(np.maximum(ranges, floor) ** -2.0 @ sums)


def _shifts(peaks: Array, weights: Array, clamped: Array) -> Array:
    """Bits by which to lower each channel, so that activations and weights share the spread.

    `clamped` is each one's peak under a RELU6, or 0. One that comes near the limit stays as it is.
    """
    is_live, shifts = (peaks > 0) & (weights > 0), np.zeros(len(peaks))
    if is_live.sum() < 2:
        return shifts
    wanted = np.log2(peaks[is_live] / weights[is_live]) / 2
    is_pinned = clamped > _BELOW_CLAMP
    anchors = np.sort(wanted[is_pinned[is_live]] if is_pinned[is_live].any() else wanted)
    shifts[is_live] = wanted - anchors[(len(anchors) - 1) // 2]
    is_unread = (peaks > 0) & ~is_live
    shifts[is_unread] = np.log2(peaks[is_unread] / np.median(peaks[is_live])).clip(0)
    shifts = np.rint(shifts * (np.abs(shifts) >= _LEAST_SHIFT)).clip(-_MOST_SHIFT, _MOST_SHIFT)
    with np.errstate(divide="ignore"):
        shifts = np.maximum(shifts, np.ceil(np.log2(clamped / _BELOW_CLAMP))) * ~is_pinned

    def noise(factors: Array) -> float:
        ranges, gains = peaks / factors, weights * factors
        return float(ranges.max() * np.linalg.norm(gains) + gains.max() * np.linalg.norm(ranges))

    return shifts * (noise(np.ones(len(peaks))) >= _LEAST_GAIN * noise(2**shifts))


def _apply(edits: list[_Edit], factors: Array, subgraph: Subgraph) -> None:
    """Each node gets a constant of its own, as others may share the old one."""
    changed: dict[tuple[Step, int], Array] = {}
    for edit in edits:
        if ((own := factors[edit.channels.numbers]) != 1).any():
            key = edit.step, edit.position
            before = changed[key] if key in changed else edit.step.input(edit.position).array
            changed[key] = before * edit.channels.along(own**edit.power).astype(np.float32)
    for (step, position), array in changed.items():
        node, data = subgraph.nodes[step.index], storage.encode(array, "float32")
        subgraph.tensors.append(replace(step.input(position).tensor, data=data, shape=array.shape))
        new = len(subgraph.tensors) - 1
        node.inputs = (*node.inputs[:position], new, *node.inputs[position + 1 :])


class _Tracker:
    """Follows each channel from the layer that writes it to all that read it."""

    def __init__(self, entry: Entry) -> None:
        self.count, self.same = _FIXED + 1, _Sets()
        self.tracked: dict[Value, _Channels] = {}
        self.edits: list[_Edit] = []
        self.clamped: set[Value] = set()
        for step in entry.graph.steps:
            if step.verdict == "folded":
                continue
            self._absorbed: list[Value] = []
            is_plain = step.verdict == "ready" and bool(step.outputs)
            is_plain &= all(v.type == "float32" and v.rank > 0 and v.size > 0 for v in step.outputs)
            if is_plain and step.name in _REARRANGING:
                self._rearrange(step)
            elif is_plain and len(step.outputs) == 1 and (channels := self._follow(step)):
                self.tracked[step.output] = channels
                activation = option(step, "fused_activation_function")
                if activation == _RELU6 or step.name == "RELU6":
                    self.clamped.add(step.output)
                elif activation not in (_NONE, _RELU):
                    self.same.join(channels.numbers, _FIXED)
            for value in step.operands:
                if value in self._absorbed:
                    self._absorbed.remove(value)
                elif value in self.tracked:
                    self.same.join(self.tracked[value].numbers, _FIXED)

    def _take(self, value: Value) -> _Channels | None:
        """The channels of an input whose scaling the node is known to allow."""
        self._absorbed.append(value)
        return self.tracked.get(value)

    def _fresh(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _follow(self, step: Step) -> _Channels | None:
        if step.name in FILTERS:
            return self._layer(step)
        if step.name == "BATCH_MATMUL":
            return self._product(step)
        if step.name in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"):
            return self._arithmetic(step)
        if step.name == "CONCATENATION":
            return self._concatenation(step)
        if not step.operands or not (channels := self.tracked.get(data := step.input())):
            return None
        if step.name in _HOMOGENEOUS or step.name == "DIV":
            is_kept = step.output.shape[channels.axis] == data.shape[channels.axis]
            is_across = channels.axis != -1 and step.name in _SPATIAL
            return self._take(data) if is_kept and not is_across else None
        if step.name not in ("MEAN", "SUM", "REDUCE_MAX"):
            return None
        axes = {axis % data.rank for axis in step.input(1).ints()}
        if data.rank + channels.axis in axes:
            return None
        numbers = channels.spread(data).max(tuple(axes)).reshape(step.output.shape)
        if found := _along_one_axis(numbers):
            self._take(data)
        return found

    def _rearrange(self, step: Step) -> None:
        """The node's own kernel shows where it puts each channel."""
        data = step.input(step.name == "SPLIT")
        channels = self.tracked.get(data)
        if not channels or not all(v is data or v.is_constant for v in step.operands):
            return
        numbers = channels.spread(data).astype(np.float32)
        given = [numbers if v is data else None if v is None else v.array for v in step.inputs]
        moved = static_kernel(step, Runtime())(*given)
        found = [each for array in moved if (each := _along_one_axis(array.astype(int)))]
        if len(found) == len(step.outputs):
            self._take(data)
            self.tracked.update(zip(step.outputs, found, strict=True))

    def _layer(self, step: Step) -> _Channels | None:
        data_at, bias_at = (2, 3) if step.name == "TRANSPOSE_CONV" else (0, 2)
        data, weights = step.input(data_at), step.input(1)
        bias = step.inputs[bias_at] if bias_at < len(step.inputs) else None
        if not weights.is_constant or (bias and not bias.is_constant):
            return None
        is_depthwise, read = step.name == "DEPTHWISE_CONV_2D", self.tracked.get(data)
        if read and read.axis == -1 and weights.shape[-1] % len(read.numbers) == 0:
            times = weights.shape[-1] // len(read.numbers)
            numbers = read.numbers.repeat(times) if is_depthwise else np.tile(read.numbers, times)
            self.edits.append(_Edit(step, 1, _Channels(-1, numbers), 1))
            self._take(data)
        written = _Channels(-1, self._fresh(step.output.shape[-1]))
        axis = -1 if is_depthwise else -weights.rank
        self.edits.append(_Edit(step, 1, replace(written, axis=axis), -1))
        self.edits += [_Edit(step, bias_at, written, -1)] if bias else []
        return written

    def _product(self, step: Step) -> _Channels | None:
        """With a constant matrix on the right, it is a dense layer."""
        data, weights = step.input(0), step.input(1)
        if not weights.is_constant or weights.rank != 2 or option(step, "adj_x"):
            return None
        read_axis, written_axis = (-1, -2) if option(step, "adj_y") else (-2, -1)
        if (read := self.tracked.get(data)) and read.axis == -1:
            self.edits.append(_Edit(step, 1, replace(read, axis=read_axis), 1))
            self._take(data)
        written = _Channels(-1, self._fresh(step.output.shape[-1]))
        self.edits.append(_Edit(step, 1, replace(written, axis=written_axis), -1))
        return written

    def _arithmetic(self, step: Step) -> _Channels | None:
        at = int(not step.input(0).is_constant)
        data, other = step.input(1 - at), step.input(at)
        if step.name == "MUL" and data not in self.tracked and other in self.tracked:
            data, other = other, data
        read = self.tracked.get(data)
        if read and len(read.numbers) != step.output.shape[read.axis]:
            return None
        if step.name == "MUL":
            is_per_channel = other.is_constant and other.shape[-1:] == (other.size,)
            if not is_per_channel or other.size == 1 or (read and read.axis != -1):
                return self._take(data)
            self.edits += [_Edit(step, at, read, 1)] if self._take(data) and read else []
            written = _Channels(-1, self._fresh(other.size))
            self.edits.append(_Edit(step, at, written, -1))
            return written
        if read and other.is_constant:
            self.edits += [_Edit(step, at, read, -1)] if other.array.any() else []
            return self._take(data)
        second = self.tracked.get(other)
        if read and second and (read.axis, len(read.numbers)) == (second.axis, len(second.numbers)):
            self.same.join(read.numbers, second.numbers)
            self._take(other)
            return self._take(data)
        return None

    def _concatenation(self, step: Step) -> _Channels | None:
        axis = option(step, "axis") % step.output.rank - step.output.rank
        parts = []
        for value in step.operands:
            read = self.tracked.get(value)
            if read and read.axis == axis:
                self._take(value)
                parts.append(read.numbers)
            else:
                parts.append(np.full(value.shape[axis], _FIXED))
        return _Channels(axis, np.concatenate(parts))
