"""Hugging Face's tokenizers and SentencePiece, behind one face."""

from __future__ import annotations

import re
from typing import Protocol


class TextCodec(Protocol):
    start_token: int | None  # what it would itself put before a text
    end_token: int | None

    def encode(self, text: str) -> list[int]:
        """The text's own tokens. The name of a special token stands for that token."""

    def decode(self, tokens: list[int]) -> str: ...

    def name(self, token: int) -> str: ...


class HuggingFaceCodec:
    def __init__(self, content: str) -> None:
        import tokenizers

        try:
            parsed = tokenizers.Tokenizer.from_str(content)
            if hasattr(parsed, "compile"):  # from 1.0; transformers still installs older ones
                parsed.padding = parsed.truncation = None
                parsed = parsed.compile()
            else:
                parsed.no_padding()
                parsed.no_truncation()
        except Exception as error:  # the older ones raise nothing narrower
            raise ValueError(f"the tokenizer cannot be read: {error}") from None
        self._tokenizer = parsed
        whole, own = parsed.encode("a").ids, self.encode("a")
        self.start_token: int | None = whole[0] if whole[:1] != own[:1] else None
        self.end_token: int | None = None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def name(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""


class SentencePieceCodec:
    def __init__(self, content: bytes) -> None:
        import sentencepiece

        try:
            self._pieces = pieces = sentencepiece.SentencePieceProcessor(model_proto=content)
            pieces.encode("a")
        except RuntimeError:
            message = "the tokenizer is neither a tokenizer.json nor a SentencePiece model"
            raise ValueError(message) from None
        self.start_token: int | None = pieces.bos_id() if pieces.bos_id() >= 0 else None
        self.end_token: int | None = pieces.eos_id() if pieces.eos_id() >= 0 else None

    def encode(self, text: str) -> list[int]:
        pieces, tokens, start = self._pieces, [], 0
        # SentencePiece would spell out a control token such as </s>, which templates write.
        for match in re.finditer(r"<[^<>\s]+>|\[[^\[\]\s]+\]", text):
            if pieces.is_control(token := pieces.piece_to_id(match[0])):
                tokens += [*pieces.encode(text[start : match.start()]), token]
                start = match.end()
        return [*tokens, *pieces.encode(text[start:])]

    def decode(self, tokens: list[int]) -> str:
        # A model's vocabulary may be padded beyond its tokenizer's.
        return str(self._pieces.decode([each for each in tokens if each < len(self._pieces)]))

    def name(self, token: int) -> str:
        return str(self._pieces.id_to_piece(token)) if 0 <= token < len(self._pieces) else ""
