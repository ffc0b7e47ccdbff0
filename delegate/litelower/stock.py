"""Predict what another runtime does with a file, without running it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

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
    from litelower_lowering.rewrite import rewrite_model

    try:
        converted = rewrite_model(parsed, target=target).model
    except ModelError:
        return report
    after = runtime.predict(converted)

    def judged(
        findings: tuple[StockFinding, ...], remaining: tuple[StockFinding, ...]
    ) -> tuple[StockFinding, ...]:
        stay = {_identity(converted, finding) for finding in remaining}
        return tuple(replace(f, convert_cures=_identity(parsed, f) not in stay) for f in findings)

    return replace(
        report,
        left_out=judged(report.left_out, after.left_out),
        warnings=judged(report.warnings, after.warnings),
        converted_partitions=after.partitions,
        converted_left_out=len(after.left_out),
    )


def _identity(model: Model, finding: StockFinding) -> Hashable:
    """Conversion renumbers nodes, but tensors keep their indices."""
    node = model.subgraphs[finding.subgraph].nodes[finding.node]
    return finding.subgraph, node.outputs or (node.op, node.inputs)
