"""Quantize a float model, check the result, and mend what the check finds."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from litelower.planning.plan import Plan
from litelower.tools.convert.checking import CONVERSION_MISMATCH
from litelower.tools.convert.quantize.baseline import Baseline, Data
from litelower.tools.convert.quantize.equalising import equalise
from litelower.tools.convert.quantize.interface import with_interface
from litelower.tools.convert.quantize.masks import soften_masks
from litelower.tools.convert.quantize.precisions import STATIC
from litelower.tools.convert.quantize.report import Mend, describe, mend_at
from litelower.tools.convert.quantize.request import Request
from litelower.tools.convert.quantize.search import Search
from litelower.tools.float_twin import with_plain_weights
from litelower.tools.tolerances import FLOAT_TOLERANCE, Difference
from litelower_lowering.ir.steps import Step
from litelower_lowering.rewrite.editing import copy_model
from litelower_models.diagnostics import ModelError
from litelower_models.graph import Model

log = logging.getLogger("litelower")

_HARMLESS = 0.2  # of the tolerance; such a result is left as it is


@dataclass(frozen=True)
class Quantized:
    model: Model
    differences: list[Difference]
    mends: list[Mend]
    plain_error: float | None  # of the worst output before any mending


def require_floats(model: Model) -> None:
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        grid = tensor.quantization
        if grid and (grid.details or grid.scales.any()) and not tensor.type.startswith("float"):
            raise ValueError(
                f'the model is quantized already ("{tensor.name}" is {tensor.type}); start from '
                "its float source"
            )


def quantize_model(model: Model, source: Model, data: Data, request: Request) -> Quantized:
    """`model` is `source` after its rewrites. Raises ModelError if no result is close enough."""
    model = with_plain_weights(model, Plan(model, [], has_own_host=False).graphs)
    request.progress("calibrating")
    original, is_static = Baseline(model, data), request.mode in STATIC
    if is_static:
        _require_variety(original)
        _warn_of_extreme_samples(original)
    search = Search(original, request, source)
    first, mends = search.attempt(()), list[Mend]()
    plain_error = first.verdict.error if request.check else None
    if request.check and request.problems(first.verdict, _HARMLESS):
        even_out = partial(equalise, trusts_ranges=is_static)
        for kind, change in (("mask", soften_masks), ("equalise", even_out)):
            changed, found = _changed(search.baseline, source, kind, change)
            if found and original.judge(changed).error <= FLOAT_TOLERANCE:
                request.progress("calibrating after exact changes")
                other = Search(Baseline(changed, data), request, source)
                again = other.attempt(())
                # While another fault swamps the outputs, they cannot show a gain.
                if again.verdict.error < first.verdict.error or request.problems(first.verdict):
                    search, first, mends = other, again, [*mends, *found]
    if request.check and request.problems(first.verdict):
        first = search.with_corrected_biases(first)
    last = search.widen(first) if request.check else first
    if count := last.corrected_biases:
        message = f"moved {count} biases, to cancel the mean error of rounded weights"
        mends.append(Mend("bias", 0, None, "", "", message))
    mends += describe(search.layers, first, last, search.kept, source)
    result = with_interface(last.model, search.baseline, request.io_type)
    verdict = last.verdict
    if request.check and request.io_type not in (None, "float32"):
        verdict = original.judge(result)
        fix = "leave out --io-type, or choose int16 or float32"
        if problems := request.problems(verdict):
            raise ModelError(
                CONVERSION_MISMATCH(f"with {request.io_type} inputs and outputs, {each}", fix=fix)
                for each in problems
            )
    return Quantized(result, verdict.differences, mends, plain_error)


def _require_variety(baseline: Baseline) -> None:
    """Ranges from blank data pass the check on that data, and fit no real input."""
    entries = baseline.entries.values()
    inputs = [(entry, value) for entry in entries for value in entry.graph.inputs]
    ranges = [entry.extremes.range(value.index) for entry, value in inputs]
    are_floats = bool(inputs) and all(value.type == "float32" for _, value in inputs)
    if are_floats and all(low == high for low, high in ranges):
        raise ValueError(
            f"the calibration data is {ranges[0][0]:zg} throughout; give inputs like those that "
            "the model gets in use"
        )


def _warn_of_extreme_samples(baseline: Baseline) -> None:
    for entry in baseline.entries.values():
        if len(usual := entry.usual_calls) < len(entry.peaks):
            worst = max(entry.peaks)
            log.warning(
                "calibration sample %d reaches %.3g, and most stay within %.3g; if it was not "
                "prepared like them, leave it out, as it stretches every range",
                entry.peaks.index(worst), worst, max(entry.peaks[i] for i in usual),
            )  # fmt: skip


def _changed(
    baseline: Baseline, source: Model, kind: str, change: Callable[..., Iterator[tuple[Step, str]]]
) -> tuple[Model, list[Mend]]:
    model = copy_model(baseline.model)
    return model, [
        mend_at(step, source, kind, message)
        for index, entry in baseline.entries.items()
        for graph in [model.subgraphs[index]]
        for step, message in change(entry, graph, set(graph.outputs))
    ]
