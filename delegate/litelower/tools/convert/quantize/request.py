"""What the user asks of a quantization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from litelower.tools.convert.quantize.baseline import Verdict
from litelower.tools.convert.quantize.interface import IO_TYPES
from litelower.tools.convert.quantize.precisions import STATIC
from litelower.tools.tolerances import CONVERSION_TOLERANCES


@dataclass(frozen=True)
class Request:
    mode: str
    tolerance: float | None
    keep_float: Sequence[str]
    io_type: str | None
    integers_only: bool
    check: bool
    is_real_data: bool
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        is_static = self.mode in STATIC
        if is_static and not self.is_real_data:
            raise ValueError(
                f"{self.mode} needs typical inputs to find its ranges; give --calibration"
            )
        if self.io_type not in (None, *IO_TYPES):
            raise ValueError(f"io_type must be one of {', '.join(IO_TYPES)}, not {self.io_type!r}")
        if self.io_type not in (None, "float32") and not is_static:
            raise ValueError(f"--io-type {self.io_type} needs --quantize int8 or int16")
        if self.keep_float and self.mode == "none":
            raise ValueError("--keep-float needs --quantize")
        if self.integers_only and self.mode != "none" and (self.keep_float or not is_static):
            raise ValueError(
                "--target micro leaves no float layer: use --quantize int8 or int16, without "
                "--keep-float"
            )

    @property
    def is_beyond_tensorflow(self) -> bool:
        return bool(self.mode in ("int16", "int4") or self.keep_float or self.io_type)

    @property
    def limit(self) -> float:
        return CONVERSION_TOLERANCES[self.mode] if self.tolerance is None else self.tolerance

    def problems(self, verdict: Verdict, share: float = 1) -> list[str]:
        return verdict.problems(share * self.limit, self.tolerance is None and self.is_real_data)
