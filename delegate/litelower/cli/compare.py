"""`litelower compare`."""

from pathlib import Path
from typing import Annotated

import typer

from litelower.cli import options
from litelower.cli.errors import FAILED


def compare(
    model: options.ModelArgument,
    other: Annotated[
        Path | None,
        typer.Argument(metavar="OTHER", help="A second model that should compute the same."),
    ] = None,
    between: Annotated[
        str | None,
        typer.Option(
            "--between",
            "--backends",
            metavar="A,B",
            help="Two of litelower, jit, xnnpack, numpy, litert (stock, with XNNPACK), "
            "litert-builtin, litert-reference, litert-gpu and micro.  [default: litelower,litert; "
            "for two models, litelower]",
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--input",
            metavar="FILE",
            help="As for `run`, or stacked samples. None means random input.",
        ),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(
            "--save", metavar="FILE", help="Write the smallest failing subgraph and its inputs."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option("--tolerance", min=0, metavar="X", help="The largest relative RMS error."),
    ] = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    bgr: options.BgrOption = False,
    sample_rate: options.SampleRateOption = None,
    seed: options.SeedOption = 0,
    input_shape: options.InputShapeOption = None,
    signature: options.SignatureOption = None,
    threads: options.ThreadsOption = 1,
    format: options.FormatOption = options.Format.text,
) -> None:
    """Find the first node where two back ends or models differ."""
    import litelower.tools.compare
    from litelower.cli.output import progress, remark, show, show_json
    from litelower.render.comparison import comparison_text

    models = [model] if other is None else [model, other]
    with progress("comparing") as update:
        result = litelower.tools.compare.compare(
            model,
            other,
            engines=options.parse_backends(between),
            files=files or (),
            preprocessing=options.parse_preprocessing(mean, std, bgr, sample_rate),
            seed=seed,
            tolerance=tolerance,
            input_shapes=options.parse_input_shapes(input_shape),
            signature=signature,
            num_threads=threads,
            progress=update,
        )
    if format is options.Format.json:
        show_json(result.as_dict())
    else:
        show(*comparison_text(result, [path.name for path in models]))
    if result.divergence and save:
        written = result.divergence.save(save, [*models, *(files or ())])
        remark(f"wrote {' and '.join(map(str, written))}")
    elif result.divergence:
        remark("--save FILE.tflite writes that subgraph and its inputs.")
    raise typer.Exit(0 if result.agree else FAILED)
