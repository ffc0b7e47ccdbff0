"""Find the files to run a model on, and tell what kind each is."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Kind = Literal["array", "picture", "sound"]
Paths = Iterable[str | os.PathLike[str]]

SUFFIXES: dict[Kind, str] = {
    "array": ".npy .npz",
    "picture": ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tga .tif "
    ".tiff .webp",
    "sound": ".aif .aifc .aiff .au .caf .flac .mp3 .oga .ogg .opus .w64 .wav .wave",
}
_KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes.split()}


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    is_ordered: bool = True  # the user put the files in this order, and no folder's alphabet did


def find_files(paths: Paths) -> Listing:
    """Each file, and in each folder at any depth the files of known kinds that are not hidden."""
    found = Listing()
    for path in map(Path, paths):
        if not path.is_dir():
            found.files.append(path)
        elif inside := list(_walk(path, {path.resolve()}, found.skipped)):
            found.files += inside
            found.is_ordered = False
        else:
            others = f", only such as {found.skipped[-1].name}" if found.skipped else ""
            raise ValueError(f"{path} holds no picture, sound or NumPy file to read{others}")
    if len(found.files) == 1 and not found.files[0].exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(found.files[0]))
    return found


def list_folder(folder: Path) -> Listing:
    """As `find_files`, but it may be empty."""
    found = Listing(is_ordered=False)
    found.files += _walk(folder, {folder.resolve()}, found.skipped)
    return found


def has_known_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _KINDS


def _walk(folder: Path, seen: set[Path], skipped: list[Path]) -> Iterator[Path]:
    """What cannot be opened is listed too, so that reading it gives its error."""
    try:
        entries = sorted(folder.iterdir())
    except OSError:
        yield folder
        return
    for entry in entries:
        is_known = entry.suffix.lower() in _KINDS
        if entry.name.startswith("."):
            skipped.append(entry)
        elif os.path.isdir(entry) and not (entry.is_symlink() and entry.resolve() in seen):
            seen.add(entry.resolve())
            yield from _walk(entry, seen, skipped)
        elif not os.path.exists(entry) or (is_known and entry.is_file()):
            yield entry
        else:
            skipped.append(entry)


def kind_of(path: Path) -> Kind | None:
    """By its ending, or else by which library can open it."""
    if kind := _KINDS.get(path.suffix.lower()):
        return kind
    import soundfile
    from PIL import Image

    with suppress(OSError, ValueError, Image.DecompressionBombError):
        if path.is_fifo():  # it can be read only once
            return "picture"
        with Image.open(path):
            return "picture"
    with suppress(OSError, soundfile.LibsndfileError), path.open("rb") as file:
        soundfile.info(file)
        return "sound"
    return None
