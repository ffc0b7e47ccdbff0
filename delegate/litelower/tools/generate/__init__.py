"""`generate`: text from a language model, as it is made."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

from litelower.planning.registry import Backends
from litelower.tools.extras import require
from litelower.tools.generate.chat import Chat
from litelower.tools.generate.decoder import TokenDecoder, check_is_decoder
from litelower.tools.generate.sampling import Sampler
from litelower.tools.generate.streaming import TextStream
from litelower_models.format.reader import ModelSource, read_with_bundle

Prompt = str | Sequence[Mapping[str, str]]  # or messages, each with a `role` and a `content`


class LanguageModel:
    """A bundle, or a .tflite file and a tokenizer. It writes one reply at a time."""

    def __init__(
        self,
        model: ModelSource,
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        backends: Backends | None = None,
        num_threads: int = 1,
    ) -> None:
        require("llm", "generating text")
        parsed, bundle = read_with_bundle(model)
        check_is_decoder(parsed)  # before a tokenizer is asked for
        self._chat = Chat(bundle, tokenizer)
        self._decoder = TokenDecoder(
            parsed, bundle, self._chat.most_tokens, backends=backends, num_threads=num_threads
        )
        self._latest = object()

    @property
    def context_size(self) -> int:
        """The tokens that the cache holds, of the prompt and the reply together."""
        return self._decoder.slots

    def generate(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> Generation:
        """The reply, greedy unless `temperature` is above 0. `raw` leaves out the chat template.

        Raises ValueError at once for a prompt that does not fit the cache.
        """
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be 1 or more, not {max_tokens}")
        sampler = Sampler(temperature, top_k, seed, self._chat.suppressed)
        tokens = self._chat.encode(prompt, system, raw)
        self._decoder.check(tokens)
        return Generation(self, tokens, sampler, max_tokens)


class Generation(Iterator[str]):
    """Pieces of text, each as soon as it is certain. The attributes grow as it is iterated."""

    def __init__(
        self, model: LanguageModel, prompt: list[int], sampler: Sampler, max_tokens: int | None
    ) -> None:
        self.prompt_tokens = prompt
        self.tokens: list[int] = []  # of the reply, without the one that stopped it
        self.ending: str | None = None  # "stop", "max-tokens" or "cache-full"
        # Compiling is in neither. The last token of the prompt is the first step.
        self.prefill_seconds = self.decode_seconds = 0.0
        self.steps = 0
        self._pieces = self._write(model, sampler, max_tokens)

    def __next__(self) -> str:
        return next(self._pieces)

    def _write(self, model: LanguageModel, sampler: Sampler, most: int | None) -> Iterator[str]:
        decoder, chat, (*context, token) = model._decoder, model._chat, self.prompt_tokens
        model._latest = turn = object()
        decoder.prepare(len(context))
        start = perf_counter()
        decoder.begin(context)
        self.prefill_seconds = perf_counter() - start
        stream = TextStream(chat.tokenizer.decode, chat.stop_texts)
        while self.ending is None:
            if model._latest is not turn:
                raise RuntimeError("a later reply has taken the model's cache")
            start = perf_counter()
            token = sampler(decoder.step(token))
            self.decode_seconds += perf_counter() - start
            self.steps += 1
            if token in chat.stop_tokens:
                self.ending = "stop"
                break
            self.tokens.append(token)
            piece = stream.add(token)
            if stream.has_stopped:
                self.ending = "stop"
            elif len(self.tokens) == most:
                self.ending = "max-tokens"
            elif decoder.position == decoder.slots:
                self.ending = "cache-full"
            if piece:
                yield piece
        if rest := stream.finish():
            yield rest


def generate(
    model: ModelSource,
    prompt: Prompt,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    backends: Backends | None = None,
    num_threads: int = 1,
    **options: Any,
) -> Generation:
    """Load a language model for one reply. `options` are those of `LanguageModel.generate`."""
    loaded = LanguageModel(model, tokenizer, backends=backends, num_threads=num_threads)
    return loaded.generate(prompt, **options)
