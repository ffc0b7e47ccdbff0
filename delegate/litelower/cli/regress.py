"""`litelower regress`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from litelower.cli.errors import FAILED, fail
from litelower.cli.options import BackendsOption, Format, FormatOption, parse_backends

if TYPE_CHECKING:
    from litelower.tools.regress import Regression
    from litelower.tools.regress.baseline import BaselineCheck


def regress(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help=".tflite files, or folders of them.")
    ],
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Try only N variants in all.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, metavar="N", help="Seed of the variants and their inputs.")
    ] = 0,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep failing variants in this folder.")
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(min=1, max=10**6, metavar="SECONDS", help="A slower variant is a hang."),
    ] = 60,
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Instead of trying variants, compare the models' verdicts, inputs, outputs and "
            "weights with this file. A missing file is recorded, unless CI is set.",
        ),
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Record the baseline again.")] = False,
    backends: BackendsOption = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Keep the baseline of another runtime: xnnpack, gpu, micro or tflite-2.N.",
        ),
    ] = None,
    format: FormatOption = Format.text,
) -> None:
    """Corrupt each node's options, one change at a time, and check every variant."""
    from litelower.cli.output import progress, show_json
    from litelower.tools.regress import Regression
    from litelower.tools.regress import regress as try_variants
    from litelower.tools.regress.baseline import IllFormedWarning, check_baseline

    if update and baseline is None:
        fail("--update needs --baseline FILE")
    if target is not None and baseline is None:
        fail("--target needs --baseline FILE")
    if baseline is not None and (samples or save):
        fail("--baseline tries no variants, so it takes neither --samples nor --save")
    names = parse_backends(backends)
    result: Regression | BaselineCheck
    if baseline is not None:
        with warnings.catch_warnings(
            action="ignore", category=IllFormedWarning
        ):  # it is a note too
            result = check_baseline(models, baseline, backends=names, target=target, update=update)
    else:
        with progress("Trying variants") as advance:
            result = try_variants(
                models,
                samples=samples,
                seed=seed,
                backends=names,
                save=save,
                timeout=timeout,
                progress=advance,
            )
    if format is Format.json:
        show_json(result.to_dict())
    elif isinstance(result, Regression):
        _show_variants(result)
    else:
        _show_baseline(result, baseline)
    if not result.ok:
        raise typer.Exit(FAILED)


def _show_variants(result: "Regression") -> None:
    from collections import Counter

    from litelower.cli.output import show
    from litelower.render.terminal import table
    from litelower.render.words import counted
    from litelower.tools.regress.judge import GOOD_OUTCOMES

    columns = (*GOOD_OUTCOMES, "failed")
    tally = Counter[tuple[str, str]](
        (v.op, v.outcome if v.ok else "failed") for v in result.variants
    )
    ops = sorted({op for op, _ in tally})
    rows = [[op, *(f"{tally[op, column]:,}" for column in columns)] for op in ops]
    totals = (f"{sum(tally[op, column] for op in ops):,} {column}" for column in columns)
    tried = f"{len(result.variants):,} of {counted(result.possible, 'variant')}"
    show(
        table(["operator", *(f">{column}" for column in columns)], rows),
        *(f"\n{failure}" for failure in result.failures),
        f"\n{tried} on {', '.join(result.backends)} with seed {result.seed}: {', '.join(totals)}",
    )


def _show_baseline(result: "BaselineCheck", path: Path | None) -> None:
    from litelower.cli.output import show
    from litelower.render.words import counted
    from litelower_models.diagnostics import printable

    scope = f"{counted(result.nodes, 'node')} of {counted(result.models, 'model')}"
    if result.recorded:
        summary = f"Recorded {scope} in {path}"
    elif not result.models:
        summary = "Nothing was checked"
    elif result.ok:
        summary = f"No change in {scope} since {path}"
    else:
        summary = f"{counted(len(result.drifts), 'change')} since {path}; --update accepts them"
    show(*map(str, result.drifts), *map(printable, [*result.notes, summary]))
