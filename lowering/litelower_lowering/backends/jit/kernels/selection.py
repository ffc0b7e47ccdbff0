"""Kernels that choose elements from the best down: top-k, and the suppression of boxes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

from litelower_lowering.backends.jit.codegen import elementary
from litelower_lowering.backends.jit.codegen.frame import Frame, Place
from litelower_lowering.backends.jit.codegen.ir import Index, Vec, join
from litelower_lowering.backends.jit.codegen.lanes import numbered
from litelower_lowering.backends.jit.codegen.memory import Cells, Local, as_long_as, both
from litelower_lowering.backends.jit.codegen.queues import (
    Heap,
    Tournament,
    float_key,
    key_float,
    no_key,
)
from litelower_lowering.backends.jit.ir.expressions import Expr, produced
from litelower_lowering.backends.jit.ir.views import Buffer, View, temporary
from litelower_lowering.backends.jit.kernels.base import JitKernel
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.ops.detection import DetectionPostProcess
from litelower_models.graph import Shape

_MOST_STACK_WORDS = 2**14
_MOST_LANES = 16


@dataclass(eq=False)
class Selection(JitKernel):
    """Each row of `out` has its results, and then what working memory the stack cannot hold."""

    out: View = field(init=False)
    expr: Expr = field(init=False)
    sources: list[View]
    storage: ClassVar[str] = "int32"

    def words(self) -> tuple[int, int]:
        """How many 32-bit words a row has of results, and of working memory."""
        raise NotImplementedError

    def with_rows(self, count: int = 1) -> Self:
        results, work = self.words()
        self.out = temporary((count, results + work * (work > _MOST_STACK_WORDS)), self.storage)
        self.expr = produced(self.storage)
        return self

    @property
    def tiles(self) -> Shape:
        return (1,)

    def inputs(self) -> list[View]:
        return self.sources

    def change_views(self, change: Callable[[View], View]) -> None:
        super().change_views(change)
        self.sources = list(map(change, self.sources))

    def looked_up(self) -> set[Buffer]:
        return {view.buffer for view in self.views()}

    def operations(self) -> int:
        return 4 * max(view.size for view in self.sources)

    def memory(self, frame: Frame, row: Index, element: str) -> tuple[Cells, Cells]:
        """A row's results, and its working memory."""
        (count, work), results = self.words(), Cells(frame.address(self.out, [row]), element)
        if work > _MOST_STACK_WORDS:
            return results, results.after(count, "i32")
        return results, Cells(frame.code.reserve(4 * work), "i32")


@dataclass(eq=False)
class Largest(Selection):
    """The positions of the `count` largest in each row of its one source."""

    count: int

    @property
    def is_wide(self) -> bool:
        """An int32 may be the lowest of its type, which a key may not."""
        return self.sources[0].buffer.type == "int32"

    def words(self) -> tuple[int, int]:
        return self.count, Tournament.size(self.sources[0].shape[1]) * (1 + self.is_wide)

    def parameters(self) -> Hashable:
        return self.count

    def cycles(self, target: Target) -> float:
        return super().cycles(target) + 60 * self.count * self.rows()

    def emit(self, frame: Frame) -> None:
        code, (source,) = frame.code, self.sources

        def keys(start: Index, width: int) -> Vec:
            values = frame.value(source, Place((row, start), 1, width)).repeat(width)
            return values.resize("i64") if self.is_wide else float_key(values)

        with self.each_row(frame) as row:
            positions, work = self.memory(frame, row, "i32")
            tree = Tournament(
                work.after(0, "i64" if self.is_wide else "i32"), source.shape[1], keys
            )
            with code.loop(0, self.count) as loop:
                positions[loop.index.value(code)] = tree.take().resize("i32")


class _Chosen:
    """The boxes that were kept so far, with an array for each side, for their areas and classes."""

    def __init__(self, work: Cells, most: int, lanes: int) -> None:
        self._columns = [work.after(i * self.size(most) // 6, "float") for i in range(6)]
        self._code, self._lanes = work.start.code, lanes
        self.count = Local(self._code.constant(0, "i64"))

    @staticmethod
    def size(most: int) -> int:
        return 6 * (most + _MOST_LANES)

    def add(self, box: Sequence[Vec], label: Vec | None = None) -> None:
        count = self.count.get()
        for column, number in zip(self._columns, (*box, _area(box), label), strict=True):
            if number:
                column[count] = number
        self.count.set(count + 1)

    def compare(
        self,
        box: Sequence[Vec],
        first: Vec,
        suppresses: Callable[[Vec], Vec],
        decay: Callable[[Vec], Vec] | None = None,
        label: Vec | None = None,
    ) -> tuple[Vec, Vec]:
        """Whether none from `first` on suppresses a box, and the product of their decays."""
        code, lanes, count = self._code, self._lanes, self.count.get()
        top, left, bottom, right, area = (each.repeat(lanes) for each in (*box, _area(box)))
        with code.repeat([first, area.like(1)]) as state:
            at, product = state
            tops, lefts, bottoms, rights, areas, labels = (
                c.vector(at, lanes) for c in self._columns
            )
            height = (bottom.at_most(bottoms) - top.at_least(tops)).at_least(0)
            shared = height * (right.at_most(rights) - left.at_least(lefts)).at_least(0)
            counts = numbered(code, at, lanes).compare("slt", count.resize("i32").repeat(lanes))
            if label:
                counts = both(counts, labels.compare("eq", label.repeat(lanes)))
            has_area = both(counts, both(area.compare("sgt", 0), areas.compare("sgt", 0)))
            overlaps = has_area.select(shared / (area + areas - shared), 0)
            stays = both(counts, suppresses(overlaps)).any().binary("xor", 1)
            product = product * decay(overlaps) if decay else product
            state[:] = [at + lanes, product, both(stays, (at + lanes).compare("slt", count))]
        return stays, product.fold(Vec.__mul__)


def _area(box: Sequence[Vec]) -> Vec:
    top, left, bottom, right = box
    return (bottom - top) * (right - left)


@dataclass(eq=False)
class Suppression(Selection):
    """Its sources are the boxes, the scores, the two thresholds, and sigma if it may be soft.

    Its results are `most` positions, the bits of their scores, and their number.
    """

    most: int

    def words(self) -> tuple[int, int]:
        return 2 * self.most + 1, _Chosen.size(self.most) + 3 * self.sources[1].size

    def parameters(self) -> Hashable:
        return self.most

    def emit(self, frame: Frame) -> None:
        code, lanes, (boxes, scores, *settings) = frame.code, frame.target.lanes, self.sources
        most_overlap, least_score, *sigma = (frame.value(s, Place((), 0, 1)) for s in settings)
        results, work = self.memory(frame, Index(), "i32")
        results.clear(2 * self.most, lanes)
        chosen = _Chosen(work, self.most, lanes)
        # For each box, how many of the chosen ones its score has already met.
        met = work.after(_Chosen.size(self.most))
        met.clear(scores.size, lanes)
        heap = Heap(met.after(scores.size, "i64"))

        def read(start: Index, width: int) -> Vec:
            return frame.value(scores, Place([start], 0, width)).repeat(width)

        def decay(overlaps: Vec) -> Vec:
            rate = sigma[0].compare("sgt", 0).select(sigma[0].like(-0.5) / sigma[0], 0)
            return elementary.exp(rate.repeat(lanes) * overlaps * overlaps)

        def goes_on() -> Vec:
            return both(chosen.count.get().compare("slt", most), heap.size.get().compare("sgt", 0))

        heap.push_passing(scores.size, lanes, read, least_score)
        most = heap.size.get().at_most(self.most)
        with as_long_as(code, goes_on):
            entry, count = heap.take(), chosen.count.get()
            position, before = Heap.position(entry), key_float(Heap.key(entry))
            y, x, y2, x2 = (
                frame.value(boxes, Place([Index(position), Index(None, i)], 1, 1)) for i in range(4)
            )
            box = y.at_most(y2), x.at_most(x2), y.at_least(y2), x.at_least(x2)
            stays, factor = chosen.compare(
                box,
                met[position].resize("i64"),
                lambda overlaps: overlaps.compare("sge", most_overlap.repeat(lanes)),
                decay if sigma else None,
            )
            with code.when(stays):
                score = before * factor if sigma else before
                met[position] = count.resize("i32")
                with code.when(score.compare("eq", before)):
                    results[count] = position.resize("i32")
                    results[count + self.most] = score
                    chosen.add(box)
                # As in LiteRT a chosen box goes back too, and is later suppressed by itself.
                with code.when(score.compare("sgt", least_score)):
                    heap.push(Heap.entry(float_key(score), position))
        results[2 * self.most] = chosen.count.get().resize("i32")


@dataclass(eq=False)
class Detection(Selection):
    """Its sources are the encodings, scores, anchors, and the scores that compete, in a line.

    Those are each box's best, or for the regular form all of them, class after class. One pass from
    the best down then serves every class, and only the boxes that it reaches are decoded.
    """

    op: DetectionPostProcess
    units: tuple[float, ...]  # of the first three sources
    storage: ClassVar[str] = "float32"

    @property
    def places(self) -> int:
        return self.op.max_detections * self.op.classes_per_detection

    def words(self) -> tuple[int, int]:
        tree = Tournament.size(self.sources[3].size)
        return 6 * self.places + 1, _Chosen.size(
            self.op.max_detections
        ) + 2 * self.op.classes + tree

    def parameters(self) -> Hashable:
        return self.op, self.units

    def emit(self, frame: Frame) -> None:
        code, lanes, op, line = frame.code, frame.target.lanes, self.op, self.sources[3]
        results, work = self.memory(frame, Index(), "float")
        results.clear(6 * self.places, lanes)
        chosen = _Chosen(work, op.max_detections, lanes)
        by_class = work.after(_Chosen.size(op.max_detections))
        by_class.clear(op.classes, lanes)

        def keys(start: Index, width: int) -> Vec:
            scores = frame.value(line, Place([start], 0, width)).repeat(width) * self.units[1]
            return scores.compare("sge", op.score_threshold).select(
                float_key(scores), no_key("i32")
            )

        def goes_on() -> Vec:
            return both(chosen.count.get().compare("slt", op.max_detections), tree.has_any())

        def stays(box: Sequence[Vec], label: Vec | None = None) -> Vec:
            def suppresses(overlaps: Vec) -> Vec:
                return overlaps.compare("sgt", op.overlap_threshold)

            return chosen.compare(box, code.constant(0, "i64"), suppresses, label=label)[0]

        def report(place: Vec, box: Sequence[Vec], row: Index, label: Vec) -> None:
            results[place * 4] = join(box)
            results[place + 4 * self.places] = label.cast("sitofp", "float")
            results[place + 5 * self.places] = self._real(frame, 1, row, Index(label), 1)

        tree = Tournament(by_class.after(2 * op.classes), line.size, keys)
        with as_long_as(code, goes_on):
            position, count = Index(tree.take()), chosen.count.get()
            if op.detections_per_class:
                column, row = divmod(position, self.sources[1].shape[0])
                label = column.value(code)
                with code.when(by_class[label].compare("slt", op.detections_per_class)):
                    box = self._decoded(frame, row)
                    with code.when(stays(box, label.cast("sitofp", "float"))):
                        by_class[label] += 1
                        report(count, box, row, label)
                        chosen.add(box, label.cast("sitofp", "float"))
            else:
                box = self._decoded(frame, position)
                with code.when(stays(box)):
                    heap = Heap(by_class.after(0, "i64"))
                    wanted = min(op.classes_per_detection, op.classes)
                    heap.keep_best(
                        op.classes,
                        wanted,
                        lambda at: float_key(self._real(frame, 1, position, at, 1)),
                    )
                    with code.loop(0, wanted) as loop:
                        rank = loop.index.value(code)
                        label = Heap.position(heap.entries[rank])
                        report(count * op.classes_per_detection + rank, box, position, label)
                    chosen.add(box)
        results[6 * self.places] = chosen.count.get().cast("sitofp", "float")

    def _real(self, frame: Frame, source: int, row: Index, column: Index, width: int) -> Vec:
        steps = frame.value(self.sources[source], Place([row, column], 1, width)).repeat(width)
        return steps * self.units[source]

    def _decoded(self, frame: Frame, row: Index) -> list[Vec]:
        """In float64 like LiteRT, so that overlaps fall on the same side of the threshold."""
        encoding, anchor = (
            self._real(frame, source, row, Index(), 4).cast("fpext", "double") for source in (0, 2)
        )
        offsets = encoding / frame.code.constants(self.op.scales, "float").cast("fpext", "double")
        sizes = anchor.pick([2, 3])
        centre = (offsets.pick([0, 1]) * sizes + anchor.pick([0, 1])).cast("fptrunc", "float")
        half = (elementary.exp_of_double(offsets.pick([2, 3])) * 0.5 * sizes).cast(
            "fptrunc", "float"
        )
        return [corner.pick([axis]) for corner in (centre - half, centre + half) for axis in (0, 1)]
