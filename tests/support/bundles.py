""".litertlm bundles and tokenizers, written by the libraries that the exporter uses."""

import io
import json

import pytest

SPECIALS = ["<|begin|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
VOCABULARY = 256 + len(SPECIALS)


def needs(module):
    return pytest.importorskip(module, reason="the llm extra is not installed")


def write_byte_tokenizer(path):
    """A tokenizer.json in which a byte's token is its value, and `SPECIALS` follow."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letters = {chr(byte): byte for byte in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    content = {
        "version": "1.0",
        "added_tokens": [
            {"id": 256 + i, "content": text, "special": True, **flags}
            for i, text in enumerate(SPECIALS)
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }
    path.write_text(json.dumps(content))
    return path


def write_sentencepiece(path):
    """A tokenizer.model of 300 pieces, with bytes for what it has not seen."""
    lines = ["the quick brown fox jumps over the lazy dog", "then the dog runs over the hill"]
    content = io.BytesIO()
    needs("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=content, vocab_size=300, model_type="bpe",
        byte_fallback=True, minloglevel=2, num_threads=1,
    )  # fmt: skip
    path.write_bytes(content.getvalue())
    return path


def write_bundle(path, models, tokenizer=None, settings=None, weights=None):
    """`models` and `weights` are bytes by role, and `settings` is LlmMetadata as text."""
    library = needs("litert_lm_builder")
    builder = library.LitertLmFileBuilder()

    def part(name, content):
        (file := path.with_name(f"{path.stem}-{name}")).write_bytes(content)
        return str(file)

    if settings is not None:
        builder.add_llm_metadata(part("settings.pbtext", settings.encode()))
    if tokenizer and tokenizer.suffix == ".json":
        builder.add_hf_tokenizer(str(tokenizer))
    elif tokenizer:
        builder.add_sentencepiece_tokenizer(str(tokenizer))
    for role, content in models.items():
        builder.add_tflite_model(part(role, content), library.TfLiteModelType[role.upper()])
    for role, content in (weights or {}).items():
        kind = library.TfLiteModelType[role.upper()]
        builder.add_tflite_weights(part(f"{role}-weights", content), kind)
    with path.open("wb") as file:
        builder.build(file)
    return path
