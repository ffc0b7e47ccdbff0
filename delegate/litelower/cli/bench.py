"""`litelower bench`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from litelower.cli import options
from litelower.cli.errors import fail


class BenchFormat(StrEnum):
    text = "text"
    json = "json"
    html = "html"


class Precision(StrEnum):
    float32 = "float32"
    bf16 = "bf16"


def bench(
    model: options.ModelArgument,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each node or fused group of one plan instead.")
    ] = False,
    signature: options.SignatureOption = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--input", metavar="FILE", help="As for `run`. None means random input."),
    ] = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    bgr: options.BgrOption = False,
    sample_rate: options.SampleRateOption = None,
    backends: options.BackendsOption = None,
    input_shape: options.InputShapeOption = None,
    threads: options.ThreadsOption = 1,
    precision: Annotated[
        Precision, typer.Option("--precision", help="bf16 applies where the CPU has it.")
    ] = Precision.float32,
    seconds: Annotated[
        float, typer.Option("--seconds", min=0, max=3600, metavar="S", help="Time for each engine.")
    ] = 1.0,
    seed: options.SeedOption = 0,
    format: Annotated[
        BenchFormat, typer.Option("--format", help="html is the plan's picture with time bars.")
    ] = BenchFormat.text,
    output: options.OutputOption = None,
) -> None:
    """Measure latency, load time and memory beside stock LiteRT."""
    from dataclasses import asdict

    from litelower.cli.output import deliver, json_text, progress, rendered
    from litelower.planning.report import FORMAT_VERSION, inspect
    from litelower.render.timings import bench_text, profile_text
    from litelower.tools.bench import bench as measure
    from litelower.tools.bench import profiling
    from litelower.tools.extras import require
    from litelower_models.format.reader import split_role

    if format is BenchFormat.html and not profile:
        fail("--format html shows a profile; add --profile")
    if format is BenchFormat.html:
        require("draw", "the HTML page")
    if format is BenchFormat.html and signature and input_shape:
        fail("--format html draws a signature at its own sizes; leave out --input-shape")
    chosen = (model, options.parse_backends(backends), options.parse_input_shapes(input_shape))
    settings: dict[str, Any] = {
        "precision": precision.value,
        "seconds": seconds,
        "seed": seed,
        "signature": signature,
        "files": files or (),
        "preprocessing": options.parse_preprocessing(mean, std, bgr, sample_rate),
    }
    if profile:
        entries = profiling.profile(*chosen, threads, **settings)
        totals = list(map(asdict, profiling.totals_by_operator(entries)))
        data = {"totals": totals, "profile": list(map(asdict, entries))}
        parts = profile_text(entries)
    else:
        with progress("measuring") as update:
            rows = measure(*chosen, threads, progress=update, **settings)
        data, parts = {"engines": list(map(asdict, rows))}, bench_text(rows)
    match format:
        case BenchFormat.text:
            content = rendered(*parts, is_plain=output is not None)
        case BenchFormat.json:
            content = json_text({"format_version": FORMAT_VERSION, "threads": threads, **data})
        case BenchFormat.html:
            from litelower.render.html import to_html

            times = dict.fromkeys((entry.nodes for entry in entries), 0.0)
            for entry in entries:
                times[entry.nodes] += entry.seconds
            content = to_html(inspect(*chosen), model.name, times)
    deliver(content, output, inputs=[Path(split_role(model)[0]), *(files or ())])
