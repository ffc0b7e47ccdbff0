"""`litelower demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    digit: Annotated[
        int, typer.Option("--digit", min=0, max=9, metavar="N", help="The digit to draw.")
    ] = 7,
    save: Annotated[
        Path | None,
        typer.Option("--save", metavar="DIR", help="Keep the models, a picture and labels here."),
    ] = None,
) -> None:
    """Inspect and run a small built-in model, then reject a broken one."""
    import numpy as np
    from rich.text import Text

    from litelower.cli.output import remark, show
    from litelower.loading import load
    from litelower.planning.report import inspect
    from litelower.render.terminal import diagnostic_text, indented, table
    from litelower.render.text import to_text
    from litelower.tools.workload import WITHOUT_JIT
    from litelower_models import sample
    from litelower_models.diagnostics import ModelError

    def step(title: str) -> None:
        show(Text(title, "bold reverse"), "")

    model, backends = sample.digit_model(), WITHOUT_JIT
    step("1. Inspect a model that reads digits. Its Reshape has corrupted options.")
    show(to_text(inspect(model, backends), "digits.tflite"), "")

    step("2. Run it on a smudged digit. The shape tensor is used, so the answer is right.")
    picture = sample.smudged_digit(digit)
    (scores,) = load(model, backends)(picture[None, :, :, None])
    drawing = ("".join(" .+#"[round(3 * ink)] * 2 for ink in row) for row in picture.tolist())
    ranking = [
        Text(f"{scores[0, index]:6.1%}  {sample.LABELS[index]}", "dim" if place else "bold green")
        for place, index in enumerate(np.argsort(-scores[0])[:3])
    ]
    rows = zip(drawing, [Text()] * 2 + ranking + [Text()] * 2, strict=True)
    show(indented(table(["", ""], rows, show_header=False)), "")

    step("3. Corrupt the shape tensor instead. The model is refused before anything runs.")
    try:
        load(sample.digit_model(broken=True), backends)
    except ModelError as error:
        show(*map(diagnostic_text, error.diagnostics))
    if save:
        remark(f"wrote {', '.join(_save(save, digit))} in {save}")
    show("", "Next: litelower inspect YOUR_MODEL.tflite")


def _save(folder: Path, digit: int) -> list[str]:
    import io

    from PIL import Image

    from litelower_models import sample
    from litelower_models.files import write_atomically

    picture = io.BytesIO()
    Image.fromarray((255 * sample.smudged_digit(digit)).astype("uint8")).save(picture, "PNG")
    files = {
        "digits.tflite": sample.digit_model(),
        "broken.tflite": sample.digit_model(broken=True),
        "digit.png": picture.getvalue(),
        "labels.txt": "".join(f"{label}\n" for label in sample.LABELS).encode(),
    }
    paths = {folder / name: content for name, content in files.items()}
    for path, content in paths.items():
        if path.exists() and path.read_bytes() != content:
            raise FileExistsError(f"{path} exists and is another file; choose an empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in paths.items():
        write_atomically(path, content)
    return list(files)
