"""Arguments and options that several commands share."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from litelower.planning.plan import InputShapes
    from litelower.tools.media.samples import Preprocessing


class Format(StrEnum):
    text = "text"
    json = "json"


ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file or .litertlm bundle.")
]
BackendsOption = Annotated[
    str | None,
    typer.Option(
        "--backends",
        metavar="NAME,...",
        help="Back ends to ask, in order, from jit, xnnpack, numpy and your plugins'.",
    ),
]
InputShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="[INPUT=]SIZES",
        help="Resize an input, as in 1,224,224,3 or image=4x96x96x1. Repeat it for more inputs.",
    ),
]
SignatureOption = Annotated[
    str | None,
    typer.Option("--signature", metavar="KEY", help="Call this signature, not the main graph."),
]
ThreadsOption = Annotated[
    int, typer.Option("--threads", min=1, max=1024, metavar="N", help="Threads to compute with.")
]
SeedOption = Annotated[
    int, typer.Option("--seed", min=0, metavar="N", help="Seed of the random inputs.")
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to write the result.")]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write to this file, not to stdout."),
]
MeanOption = Annotated[
    str | None,
    typer.Option(
        "--mean",
        metavar="X[,X,X]",
        help="Pictures become (pixel - mean) / std, from pixels of 0 to 255.",
    ),
]
StdOption = Annotated[str | None, typer.Option("--std", metavar="X[,X,X]", help="See --mean.")]
BgrOption = Annotated[bool, typer.Option("--bgr", help="The model takes blue first.")]
SampleRateOption = Annotated[
    int | None,
    typer.Option(
        "--sample-rate", min=1, max=768_000, metavar="HZ", help="The rate of the model's waveform."
    ),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="MODULE",
        help="First import this module or .py file, for its operators and back ends. Repeatable.",
    ),
]


def with_plugins(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the option `--plugin`."""

    @functools.wraps(command)
    def run(*, plugins: list[str] | None = None, **arguments: Any) -> None:
        for plugin in plugins or ():
            _import_plugin(plugin)
        command(**arguments)

    signature = inspect.signature(command, eval_str=True)
    kind = inspect.Parameter.KEYWORD_ONLY
    option = inspect.Parameter("plugins", kind, default=None, annotation=PluginOption)
    parameters = [*signature.parameters.values(), option]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _import_plugin(plugin: str) -> None:
    import traceback

    from litelower_lowering.litert.plugins import import_plugin

    try:
        import_plugin(plugin)
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        raise ImportError(f"--plugin {plugin}: {where}{type(error).__name__}: {error}") from error


def parse_preprocessing(
    mean: str | None, std: str | None, bgr: bool, sample_rate: int | None
) -> Preprocessing:
    from litelower.tools.media.samples import Preprocessing

    def numbers(text: str | None, option: str) -> list[float]:
        try:
            return [float(part) for part in (text or "").strip("[]()").replace(",", " ").split()]
        except ValueError:
            message = f"{text!r} is not one number, or one for each channel"
            raise typer.BadParameter(message, param_hint=option) from None

    return Preprocessing(numbers(mean, "--mean"), numbers(std, "--std"), bgr, sample_rate)


def parse_backends(text: str | None) -> list[str] | None:
    return None if text is None else text.lower().replace(",", " ").split()


def parse_input_shapes(texts: list[str] | None) -> InputShapes | None:
    """Each shape is for the input with that name or position, or else for the next input."""
    if not texts:
        return None
    shapes: dict[str | int, tuple[int, ...]] = {}
    for position, text in enumerate(texts):
        name, _, sizes = text.rpartition("=")
        parts = re.sub(r"[,xX×\[\]()]", " ", sizes).split()  # noqa: RUF001
        if not sizes or not all(part.isdecimal() for part in parts):
            message = f"{text!r} is not a list of sizes such as 1,224,224,3"
            raise typer.BadParameter(message, param_hint="--input-shape")
        key = int(name) if name.isdecimal() else name or position
        if key in shapes:
            raise typer.BadParameter(f"input {key!r} is given twice", param_hint="--input-shape")
        shapes[key] = tuple(map(int, parts))
    return shapes  # type: ignore[return-value]
