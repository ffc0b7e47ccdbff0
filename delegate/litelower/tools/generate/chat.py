"""How a model's prompts are written and where its replies end, from a bundle or from files."""

from __future__ import annotations

import json
import logging
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from litelower.tools.generate.tokenizer import HuggingFaceCodec, SentencePieceCodec, TextCodec
from litelower_models.diagnostics import printable
from litelower_models.format.bundle import MAIN_ROLE, Bundle, SectionKind

log = logging.getLogger("litelower")

_TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SIZE_BYTES = 8  # before a bundle's compressed tokenizer
_LARGEST_TOKENIZER_BYTES = 2**28


class Chat:
    """A `tokenizer` replaces the bundle's, and the files beside it say what the bundle does not."""

    def __init__(self, bundle: Bundle | None, tokenizer: str | os.PathLike[str] | None) -> None:
        self.stop_tokens: set[int] = set()
        self.stop_texts: list[str] = []
        self.suppressed: list[int] = []
        self.most_tokens: int | None = None
        self._start: list[int] = []
        self._template = ""
        self._affixes: dict[str, tuple[str, str]] = {}  # by role, where there is no template
        self._names: dict[str, str] = {}  # `bos_token` and its like, for the template
        file = None if tokenizer is None else _tokenizer_file(Path(tokenizer))
        self.tokenizer = _bundled_tokenizer(bundle) if file is None else _read_tokenizer(file)
        if bundle and (settings := bundle.find(SectionKind.LLM_METADATA)) is not None:
            self._take_metadata(bytes(settings))
        else:
            self._start = [] if (start := self.tokenizer.start_token) is None else [start]
            if file is not None:
                self._take_files(file.parent)
        if self.tokenizer.end_token is not None:
            self.stop_tokens.add(self.tokenizer.end_token)
            self._names.setdefault("eos_token", self.tokenizer.name(self.tokenizer.end_token))
        self._names.setdefault("bos_token", "".join(map(self.tokenizer.name, self._start)))
        if not self.stop_tokens and not self.stop_texts:
            log.warning("no stop token is known, so a reply ends only at its limit")

    def encode(
        self, prompt: str | Sequence[Mapping[str, str]], system: str | None, raw: bool
    ) -> list[int]:
        if raw or not (self._template or self._affixes):
            if system is not None or not isinstance(prompt, str):
                cause = "a raw prompt" if raw else "a model without a chat template"
                raise ValueError(f"{cause} takes plain text, with no system message or other roles")
            text = prompt
        else:
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            opening = [] if system is None else [{"role": "system", "content": system}]
            text = self._render([*opening, *turns])
        # An argument that is not UTF-8 arrives with surrogates, which no tokenizer takes.
        tokens = self.tokenizer.encode(text.encode(errors="replace").decode())
        return tokens if tokens[: len(self._start)] == self._start else self._start + tokens

    def _render(self, messages: list[Mapping[str, str]]) -> str:
        if not self._template:
            try:
                turns = [each["content"].join(self._affixes[each["role"]]) for each in messages]
            except KeyError:
                roles = list(self._affixes)
                raise ValueError(f"a message needs a content and a role from {roles}") from None
            return "".join(turns) + self._affixes["assistant"][0]
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Hugging Face's `generation` block only marks the assistant's text for training.
        template = re.sub(r"(\{%[-+]?\s*)generation(?=\s*[-+]?%\})", r"\1if true", self._template)
        template = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)
        try:
            return environment.from_string(template).render(
                messages=messages,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
                **self._names,
            )
        except Exception as error:  # a template is a program, and can fail like any
            raise ValueError(printable(f"the chat template failed: {error}")) from None

    def _take_metadata(self, content: bytes) -> None:
        from google.protobuf.message import DecodeError
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        try:
            settings = LlmMetadata.FromString(content)
        except DecodeError:
            raise ValueError("the bundle's chat settings are damaged") from None
        start = settings.start_token
        self._start = list(start.token_ids.ids) or self.tokenizer.encode(start.token_str)
        for stop in settings.stop_tokens:
            self._add_stop(list(stop.token_ids.ids), stop.token_str)
        # Exporters list ".<end>" beside "<end>", and the full stop belongs to the reply.
        texts = self.stop_texts
        self.stop_texts = [a for a in texts if not any(b != a and a.endswith(b) for b in texts)]
        self.suppressed = [token for token in settings.suppress_tokens.ids if token >= 0]
        self.most_tokens = settings.max_num_tokens or None
        self._template = settings.jinja_prompt_template
        if settings.HasField("prompt_templates"):
            by_role = settings.prompt_templates
            roles = {"system": by_role.system, "user": by_role.user, "assistant": by_role.model}
            self._affixes = {role: (each.prefix, each.suffix) for role, each in roles.items()}

    def _add_stop(self, tokens: list[int], text: str = "") -> None:
        tokens = tokens or self.tokenizer.encode(text)
        # SentencePiece may put a mark for the start of a word first.
        if text and tokens and self.tokenizer.name(tokens[-1]) == text:
            tokens = tokens[-1:]
        if len(tokens) == 1 and tokens[0] >= 0:
            self.stop_tokens.add(tokens[0])
            self._names.setdefault("eos_token", self.tokenizer.name(tokens[0]))
        elif tokens and min(tokens) >= 0 and (text := text or self.tokenizer.decode(tokens)):
            self.stop_texts.append(text)

    def _take_files(self, folder: Path) -> None:
        """Those that a Hugging Face model keeps beside its tokenizer."""
        settings = _read_json(folder / "tokenizer_config.json")
        for key, token in settings.items():
            name = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(name, str):
                self._names[key] = name
        template = settings.get("chat_template") or ""
        if isinstance(template, list):
            named = (each for each in template if isinstance(each, dict))
            template = {each.get("name"): each.get("template") for each in named}.get("default", "")
        if (separate := folder / "chat_template.jinja").is_file():
            template = separate.read_text("utf-8-sig")
        self._template = str(template or "")
        self._add_stop([], self._names.get("eos_token", ""))
        ends = _read_json(folder / "generation_config.json").get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        self.stop_tokens.update(token for token in ends if isinstance(token, int))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _tokenizer_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _TOKENIZER_NAMES:
        if (path / name).is_file():
            return path / name
    raise ValueError(f"{path} has no {' or '.join(_TOKENIZER_NAMES)}")


def _read_tokenizer(path: Path) -> TextCodec:
    content = path.read_bytes()
    try:
        if path.suffix.lower() == ".json":
            return HuggingFaceCodec(content.decode(json.detect_encoding(content)))
        return SentencePieceCodec(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _bundled_tokenizer(bundle: Bundle | None) -> TextCodec:
    for roles in ((MAIN_ROLE, ""), ()) if bundle else ():
        assert bundle is not None
        if (content := bundle.find(SectionKind.SENTENCEPIECE, *roles)) is not None:
            return SentencePieceCodec(bytes(content))
        if (content := bundle.find(SectionKind.HUGGING_FACE_TOKENIZER, *roles)) is not None:
            try:
                text = zlib.decompressobj().decompress(
                    content[_SIZE_BYTES:], _LARGEST_TOKENIZER_BYTES
                )
            except zlib.error:
                raise ValueError("the bundle's tokenizer is damaged") from None
            return HuggingFaceCodec(text.decode(errors="replace"))
    raise ValueError(
        f"this {'bundle' if bundle else 'model'} has no tokenizer; give --tokenizer a "
        "tokenizer.json, a SentencePiece model, or the folder of the Hugging Face model"
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is not a JSON object")
    return content
