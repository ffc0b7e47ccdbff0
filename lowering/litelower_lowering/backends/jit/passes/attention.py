"""Find attention among the kernels: a product, a chain on it, a softmax, and another product.

It looks at kernels and not at nodes, so reshapes, composites and repeated heads are already views.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TypeGuard

from litelower_lowering.backends.jit.ir.expressions import Expr, constant, load, produced
from litelower_lowering.backends.jit.ir.views import (
    Buffer,
    View,
    like,
    merge_axes,
    rebase,
    temporary,
)
from litelower_lowering.backends.jit.kernels.attention import BLOCK, HIDDEN, Attention
from litelower_lowering.backends.jit.kernels.attention_rows import RowAttention
from litelower_lowering.backends.jit.kernels.attention_tiles import TiledAttention
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.kernels.contraction import ContractionKernel
from litelower_lowering.backends.jit.kernels.elementwise import Elementwise
from litelower_lowering.backends.jit.kernels.reduction import Reduction, SoftmaxKernel
from litelower_lowering.backends.jit.kernels.sequence import Item
from litelower_lowering.backends.jit.passes.fusion import Flow, inline, without_dead
from litelower_lowering.backends.jit.targets import Target

_LONGEST_CHAIN = 8  # of kernels between the first product and the softmax
_WIDEST_HEAD = 1024
# An added mask hides a key if it outweighs a product of this size.
_LARGEST_PRODUCT = 9e8
_MONOTONE = frozenset({"add", "sub", "mul", "fma", "neg", "max", "min", "tanh", "select", "div"})
_LARGEST_SCANNED = 2**22  # elements of a constant mask


class _NoMatch(Exception):
    pass


def with_attention(items: Sequence[Item], target: Target) -> list[Item]:
    softmaxes = [item for item in items if isinstance(item, SoftmaxKernel)]
    if not softmaxes or not any(map(_is_product, items)):
        return list(items)
    flow, masks = Flow(items), defaultdict[int, _Masks](_Masks)
    replaced: dict[Item, list[JitKernel]] = {}
    matches = []
    for softmax in softmaxes:
        with suppress(_NoMatch):
            matches.append(_Match(flow, softmax))
    for match in sorted(matches, key=lambda match: flow.position[match.second]):
        softmax = match.softmax
        if replaced.keys().isdisjoint([match.first, match.second]):
            replaced[match.first], replaced[softmax] = [], []
            replaced[match.second] = match.kernels(masks[flow.stretch[softmax]], target)
    return without_dead([new for item in flow.position for new in replaced.get(item, [item])])


def _is_product(item: Item) -> TypeGuard[ContractionKernel]:
    """Of two float tensors, with nothing done to the sums."""
    if not isinstance(item, ContractionKernel) or not isinstance(item.weights, View):
        return False
    is_plain = item.expr.op == "produced" and len(item.source.shape) == len(item.out.shape)
    return is_plain and all(_is_float(view) for view in item.views())


def _is_float(view: View) -> bool:
    return view.buffer.storage == "float32" and not view.buffer.limits


class _Match:
    """Every view here is in the softmax's frame: its lines, and then its own last axes."""

    def __init__(self, flow: Flow, softmax: SoftmaxKernel) -> None:
        self._flow, self.softmax = flow, softmax
        users = flow.users(softmax.out.buffer)
        is_plain = softmax.expr.op == "produced" and not softmax.is_logarithmic and softmax.factor
        if len(users) != 2 or not is_plain or not _is_product(second := users[1]):
            raise _NoMatch
        self.second, self.first = second, self._first_product()
        first, use = self.first, self._use_of(self.first)
        assert isinstance(first.weights, View) and isinstance(second.weights, View)
        depth, width = first.source.shape[-1], second.out.shape[-1]
        if (
            second.source.buffer is not softmax.out.buffer
            or second.weights.buffer is softmax.out.buffer
            or not second.source.is_whole
            or max(depth, width) > _WIDEST_HEAD
            or softmax.looked_up()
            or (use.shape[-1], use.strides[-1]) != (first.out.shape[-1], first.out.strides[-1])
            or (softmax.out.shape[-1], softmax.out.strides[-1])
            != (second.source.shape[-1], second.source.strides[-1])
        ):
            raise _NoMatch
        self._lines, length = len(use.shape) - 1, use.shape[-1]
        self._masks = [view for view in dict.fromkeys(softmax.operand.views()) if view != use]
        self._score = softmax.operand.rewrite(
            lambda n: produced() if n.op == "load" and n.detail == use else n
        )
        self._views: dict[Hashable, View] = {"scores": use, "weights": softmax.out}
        self._views |= {mask: mask for mask in self._masks}
        last = len(first.out.shape) - 1
        self._bring("queries", "scores", first.out, first.source.insert(last, length))
        self._bring(
            "keys", "scores", first.out, first.weights.permute([*range(last), last + 1, last])
        )
        self._bring("values", "weights", second.source, second.weights)
        self._bring(
            "out", "weights", second.source, second.out.insert(len(second.out.shape) - 1, length)
        )
        for name in ("queries", "out"):
            self._views[name] = self._views[name].at(-2, 0)
        if not all(self._is_unchanged(view, first) for view in (*first.inputs(), *self._masks)):
            raise _NoMatch
        for name in ("keys", "values"):
            while self._skip_copy(name):
                pass

    def _first_product(self) -> ContractionKernel:
        """It moves the chain that follows the product into the softmax."""
        flow, softmax = self._flow, self.softmax
        for _ in range(_LONGEST_CHAIN):
            for writer in self._writers(softmax):
                if _is_product(writer) and flow.users(writer.out.buffer) == [writer, softmax]:
                    return writer
            for writer in list(self._writers(softmax)):
                if type(writer) is Elementwise and self._follows_product(writer, _LONGEST_CHAIN):
                    inline(flow, writer)
        raise _NoMatch

    def _writers(self, kernel: JitKernel) -> Iterator[JitKernel]:
        for buffer in dict.fromkeys(view.buffer for view in kernel.reads()):
            if (
                len(writers := self._flow.writers[buffer]) == 1
                and len(self._flow.readers[buffer]) == 1
            ):
                yield from writers

    def _follows_product(self, kernel: JitKernel, most: int) -> bool:
        return most > 0 and any(
            _is_product(writer)
            or (type(writer) is Elementwise and self._follows_product(writer, most - 1))
            for writer in self._writers(kernel)
        )

    def _use_of(self, product: ContractionKernel) -> View:
        uses = {view for view in self.softmax.reads() if view.buffer is product.out.buffer}
        if len(uses) != 1 or not all(use.is_whole for use in uses) or not product.out.is_whole:
            raise _NoMatch
        return uses.pop()

    def _bring(self, name: str, by: str, old: View, new: View) -> None:
        """`old` is all of the buffer that the view `by` reads. `new` has one more axis."""
        self._cut_like(by, old)
        if (view := rebase(self._views[by], old, new.at(-1, 0))) is None:
            raise _NoMatch
        self._views[name] = view.insert(len(view.shape), new.shape[-1], new.strides[-1])

    def _cut_like(self, name: str, old: View) -> None:
        """Split the lines' axes wherever one of them runs over several axes of `old`."""
        for edge in old.strides:
            view = self._views[name]
            for axis, (size, stride) in enumerate(
                zip(view.shape[: self._lines], view.strides, strict=False)
            ):
                if 0 < stride < edge < stride * size and edge % stride == 0 == stride * size % edge:
                    self._views = {
                        key: each.split(axis, edge // stride) for key, each in self._views.items()
                    }
                    self._lines += 1
                    break

    def _is_unchanged(self, view: View, since: JitKernel) -> bool:
        """Whether the second product would still find what an earlier kernel did."""
        position = self._flow.position
        writers = self._flow.writers[view.buffer] if view.buffer.is_mutable else ()
        return not any(position[since] < position[each] < position[self.second] for each in writers)

    def _skip_copy(self, name: str) -> bool:
        """Read a tensor where it lay before it was transposed or repeated for its product."""
        buffer = self._views[name].buffer
        copy, *others = self._flow.writers[buffer] or [None]
        if others or type(copy) is not Elementwise or not copy.is_copy or buffer.is_mutable:
            return False
        source: View = copy.expr.detail
        is_usable = (
            copy.out.is_whole
            and _is_float(source)
            and self._flow.stretch.get(copy) == self._flow.stretch[self.second]
        )
        if not is_usable or not self._is_unchanged(source, copy):
            return False
        self._cut_like(name, copy.out)
        view = rebase(self._views[name], copy.out, source)
        if view is None or 1 not in view.strides[-2:]:
            return False
        self._views[name] = view
        return True

    def kernels(self, masks: _Masks, target: Target) -> list[JitKernel]:
        views = self._with_rows_last()
        out, made = views["out"], list[JitKernel]()
        is_tiled = out.shape[-2] >= target.lanes
        score = _without_uniform_masks(self._score.with_views(views.__getitem__))
        if is_tiled:
            score = score.with_views(lambda view: masks.along_rows(view, made))
        kernel: Attention = (TiledAttention if is_tiled else RowAttention)(
            out, produced(), views["queries"], views["keys"], views["values"], score,
            self.softmax.factor, masks.ceilings(score, is_tiled, made),
        )  # fmt: skip
        for each in (*made, kernel):
            each.nodes = tuple(
                dict.fromkeys(self.first.nodes + self.softmax.nodes + self.second.nodes)
            )
        return [*made, kernel]

    def _with_rows_last(self) -> dict[Hashable, View]:
        """The lines as [batch..., rows], where the rows are queries that share their keys."""
        named = {key: view for key, view in self._views.items() if key not in ("scores", "weights")}
        keys, values, lines = named["keys"], named["values"], range(self._lines)
        shared = [
            a for a in lines if keys.shape[a] > 1 and not keys.strides[a] and not values.strides[a]
        ]
        order = [*(a for a in lines if a not in shared), *shared]
        views = [
            view.permute([*order, *range(self._lines, len(view.shape))]) for view in named.values()
        ]
        batch = self._lines - len(shared)
        views = merge_axes(merge_axes(views, batch, self._lines), 0, batch)
        return dict(zip(named, views, strict=True))


def _without_uniform_masks(score: Expr) -> Expr:
    """Exporters write a mask of zeros where there is none."""

    def simpler(node: Expr) -> Expr:
        if node.op == "load" and _is_float(node.detail):
            buffer: Buffer = node.detail.buffer
            if buffer.kind == "constant" and buffer.content and buffer.size <= _LARGEST_SCANNED:
                return node if buffer.content().any() else constant(0)
        if node.op == "add":
            kept = [arg for arg in node.args if (arg.op, arg.detail) != ("constant", 0)]
            return kept[0] if len(kept) == 1 else node
        return node

    return score.rewrite(simpler)


def _is_monotone(score: Expr) -> bool:
    """Whether, for any mask, a score lies between those of the least and the greatest product."""
    following: set[Expr] = set()
    for node in score.nodes():
        places = [place for place, arg in enumerate(node.args) if arg in following]
        if node.op == "produced" or places:
            following.add(node)
        is_divisor = node.op == "div" and places == [1]
        if places and (node.op not in _MONOTONE or places[1:] or is_divisor):
            return False
    return True


class _Masks:
    """What is made from a mask once, for all the layers that use it."""

    def __init__(self) -> None:
        self._made: dict[Hashable, View] = {}

    def along_rows(self, mask: View, kernels: list[JitKernel]) -> View:
        if mask.strides[-2] in (0, 1):
            return mask
        own, last = _compact([mask])[0], len(mask.shape) - 1
        if own not in self._made or mask.buffer.is_mutable:
            self._made[own] = like(mask.buffer, own.shape, [*range(last - 1), last, last - 1])
            kernels.append(Elementwise(self._made[own], load(own)))
        return self._made[own].broadcast(mask.shape)

    def ceilings(self, score: Expr, is_tiled: bool, kernels: list[JitKernel]) -> View | None:
        masks = list(dict.fromkeys(score.views()))
        if not any(mask.strides[-1] for mask in masks) or not _is_monotone(score):
            return None
        *lines, length = masks[0].shape
        if (blocks := length // BLOCK) < 2:
            return None
        own = dict(zip(masks, _compact(masks), strict=True))
        key = tuple(own.values()), score.structure(masks), is_tiled
        if key not in self._made or any(mask.buffer.is_mutable for mask in masks):
            last, shape = len(lines), (*own[masks[0]].shape[:-1], blocks)
            blocked = score.with_views(
                lambda view: own[view].slice(last, 0, blocks * BLOCK).split(last, BLOCK)
            )
            low, high = (
                blocked.with_produced(constant(sign * _LARGEST_PRODUCT)) for sign in (-1, 1)
            )
            is_hidden = low.apply("slt", HIDDEN).apply("and", high.apply("slt", HIDDEN))
            order = [*range(last - 1), last, last - 1] if is_tiled else None
            self._made[key] = temporary(shape, order=order)
            ceiling = is_hidden.select(low.apply("max", high), math.inf)
            kernels.append(Reduction(self._made[key], produced(), ceiling, len(shape), "max"))
        return self._made[key].broadcast((*lines, blocks))


def _compact(views: Sequence[View]) -> list[View]:
    """Without the repetition along the leading axes that all of them share."""
    *lines, length = views[0].shape
    sizes = (n if any(view.strides[axis] for view in views) else 1 for axis, n in enumerate(lines))
    shape = (*sizes, length)
    return [view._replace(shape=shape) for view in views]
