"""Predict what another runtime does with a file, without running it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.targets.catalogue import find_target
from litelower_lowering.targets.report import StockFinding, StockReport
from litelower_models.diagnostics import ModelError
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Model

__all__ = ["StockFinding", "StockReport", "predict_stock"]


def predict_stock(
    model: ModelSource, *, target: str = "xnnpack", try_convert: bool = True
) -> StockReport:
    """Which nodes of the unmodified file the target leaves out and why, and what `convert` cures.

    `target` is "xnnpack", "gpu", "micro" or a release such as "tflite-2.14".
    """
    runtime = find_target(target)
    parsed = read_model(model, mapped=True)
    report: StockReport = runtime.predict(parsed)
    if not try_convert:
        return report
    report = _after_conversion(parsed, report, {})
    remains = any(not found.convert_cures for found in (*report.left_out, *report.warnings))
    shapes = _sample_shapes(parsed) if remains else None
    return _after_conversion(parsed, report, shapes) if shapes else report


def _sample_shapes(model: Model) -> Resizes | None:
    """For a model with open dimensions, fixed input shapes at which it is well-formed."""
    from litelower_lowering.rewrite.sizing import InputSizes

    sizing = InputSizes(model, {}, None)
    try:
        return sizing.analyses(model)[0][0] if any(map(sizing.is_open, sizing.wanted)) else None
    except ModelError:
        return None


def _after_conversion(model: Model, report: StockReport, shapes: Resizes) -> StockReport:
    """What `convert` cures is found by the very rewrite that it would make."""
    from litelower_lowering.rewrite import rewrite_model

    try:
        rewritten = rewrite_model(model, shapes, target=report.target)
    except ModelError:
        return report
    after = rewritten.prediction

    def judged(
        findings: tuple[StockFinding, ...], remaining: tuple[StockFinding, ...]
    ) -> tuple[StockFinding, ...]:
        stay = {_identity(rewritten.model, finding) for finding in remaining}
        stay |= {rewritten.origins.get((found.subgraph, found.node)) for found in remaining}
        return tuple(
            found
            if found.convert_cures or stay & {_identity(model, found), (found.subgraph, found.node)}
            else replace(found, convert_cures=True, needs_input_shape=bool(shapes))
            for found in findings
        )

    left_out, warnings = (
        judged(report.left_out, after.left_out),
        judged(report.warnings, after.warnings),
    )
    report = replace(report, left_out=left_out, warnings=warnings)
    if not shapes:
        left = len(after.left_out)
        return replace(report, converted_partitions=after.partitions, converted_left_out=left)
    is_better = any(found.needs_input_shape for found in (*left_out, *warnings))
    return replace(report, sized_left_out=len(after.left_out) if is_better else None)


def _identity(model: Model, finding: StockFinding) -> Hashable:
    """Conversion renumbers nodes, but tensors keep their indices."""
    node = model.subgraphs[finding.subgraph].nodes[finding.node]
    return finding.subgraph, node.outputs or (node.op, node.inputs)
