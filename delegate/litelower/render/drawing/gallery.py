"""Where `run -o` puts its pictures: one file, or a folder that mirrors the inputs' folders."""

from __future__ import annotations

import io
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from litelower.render.drawing import NO_MEDIA, NOTHING_KNOWN, draw
from litelower.tools.run_files import FileResult, FileRun
from litelower_models.files import write_atomically

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}


class Gallery:
    def __init__(self, output: str) -> None:
        self._path, self.written = Path(output), 0
        self._targets: dict[Path, Path] = {}
        suffix = self._path.suffix.lower()
        self._is_folder = not suffix or output.endswith(("/", os.sep)) or self._path.is_dir()
        if not self._is_folder and suffix not in _FORMATS:
            raise ValueError(
                f"the output {output} must end in .npy or .npz, or to draw the result in .png, "
                ".jpg or .webp, or be a folder"
            )

    def prepare(self, job: FileRun, other_inputs: Sequence[Path]) -> None:
        """Raises, before anything has run, if the results could not be drawn or written."""
        kinds, ranker = job.samples.kinds, job.ranker
        if not kinds or "array" in kinds.values():
            raise ValueError(NO_MEDIA)
        if not (ranker.detector or ranker.segmenter or ranker.class_counts):
            raise ValueError(NOTHING_KNOWN)
        if self._is_folder:
            if self._path.exists() and not self._path.is_dir():
                raise NotADirectoryError(f"{self._path} is a file; name a folder or a .png file")
            self._targets = _mirrored(list(kinds), self._path)
        elif len(kinds) > 1:
            raise ValueError(
                f"{self._path} can hold one picture, but there are {len(kinds)} files; give a "
                f"folder, such as -o {self._path.with_suffix('')}/"
            )
        else:
            self._targets = dict.fromkeys(kinds, self._path)
        inputs = {_identity(file) for file in (*kinds, *other_inputs)} - {None}
        for target in self._targets.values():
            if _identity(target) in inputs:
                raise FileExistsError(f"{target} is an input; choose another name for the output")

    def add(self, result: FileResult, min_score: float, top: int | None) -> None:
        target, content = self._targets[result.files[0]], io.BytesIO()
        picture = draw(result, min_score=min_score, top=top)
        picture.save(content, _FORMATS[target.suffix.lower()], quality=92, compress_level=3)
        if self._is_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, content.getvalue())
        self.written += 1


def _mirrored(files: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where a.jpg and a.png would get one name, all keep their endings, as in a.jpg.png."""
    whole = {file: Path(os.path.abspath(file)) for file in files}
    root = os.path.commonpath([path.parent for path in whole.values()])
    inner = {file: folder / path.relative_to(root) for file, path in whole.items()}
    uses = Counter(str(path.with_suffix("")).casefold() for path in {*inner.values()})
    if max(uses.values()) == 1:
        return {file: path.with_suffix(".png") for file, path in inner.items()}
    return {file: path.with_name(f"{path.name}.png") for file, path in inner.items()}


def _identity(path: Path) -> tuple[int, int] | None:
    return ((found := path.stat()).st_dev, found.st_ino) if os.path.isfile(path) else None
