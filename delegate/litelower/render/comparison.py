"""A comparison for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from litelower.render.terminal import heading, indented, table
from litelower.render.words import shortened, spans
from litelower.tools.compare import Comparison, Divergence, LayerDamage
from litelower.tools.compare.engines import description
from litelower.tools.compare.search import FLOAT_ARITHMETIC
from litelower.tools.tolerances import Difference
from litelower_models.diagnostics import printable


def comparison_text(result: Comparison, titles: Sequence[str]) -> Iterator[RenderableType]:
    """`titles` names the one model, or both."""
    first, second = (f"{engine} ({description(engine)})" for engine in result.engines)
    names = [(printable(title), "bold") for title in titles]
    if len(names) == 1:
        yield Text.assemble(names[0], f"  {first} against {second}")
    else:
        yield Text.assemble(
            names[0], f" on {result.engines[0]} against ", names[1], f" on {result.engines[1]}"
        )
    if result.outputs:
        yield from ("", indented(_differences("output", result.outputs)))
    if result.layers:
        yield from _layers(result.layers)
    if result.divergence and not result.layers:
        yield from _divergence(result.divergence, len(titles) == 1)
    if result.notes:
        yield Text("".join(f"\n{printable(note)}" for note in result.notes))
    if result.by_node:
        worst = max(gap.error for gap in result.outputs)
        verdict = f"They agree node by node, but their outputs are {worst:.2g} apart."
        yield Text(f"\n{verdict}", "bold yellow")
    elif result.agree:
        yield Text("\nThey agree.", "bold green")
    else:
        yield Text("\nThey differ.", "bold red")


def _differences(subject: str, found: Sequence[Difference]) -> RenderableType:
    rows = (
        [
            shortened(gap.name, 40),
            f"{gap.relative_rms:.2g}",
            f"{gap.largest:.3g}",
            "-" if gap.steps is None else str(gap.steps),
            f"{gap.unequal:.1%}",
            gap.remark,
        ]
        for gap in found
    )
    return table([subject, ">relative RMS", ">largest error", ">steps", ">unequal", ""], rows)


def _layers(layers: Sequence[LayerDamage]) -> Iterator[RenderableType]:
    yield heading("The quantized model's layers, by what each alone does to the outputs")
    rows = (
        [
            "-" if layer.node is None else str(layer.node),
            layer.op,
            shortened(layer.name, 32),
            f"{layer.damage:.2g}",
            layer.cause.replace("-", " ") if layer.blamed else "",
        ]
        for layer in layers
    )
    yield indented(table([">node", "operator", "name", ">relative RMS", ""], rows))
    blamed = [layer for layer in layers if layer.blamed]
    if not blamed:
        yield Text("\nNo layer is to blame.")
        return
    yield heading("To blame")
    for layer in blamed:
        place = "the input" if layer.node is None else f"node {layer.node} {layer.op}"
        cause = f"{layer.cause.replace('-', ' ')}: {layer.detail}"
        yield indented(Text(printable(f'{place} "{shortened(layer.name, 60)}": {cause}')))
    yield Text("\n`litelower convert` with --quantize and --calibration mends the float model.")


def _divergence(place: Divergence, is_one_model: bool) -> Iterator[RenderableType]:
    yield heading(
        f'First to diverge: node {place.node} {printable(place.op)} "{shortened(place.name, 60)}"'
    )
    lines = []
    if not is_one_model:
        lines.append("It is the second model's first node whose output differs from the first's.")
    elif len(place.nodes) == 1:
        lines.append("It diverges by itself, on the same inputs.")
    else:
        ops = ", ".join(printable(step.name) for step in place.cut.steps[:8])
        lines.append(f"It takes nodes {spans(place.nodes)} together ({ops}); fewer of them agree.")
    if place.blamed and place.referee:
        is_engine = place.referee != FLOAT_ARITHMETIC
        referee = description(place.referee) if is_engine else place.referee
        lines.append(f"At fault: {description(place.blamed)}. The other side matches {referee}.")
    yield from (indented(Text(line)) for line in lines)
    if place.differences:
        yield from ("", indented(_differences("tensor", place.differences)))
