"""`litelower run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from litelower.cli import options
from litelower.cli.errors import FAILED, UNUSABLE

if TYPE_CHECKING:
    from litelower.tools.run_files import FileResult, FileRun

FORMAT_VERSION = 1

LabelsOption = Annotated[
    Path | None,
    typer.Option("--labels", metavar="FILE", help="Class names, in place of the model's own."),
]
LabelOffsetOption = Annotated[
    int | None,
    typer.Option(
        "--label-offset", metavar="N", help="Add N to each label's number to get its class."
    ),
]
SignatureOption = Annotated[
    str | None, typer.Option("--signature", metavar="KEY", help="Call this signature.")
]


def run(
    model: options.ModelArgument,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE",
            help="Pictures, sounds, .npy or .npz files, or folders. None means random input.",
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="Save the outputs as .npy or .npz, or draw them in a .png or .jpg, or a folder.",
        ),
    ] = None,
    labels: LabelsOption = None,
    label_offset: LabelOffsetOption = None,
    top: Annotated[
        int | None,
        typer.Option("--top", min=1, metavar="K", help="Show the K best classes.  [default: 5]"),
    ] = None,
    min_score: Annotated[
        float, typer.Option("--min-score", metavar="X", help="Draw the boxes that score X or more.")
    ] = 0.5,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    bgr: options.BgrOption = False,
    sample_rate: options.SampleRateOption = None,
    signature: SignatureOption = None,
    seed: options.SeedOption = 0,
    backends: options.BackendsOption = None,
    input_shape: options.InputShapeOption = None,
    threads: options.ThreadsOption = 1,
    no_fallback: Annotated[
        bool, typer.Option("--no-fallback", help="Fail if any node is dynamic or left to the host.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Write the delegation log to stderr.")
    ] = False,
    format: options.FormatOption = options.Format.text,
) -> None:
    """Run a model on pictures, sounds, arrays or random input."""
    from litelower.cli.output import complain, delegation_log, progress, remark, show, show_json
    from litelower.render.results import result_data, result_text
    from litelower.tools.run_files import run_files
    from litelower_models.diagnostics import ModelError

    archive = Path(output) if output and output.lower().endswith((".npy", ".npz")) else None
    gallery = None
    if output and not archive:
        from litelower.render.drawing.gallery import Gallery

        gallery = Gallery(output)
    with delegation_log(verbose):
        job = run_files(
            model,
            files or (),
            labels=labels,
            label_offset=label_offset,
            top=top or 5,
            preprocessing=options.parse_preprocessing(mean, std, bgr, sample_rate),
            seed=seed,
            signature=signature,
            backends=options.parse_backends(backends),
            input_shapes=options.parse_input_shapes(input_shape),
            num_threads=threads,
            fallback=not no_fallback,
        )
    for kind, description in job.preprocessing.items():
        remark(f"{kind}s: {description}")
    others = [model, *filter(None, [labels])]
    if gallery:
        gallery.prepare(job, others)
    is_ranked = bool(top or job.preprocessing or any(job.ranker.labels.values()))
    kept, entries, status = [], [], 0
    with progress("running", is_wanted=len(job) > 1) as update:
        for done, result in enumerate(job, 1):
            if result.error:
                complain(
                    f"{result.source}: {getattr(result.error, 'strerror', None) or result.error}"
                )
                status = max(status, FAILED if isinstance(result.error, ModelError) else UNUSABLE)
            elif archive:
                kept.append(result)
            elif gallery:
                gallery.add(result, min_score, top)
            if format is options.Format.json:
                entries.append(result_data(result, job.model.outputs))
            elif not result.error:
                title = result.source or f"random input, seed {seed}"
                show(*result_text(result, title, job.model.outputs, ranked=is_ranked))
            update(done, len(job))
    if format is options.Format.json:
        show_json(
            {
                "format_version": FORMAT_VERSION,
                "preprocessing": job.preprocessing,
                "results": entries,
            }
        )
    if archive and kept:
        _save(archive, job, kept, others)
    if kept or (gallery and gallery.written):
        remark(f"wrote {output}")
    raise typer.Exit(status)


def _save(path: Path, job: FileRun, results: list[FileResult], inputs: list[Path]) -> None:
    """Arrays go by output name, after the file's name where there are several samples."""
    from litelower.tools.media.arrays import write_arrays

    arrays = {(r.source, name): array for r in results for name, array in r.outputs.items()}
    inputs += [file for files in job.samples.groups for file in files]
    write_arrays(path, results[0].outputs if len(job) == 1 else arrays, inputs)
