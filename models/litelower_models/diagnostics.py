"""Diagnostics: permanent codes, located messages, and the error that carries them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from litelower_models.names import short_name, with_short_names

Severity = Literal["error", "warning", "note"]

CODES: dict[str, Code] = {}


@dataclass(frozen=True)
class Code:
    """A kind of finding. Declare it beside the check that raises it; it registers itself."""

    name: str
    severity: Severity
    explanation: str

    def __post_init__(self) -> None:
        if CODES.setdefault(self.name, self) != self:
            raise ValueError(f"the diagnostic code {self.name} is already defined")

    def __call__(
        self, message: str, *, tensor: int | None = None, fix: str | None = None
    ) -> Diagnostic:
        """A finding of this kind that is not yet tied to a node."""
        return Diagnostic(self.name, self.severity, message, tensor=tensor, fix=fix)


@dataclass(frozen=True)
class Diagnostic:
    code: str
    severity: Severity
    message: str
    subgraph: int | None = None
    node: int | None = None
    op: str | None = None
    node_name: str | None = None
    tensor: int | None = None
    fix: str | None = None

    @property
    def location(self) -> str:
        parts = [f"subgraph {self.subgraph}"] if self.subgraph else []
        if self.node is not None:
            parts.append(f"node {self.node} {self.op}")
        if self.node_name:
            parts.append(f'"{short_name(self.node_name, 80)}"')
        return printable(" ".join(parts))

    def __str__(self) -> str:
        lines = [self.location, readable(self.message), self.fix and f"fix: {readable(self.fix)}"]
        return f"{self.severity}[{self.code}]: " + "\n  ".join(line for line in lines if line)


class Fault(Exception):
    """Raised by a check or a kernel. Whoever knows the node adds the location."""

    def __init__(
        self, code: Code, message: str, *, tensor: int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(message)
        self.diagnostic = code(message, tensor=tensor, fix=fix)

    def prefix(self, subject: str, tensor: int) -> None:
        """Name the tensor that the message is about."""
        message = subject + self.diagnostic.message
        self.diagnostic = replace(self.diagnostic, message=message, tensor=tensor)


class ModelError(ValueError):
    """A model that cannot be read, loaded or run. `diagnostics` holds every cause."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))


def printable(text: str) -> str:
    """Escape control characters, so that text from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def readable(message: str) -> str:
    """A message as it is shown to people: printable, and with short names."""
    return printable(with_short_names(message))


def brackets(values: Sequence[object], most: int = 16) -> str:
    """A shape or a short list as messages write it: [1,56,56,64]."""
    return "[" + ",".join(map(str, values[:most])) + (",..." if len(values) > most else "") + "]"
