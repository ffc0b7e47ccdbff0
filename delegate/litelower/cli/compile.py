"""`litelower compile`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli import options


class System(StrEnum):
    linux = "linux"
    android = "android"


def compile(
    model: options.ModelArgument,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="NET.o",
            help="The object file. NET.h is written beside it, and names begin with NET.",
        ),
    ],
    cpu: Annotated[
        str,
        typer.Option(
            "--cpu", metavar="NAME", help="A core or instruction set, such as cortex-a76 or avx2."
        ),
    ] = "native",
    system: Annotated[
        System, typer.Option("--system", help="Where the program will run.")
    ] = System.linux,
    input_shape: options.InputShapeOption = None,
    signature: Annotated[
        str | None,
        typer.Option("--signature", metavar="KEY", help="Compile this alone, as the main graph."),
    ] = None,
) -> None:
    """Write an object file and a header for C, C++ or Android."""
    import litelower.tools.compile
    from litelower.cli.output import show
    from litelower_models.diagnostics import printable

    shapes = options.parse_input_shapes(input_shape)
    made = litelower.tools.compile.compile(
        model, output, cpu=cpu, system=system.value, input_shapes=shapes, signature=signature
    )
    show(
        printable(f"wrote {made.path} ({made.nbytes:,} bytes) and {made.header}"),
        f"for {made.architecture} {made.system} with {made.cpu}; "
        f"a handle takes {made.handle_bytes:,} bytes",
        f"call {made.prefix}_create, then {' or '.join(made.functions)}; link with -lm -pthread",
    )
