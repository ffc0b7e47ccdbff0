"""Bounds-checked access to flatbuffer tables.

The generated accessors check no bounds and take ten times as long, so the tables that a model has
thousands of are read here, by field number.
"""

from __future__ import annotations

from struct import Struct, unpack_from
from typing import Any

import numpy as np

from litelower_models.graph import Array

_U32 = Struct("<I").unpack_from
_I32 = Struct("<i").unpack_from
_U16 = Struct("<H").unpack_from
_INTS = {count: f"<{count}i" for count in range(9)}
_PADDED_FIELDS = 16  # fields up to this number can be asked for without a check


class DamagedError(Exception):
    """The bytes are not a well-formed flatbuffer."""


class CorruptLengthError(DamagedError):
    """A vector is longer than the whole file. For a short one, no truncation explains that."""


class Flatbuffer:
    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.layouts: dict[int, tuple[int, ...]] = {}
        # Offsets may point at one vector many times over; this keeps reading linear in file size.
        self._allowance = 4 * len(view) + 4096

    def root(self) -> Table:
        return Table(self, _U32(self.view, 0)[0])

    def spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise DamagedError("its tables describe far more data than the file holds")

    def layout(self, position: int) -> tuple[int, ...]:
        """The field offsets in the vtable at `position`."""
        size = _U16(self.view, position)[0] if position >= 0 else 0
        if size < 4:
            raise DamagedError(f"a table has no valid layout at byte {position}")
        count = (size - 4) // 2
        self.spend(count)
        offsets = unpack_from(f"<{count}H", self.view, position + 4)
        offsets += (0,) * (_PADDED_FIELDS - count)
        self.layouts[position] = offsets
        return offsets


class Table:
    __slots__ = ("_file", "_offsets", "_view", "position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        self._file, self._view, self.position = file, file.view, position
        vtable = position - _I32(file.view, position)[0]
        self._offsets = file.layouts.get(vtable) or file.layout(vtable)

    def scalar(self, field: int, code: str, default: int = 0) -> Any:
        offset = self._offsets[field]
        return unpack_from(code, self._view, self.position + offset)[0] if offset else default

    def field_beyond(self, count: int) -> int | None:
        """The number of a field that is set, and is not among the first `count`."""
        rest = self._offsets[count:]
        if len(rest) >= _PADDED_FIELDS:
            self._file.spend(len(rest) // _PADDED_FIELDS)
        return count + rest.index(max(rest)) if any(rest) else None

    def content(self) -> bytes:
        """Its layout and its own bytes. Tables of scalars with equal content are equal."""
        vtable = self.position - _I32(self._view, self.position)[0]
        layout_size, size = unpack_from("<HH", self._view, vtable)
        end = self.position + max(size, max(self._offsets) + 1)
        self._file.spend((layout_size + size) // 16)
        return (
            bytes(self._view[vtable : vtable + layout_size]) + self._view[self.position + 4 : end]
        )

    def target(self, field: int) -> int:
        """Where a table, vector or string field points, or 0 when it is absent."""
        offset = self._offsets[field]
        if not offset:
            return 0
        at = self.position + offset
        return int(at + _U32(self._view, at)[0])

    def table(self, field: int) -> Table | None:
        at = self.target(field)
        return Table(self._file, at) if at else None

    def tables(self, field: int) -> list[Table]:
        start, count = self._vector(field, 4)
        self._file.spend(4 * count)
        offsets = unpack_from(f"<{count}I", self._view, start)
        return [Table(self._file, start + 4 * i + offset) for i, offset in enumerate(offsets)]

    def ints(self, field: int) -> tuple[int, ...]:
        if not self._offsets[field]:
            return ()
        start, count = self._vector(field, 4)
        self._file.spend(count)
        return unpack_from(_INTS.get(count) or f"<{count}i", self._view, start)

    def array(self, field: int, dtype: type[np.generic]) -> Array | None:
        """A view of a vector of scalars, or None when it is absent."""
        if not self._offsets[field]:
            return None
        start, count = self._vector(field, np.dtype(dtype).itemsize)
        self._file.spend(count // 16)
        return np.frombuffer(self._view, dtype, count, start)

    def weights(self, field: int) -> Array:
        """A view of bytes that validation does not read, so any number of tables may share them."""
        start, count = self._vector(field, 1)
        return np.frombuffer(self._view, np.uint8, count, start)

    def length(self, field: int) -> int:
        """Of a vector of tables."""
        return self._vector(field, 4)[1]

    def blob(self, field: int) -> bytes:
        if not self._offsets[field]:
            return b""
        start, count = self._vector(field, 1)
        self._file.spend(count // 16)
        return bytes(self._view[start : start + count])

    def text(self, field: int) -> str:
        return self.blob(field).decode(errors="replace")

    def _vector(self, field: int, width: int) -> tuple[int, int]:
        if not (offset := self._offsets[field]):
            return 0, 0
        # `target`, spelled out as this is most of a large model's reading.
        at = self.position + offset
        at += _U32(self._view, at)[0]
        count = _U32(self._view, at)[0]
        if at + 4 + count * width > len(self._view):
            kind = CorruptLengthError if count * width > len(self._view) else DamagedError
            raise kind(f"a vector at byte {at} runs past the end of the file")
        return at + 4, count
