"""`litelower convert`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli import options


class QuantizeMode(StrEnum):
    none = "none"
    float16 = "float16"
    dynamic = "dynamic"
    int4 = "int4"
    int8 = "int8"
    int16 = "int16"


class IoType(StrEnum):
    float32 = "float32"
    int8 = "int8"
    uint8 = "uint8"
    int16 = "int16"


def convert(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="A .tflite, .keras or .h5 file, or a SavedModel."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.tflite", help="The file to write.")
    ],
    input_shape: options.InputShapeOption = None,
    batch: Annotated[
        int | None, typer.Option("--batch", min=1, metavar="N", help="Fix the batch at this size.")
    ] = None,
    quantize: Annotated[
        QuantizeMode, typer.Option("--quantize", help="Quantize, check the result, and mend it.")
    ] = QuantizeMode.none,
    calibration: Annotated[
        Path | None,
        typer.Option(
            "--calibration",
            metavar="PATH",
            help="Typical inputs, which int8 and int16 need: an .npy or .npz file with "
            "samples along the first axis, or a folder or CSV of pictures, sounds or arrays.",
        ),
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(
            "--keep-float",
            metavar="PATTERN",
            help="Do not quantize these layers: an operator, a part of a name, or a name with "
            "wildcards. May be repeated.",
        ),
    ] = None,
    io_type: Annotated[
        IoType | None,
        typer.Option(
            "--io-type",
            help="The type of an int8 or int16 model's inputs and outputs.  [default: that of "
            "their layers]",
        ),
    ] = None,
    mean: options.MeanOption = None,
    std: options.StdOption = None,
    bgr: options.BgrOption = False,
    sample_rate: options.SampleRateOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option("--tolerance", min=0, metavar="X", help="The largest relative RMS error."),
    ] = None,
    target: Annotated[
        str,
        typer.Option(
            "--target", metavar="NAME", help="Rewrite for xnnpack, gpu, micro or tflite-2.N."
        ),
    ] = "xnnpack",
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Validate, but do not compare outputs.")
    ] = False,
    every: Annotated[bool, typer.Option("--all", help="List each change by itself.")] = False,
    format: options.FormatOption = options.Format.text,
) -> None:
    """Write a checked .tflite file from Keras, a SavedModel or .tflite."""
    import litelower.tools.convert
    from litelower.cli.output import remark, show, show_json
    from litelower.render.conversion import conversion_text

    result = litelower.tools.convert.convert(
        source,
        output,
        input_shapes=options.parse_input_shapes(input_shape),
        batch=batch,
        quantize=quantize.value,
        calibration=calibration,
        preprocessing=options.parse_preprocessing(mean, std, bgr, sample_rate),
        tolerance=tolerance,
        keep_float=keep_float or (),
        io_type=io_type.value if io_type else None,
        target=target,
        check=not no_check,
        progress=remark if sys.stderr.isatty() else lambda stage: None,
    )
    if format is options.Format.json:
        show_json(result.as_dict())
    else:
        show(*conversion_text(result, str(output), every=every))
