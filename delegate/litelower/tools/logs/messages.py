"""The table of the messages that are known. Each runtime's module adds its own."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from litelower.tools.logs.subject import Reading, Subject
from litelower_models.format.schema import enum_names

_CONTEXT = 1500  # characters on each side of a message that may belong to it
_GPU_NAMES = re.compile(r"(?i)gpu|metal|ml_?drift|LITERT_(?:CL|OPENGL|VULKAN)")


@dataclass(frozen=True)
class Message:
    match: re.Match[str]

    def __getitem__(self, group: str) -> str:
        """Empty for a part that this message lacks."""
        return " ".join((self.match.groupdict().get(group) or "").split())

    def number(self, group: str) -> int:
        return int(self[group])

    @property
    def before(self) -> str:
        return self.match.string[max(self.match.start() - _CONTEXT, 0) : self.match.start()]

    @property
    def after(self) -> str:
        return self.match.string[self.match.end() : self.match.end() + _CONTEXT]


Reader = Callable[[Message, Subject | None], Reading | None]

READERS: list[tuple[str, re.Pattern[str], Reader]] = []


def pattern(text: str) -> re.Pattern[str]:
    """A space stands for any blanks, as a paste may wrap there. <name> is a named number."""
    numbered = re.sub(r"(?<!\?P)<(\w+)>", r"(?P<\1>\\d{1,12})", text)
    return re.compile(numbered.replace(" ", r"\s{1,200}"), re.ASCII)


def reads(kind: str, *texts: str) -> Callable[[Reader], Reader]:
    """Register a reader. It raises OtherModel, or returns None for a message that adds nothing."""

    def register(reader: Reader) -> Reader:
        READERS.extend((kind, pattern(text), reader) for text in texts)
        return reader

    return register


def target_of(delegate: str) -> str | None:
    """The target that predicts a delegate, by the name that it has in logs."""
    if "xnn" in delegate.lower():
        return "xnnpack"
    return "gpu" if _GPU_NAMES.search(delegate) else None


def builtin_name(code: int) -> str:
    return enum_names("BuiltinOperator").get(code, f"operator {code}")


_COMPLAINT = re.compile(
    r"\w{1,60}\.(?:cc|cpp|h)\b:?\d{0,6} (.+)|(?:Error|Exception|ERROR|tflite) {0,9}: (?!.*: )(.+)"
)
_CLUE = re.compile(
    r"(?i)support|must|only|fail(?!ed to (?:prep|inv))|out of|invalid|\bnot\b|!=|zero"
)


def kernel_words(message: Message) -> str:
    """What a kernel printed just before its node was reported: on that line, or the one before."""
    for line in reversed(message.before.split("\n")[-2:]):
        words = line.rpartition("failed to prepare.")[2].rpartition("failed to invoke.")[2]
        if found := _COMPLAINT.search(words):
            words = found[1] or found[2]
        if _CLUE.search(words) and not re.search(
            r"Node \S+ \(number|Internal error:[^:]*:\s*$", words
        ):
            return f' (the kernel said "{words.strip()[-200:]}")'
    return ""
