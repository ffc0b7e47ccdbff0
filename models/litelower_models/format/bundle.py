"""The sections of a .litertlm bundle: models, their weights, a tokenizer and chat settings."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from litelower_models.diagnostics import printable
from litelower_models.format.external import WeightFiles
from litelower_models.format.flatbuffer import DamagedError, Flatbuffer, Table
from litelower_models.graph import Array

MAGIC = b"LITERTLM"
MAIN_ROLE = "prefill_decode"

_PREAMBLE = struct.Struct("<8s3I4xQ")  # the magic, a version, and where the header ends
_MAJOR_VERSION = 1
_STRING_VALUE = 9


class SectionKind(IntEnum):
    MODEL = 3
    SENTENCEPIECE = 4
    LLM_METADATA = 5
    HUGGING_FACE_TOKENIZER = 6
    WEIGHTS = 7


@dataclass(frozen=True)
class Section:
    kind: int
    role: str  # the model that it is or serves, such as "embedder"; empty if it does not say
    content: memoryview  # of the bundle's one buffer


class Bundle:
    """Raises DamagedError or struct.error for a header that cannot be followed."""

    def __init__(self, view: memoryview) -> None:
        _, major, _, _, header_end = _PREAMBLE.unpack_from(view)
        if major != _MAJOR_VERSION:
            raise DamagedError(f"it is a bundle of version {major}, not {_MAJOR_VERSION}")
        listing = Flatbuffer(view[_PREAMBLE.size : header_end]).root().table(1)
        self.sections = [_section(table, view) for table in (listing.tables(0) if listing else ())]

    @property
    def roles(self) -> list[str]:
        """Of its models."""
        return [section.role for section in self.sections if section.kind == SectionKind.MODEL]

    def find(self, kind: SectionKind, *roles: str) -> memoryview | None:
        """The first section of that kind, with the earliest of `roles` if any is given."""
        found = [section for section in self.sections if section.kind == kind]
        if roles:
            found = [section for role in roles for section in found if section.role == role]
        return found[0].content if found else None

    def model(self, role: str | None = None) -> tuple[memoryview, memoryview | None]:
        """A model, by default the language model or else the first, and its separate weights."""
        if not (roles := self.roles):
            raise DamagedError("it is a bundle with no model")
        if role is None:
            role = MAIN_ROLE if MAIN_ROLE in roles else roles[0]
        if (content := self.find(SectionKind.MODEL, role)) is None:
            raise ValueError(printable(f"the bundle has no model {role!r}; it has {roles}"))
        return content, self.find(SectionKind.WEIGHTS, role)


class BundledWeights(WeightFiles):
    """A section that stands in for the files that a model names."""

    def __init__(self, content: memoryview) -> None:
        super().__init__(None, mapped=False)
        self._content, self._taken = content, dict[tuple[int, int], Array]()

    def slice(self, name: str, offset: int, length: int) -> Array:
        if offset + length > len(self._content):
            raise DamagedError(f"weights end at byte {offset + length} of their section")
        data = np.frombuffer(self._content, np.uint8, length, offset)
        return self._taken.setdefault((offset, length), data)


def _section(table: Table, view: memoryview) -> Section:
    start, end = table.scalar(1, "<Q"), table.scalar(2, "<Q")
    if not start <= end <= len(view):
        raise DamagedError(f"a section of the bundle ends at byte {end}")
    role = ""
    for item in table.tables(0):
        is_role = item.text(0) == "model_type" and item.scalar(1, "<B") == _STRING_VALUE
        if is_role and (value := item.table(2)):
            role = value.text(0).lower().removeprefix("tf_lite_")
    return Section(table.scalar(3, "<B"), role, view[start:end])
