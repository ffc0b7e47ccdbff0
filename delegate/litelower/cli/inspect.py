"""`litelower inspect`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli.errors import FAILED, fail
from litelower.cli.options import (
    BackendsOption,
    InputShapeOption,
    ModelArgument,
    OutputOption,
    parse_backends,
    parse_input_shapes,
)


class ReportFormat(StrEnum):
    text = "text"
    json = "json"
    html = "html"
    dot = "dot"


def inspect(
    model: ModelArgument,
    everything: Annotated[
        bool, typer.Option("--all", help="List every node and every diagnostic.")
    ] = False,
    backends: BackendsOption = None,
    input_shape: InputShapeOption = None,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Fail if any node is dynamic, or left to the host or by a target."
        ),
    ] = False,
    stock: Annotated[
        bool, typer.Option("--stock", help="Tell what stock LiteRT's XNNPACK leaves out, and why.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="Predict another runtime: xnnpack, gpu, micro or tflite-2.N. Implies --stock.",
        ),
    ] = None,
    format: Annotated[
        ReportFormat, typer.Option("--format", help="html is one offline page; dot is Graphviz.")
    ] = ReportFormat.text,
    output: OutputOption = None,
) -> None:
    """Validate a model and show where each node would run."""
    from litelower.cli.output import deliver, json_text, rendered
    from litelower.planning import report as reports
    from litelower.render import words
    from litelower.render.dot import to_dot
    from litelower.render.text import to_text

    if stock or target is not None:
        if backends is not None or input_shape:
            fail("--stock is about the file as it is: no --backends or --input-shape")
        _inspect_stock(model, "xnnpack" if target is None else target, strict, format, output)
        return
    shapes = parse_input_shapes(input_shape)
    report = reports.inspect(model, parse_backends(backends), shapes, fallback=not strict)
    match format:
        case ReportFormat.text:
            text = to_text(report, model.name, everything=everything)
            content = rendered(text, is_plain=output is not None)
        case ReportFormat.json:
            content = json_text(report.as_dict())
        case ReportFormat.html:
            from litelower.render.html import to_html

            content = to_html(report, model.name)
        case ReportFormat.dot:
            content = to_dot(report, model.name)
    deliver(content, output, inputs=[model])
    if not report.ok:
        if output or format in (ReportFormat.html, ReportFormat.dot):
            fail(f"{model.name} has errors; the report lists them", FAILED)
        raise typer.Exit(FAILED)
    if strict and (left := [n for n in report.nodes if n.status in ("unsupported", "dynamic")]):
        count = words.counted(len(left), "node")
        fail(f"--strict: no back end takes {count}: {words.node_spans(left)}", FAILED)


def _inspect_stock(
    model: Path, target: str, strict: bool, format: ReportFormat, output: Path | None
) -> None:
    from dataclasses import asdict

    from litelower.cli.output import deliver, json_text, rendered
    from litelower.planning import report
    from litelower.render.dot import to_dot
    from litelower.render.stock import render_stock, target_view
    from litelower.stock import predict_stock
    from litelower_lowering.targets.catalogue import find_target
    from litelower_models.diagnostics import ModelError

    try:
        runtime = find_target(target)
    except ValueError as error:
        fail(f"--target: {error}")
    prediction = predict_stock(model, target=target)
    checked = report.inspect(model, ["numpy"])
    match format:
        case ReportFormat.text:
            content = rendered(render_stock(prediction), is_plain=output is not None)
        case ReportFormat.json:
            content = json_text({"format_version": report.FORMAT_VERSION, **asdict(prediction)})
        case ReportFormat.html:
            from litelower.render.html import to_html

            content = to_html(checked, model.name, target=target_view(prediction))
        case ReportFormat.dot:
            content = to_dot(checked, model.name, target=target_view(prediction))
    deliver(content, output, inputs=[model])
    if errors := [finding for finding in checked.diagnostics if finding.severity == "error"]:
        raise ModelError(errors)
    if strict and not prediction.is_whole:
        problem = "leaves out nodes, or gets them wrong" if prediction.loads else "cannot run it"
        fail(f"--strict: the target {runtime.name} {problem}", FAILED)
