"""`litelower generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from litelower.cli import options


def generate(
    model: Annotated[
        Path, typer.Argument(metavar="BUNDLE", help="A .litertlm bundle, or a .tflite file.")
    ],
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to ask. With -, it is read from stdin.")
    ],
    tokenizer: Annotated[
        Path | None,
        typer.Option(
            "--tokenizer",
            metavar="PATH",
            help="For a .tflite file: a tokenizer.json, a SentencePiece model, or their folder.",
        ),
    ] = None,
    system: Annotated[
        str | None, typer.Option("--system", metavar="TEXT", help="A system message.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[
        int | None, typer.Option("--max-tokens", min=1, metavar="N", help="The longest reply.")
    ] = None,
    temperature: Annotated[
        float, typer.Option("--temperature", min=0, metavar="X", help="0 is greedy.")
    ] = 0.0,
    top_k: Annotated[
        int | None,
        typer.Option("--top-k", min=1, metavar="N", help="Draw from the N likeliest tokens."),
    ] = None,
    seed: Annotated[int, typer.Option("--seed", min=0, metavar="N", help="Seed of the draws.")] = 0,
    backends: options.BackendsOption = None,
    threads: options.ThreadsOption = 1,
) -> None:
    """Stream a language model's reply to a prompt."""
    import re

    import litelower.tools.generate
    from litelower.cli.output import deliver, remark
    from litelower.render.timings import generation_text
    from litelower_models.diagnostics import printable

    if prompt == "-":
        prompt = _piped_text(sys.stdin.buffer.read())
    if top_k and not temperature:
        remark("--top-k has no effect without a --temperature above 0.")
    reply = litelower.tools.generate.generate(
        model,
        prompt,
        tokenizer=tokenizer,
        backends=options.parse_backends(backends),
        num_threads=threads,
        system=system,
        raw=raw,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
    )
    for piece in reply:
        if sys.stdout.isatty():
            piece = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: printable(code[0]), piece)
        deliver(piece, None)
        sys.stdout.buffer.flush()
    deliver("\n", None)
    sys.stdout.buffer.flush()
    remark(generation_text(reply))


def _piped_text(content: bytes) -> str:
    """A guess at the encoding often goes wrong on a short text, so valid UTF-8 is taken as that."""
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        from litelower.tools.media.labels import decode_text

        return decode_text(content, "the prompt")
