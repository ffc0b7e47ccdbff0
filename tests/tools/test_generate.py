"""`generate`, against a plain loop over LiteRT's `decode` signature."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from typer.testing import CliRunner

import litelower
from litelower.cli import app
from litelower.tools.generate.sampling import Sampler
from litelower.tools.generate.streaming import TextStream
from litelower.tools.generate.tokenizer import HuggingFaceCodec, SentencePieceCodec
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from support import bundles
from support.cli import litelower as command
from support.transformers import Decoder, Encoder

bundles.needs("litert_lm_builder")

BEGIN, END = 256, 257
SMALL = Decoder(vocabulary=bundles.VOCABULARY, prefills=(8, 24), seed=3)
SETTINGS = f"""
start_token {{ token_str: "<|begin|>" }}
stop_tokens {{ token_str: "<|end|>" }}
jinja_prompt_template: {json.dumps(bundles.CHAT_TEMPLATE)}
"""
CHAT = [BEGIN, *b"user: Hello", END, *b"assistant:"]


@cache
def greedy(decoder, prompt, count):
    """What LiteRT writes after the prompt, fed one token at a time."""
    decoder = replace(decoder, has_embedder=True, prefills=())
    step = Interpreter(model_content=decoder.build()).get_signature_runner("decode")
    tokens, state = list(prompt), decoder.empty_cache()
    for position in range(min(len(prompt) + count - 1, decoder.slots)):
        state = step(**decoder.inputs("decode", [tokens[position]], position), **state)
        best = int(state.pop("logits").argmax())
        tokens += [best] * (position == len(tokens) - 1)
    reply = tokens[len(prompt) :]
    return reply[: reply.index(END)] if END in reply else reply


def text_of(tokens):
    names = {BEGIN: b"<|begin|>", END: b"<|end|>"}
    return b"".join(names.get(each) or bytes([each]) for each in tokens).decode(errors="replace")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("generate")
    bundles.write_byte_tokenizer(path / "tokenizer.json")
    (path / "small.tflite").write_bytes(SMALL.build())
    return path


def bundle(folder, decoder=SMALL, settings=SETTINGS, name="chat.litertlm"):
    models = {} if decoder.has_embedder else {"embedder": decoder.build_embedder()}
    models["prefill_decode"] = decoder.build()
    return bundles.write_bundle(folder / name, models, folder / "tokenizer.json", settings)


@pytest.fixture(scope="module")
def model(folder):
    return litelower.LanguageModel(bundle(folder))


@pytest.mark.parametrize("length", [1, 2, 9, 10, 25, 34, 57, 62, 64])
def test_a_prompt_of_any_length_gives_litert_s_tokens(model, length):
    letters = np.random.default_rng(length).integers(97, 123, length - 1).tolist()
    reply = model.generate(bytes(letters).decode(), raw=True, max_tokens=6)
    text = "".join(reply)
    assert reply.prompt_tokens == [BEGIN, *letters]
    assert reply.tokens == greedy(SMALL, (BEGIN, *letters), 6)
    assert text == text_of(reply.tokens)
    assert reply.ending == ("cache-full" if length > 59 else "max-tokens")


def test_every_prefill_size_is_used_and_none_passes_the_end_of_the_cache(model):
    assert model._decoder.chunks(31) == [("prefill_24", 0), ("prefill_8", 24)]
    assert model._decoder.chunks(63)[-1] == ("prefill_24", 40)


@pytest.mark.parametrize(
    "changes",
    [
        {"form": "composites"},
        {"form": "plain", "has_mask": False, "prefill_has_logits": False},
        {"has_embedder": False},
        {"prefills": ()},
        {"weights": "weight-only-int8"},
    ],
    ids=str,
)
def test_each_kind_of_export_gives_litert_s_tokens(folder, changes):
    decoder = replace(SMALL, **{"prefills": (8,), **changes})
    path = bundle(folder, decoder, name="kind.litertlm")
    reply = litelower.generate(path, "Hello", max_tokens=12)
    "".join(reply)
    assert reply.prompt_tokens == CHAT
    assert reply.tokens == greedy(decoder, tuple(CHAT), 12) and len(set(reply.tokens)) > 3


def test_open_sizes_are_set_from_the_bundle(folder):
    parsed = read_model(replace(SMALL, prefills=(64,)).build())
    open_sizes = {"tokens": (1, -1), "input_pos": (-1,), "mask": (1, 1, -1, -1)}
    for name, index in parsed.signatures[0].inputs.items():
        tensor = parsed.subgraphs[0].tensors[index]
        if sizes := open_sizes.get(name):
            tensor.shape_signature, tensor.shape = sizes, tuple(map(abs, sizes))
    models, path = {"prefill_decode": write_model(parsed)}, folder / "open.litertlm"
    bundles.write_bundle(path, models, folder / "tokenizer.json", SETTINGS)
    model = litelower.LanguageModel(path, backends=["numpy"])
    list(reply := model.generate("Hello", max_tokens=12))
    assert model._decoder.chunks(22) == [("prefill_64", 0)]
    assert reply.tokens == greedy(SMALL, tuple(CHAT), 12)


def test_messages_go_through_the_template(model):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tokens = model.generate(turns, system="s").prompt_tokens
    assert text_of(tokens) == "<|begin|>system: s<|end|>user: a<|end|>assistant: b<|end|>assistant:"


def test_a_template_may_mark_text_for_training(folder, tmp_path):
    bundles.write_byte_tokenizer(tmp_path / "tokenizer.json")
    template = "a {%- generation -%} {{ messages[0].content }}{% endgeneration %}b"
    (tmp_path / "chat_template.jinja").write_text(template)
    model = litelower.LanguageModel(folder / "small.tflite", tmp_path)
    assert model.generate("Hi").prompt_tokens == model.generate("aHib", raw=True).prompt_tokens


def test_an_older_bundle_has_affixes_for_a_template(folder):
    settings = """start_token { token_ids { ids: 256 } } stop_tokens { token_ids { ids: 257 } }
    prompt_templates { user { prefix: "user: " suffix: "<|end|>" }
    model { prefix: "assistant:" } }"""
    path = bundle(folder, settings=settings, name="older.litertlm")
    assert litelower.generate(path, "Hello").prompt_tokens == CHAT


@pytest.mark.parametrize("size", [1, 2])
def test_a_reply_ends_before_a_stop_token_or_a_stop_text(folder, size):
    full = greedy(SMALL, tuple(CHAT), 40)
    runs = [full[i : i + size] for i in range(len(full) - 1)]
    at = next(i for i, run in enumerate(runs) if i and max(run) < 128 and run not in runs[:i])
    stop = f"stop_tokens {{ token_ids {{ ids: {runs[at]} }} }}"
    path = bundle(folder, settings=SETTINGS + stop, name="stop.litertlm")
    reply = litelower.generate(path, "Hello")
    assert "".join(reply) == text_of(full[:at]) and reply.ending == "stop"


def test_draws_follow_the_seed(model):
    def tokens(**options):
        list(reply := model.generate("Hello", max_tokens=8, **options))
        return reply.tokens

    assert tokens(temperature=1, seed=1) == tokens(temperature=1, seed=1) != tokens(temperature=1)
    assert tokens(temperature=5, top_k=1) == tokens(temperature=1e-300) == tokens()


def test_draws_follow_the_scores():
    logits = np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32)
    for sampler, shares in [
        (Sampler(1, None, 0), [0.1, 0.4, 0.2, 0.3]),
        (Sampler(0.5, 2, 0), [0, 16 / 25, 0, 9 / 25]),
        (Sampler(0, None, 0, suppressed=[1, 9]), [0, 0, 0, 1]),
    ]:
        draws = [sampler(logits.copy()) for _ in range(2000)]
        np.testing.assert_allclose(np.bincount(draws, minlength=4) / 2000, shares, atol=0.03)
    with pytest.raises(ValueError, match="include nan"):
        Sampler(0, None, 0)(np.array([1, np.nan], np.float32))


def test_a_reply_that_lost_the_cache_does_not_go_on(model):
    first, second = model.generate("Hello"), model.generate("Hi")
    next(first), next(second)
    with pytest.raises(RuntimeError, match="later reply"):
        list(first)


def test_text_streams_in_whole_characters(folder, tmp_path):
    pieces = SentencePieceCodec(bundles.write_sentencepiece(tmp_path / "t.model").read_bytes())
    for codec in (HuggingFaceCodec((folder / "tokenizer.json").read_text()), pieces):
        stream, text = (
            TextStream(codec.decode, ["lazy cat"]),
            "the é 日本 lazy dog 🙂 lazy cat runs",
        )
        shown = []
        for token in codec.encode(text):
            shown += [] if stream.has_stopped else [stream.add(token)]
        assert "".join(shown) + stream.finish() == "the é 日本 lazy dog 🙂 "
        assert sum(map(bool, shown)) > 5
    assert pieces.encode("<s>the</s>") == [1, *pieces.encode("the"), 2]


def test_a_bundle_may_hold_a_sentencepiece_model(tmp_path):
    decoder = replace(SMALL, vocabulary=300, prefills=())
    tokenizer = bundles.write_sentencepiece(tmp_path / "t.model")
    path = bundles.write_bundle(
        tmp_path / "b.litertlm", {"prefill_decode": decoder.build()}, tokenizer
    )
    reply = litelower.generate(path, "the dog", max_tokens=5, backends=["numpy"])
    pieces = bundles.needs("sentencepiece").SentencePieceProcessor(str(tokenizer))
    assert "".join(reply) == pieces.decode(reply.tokens)
    assert reply.prompt_tokens == pieces.encode("the dog", add_bos=True)
    assert reply.tokens == greedy(decoder, tuple(reply.prompt_tokens), 5)


def test_the_command_streams_text_and_reports_its_speed(folder, tmp_path):
    bundles.write_byte_tokenizer(tmp_path / "tokenizer.json")
    settings = {"chat_template": bundles.CHAT_TEMPLATE, "bos_token": {"content": "<|begin|>"}}
    settings["eos_token"] = "<|end|>"
    (tmp_path / "tokenizer_config.json").write_text("\ufeff" + json.dumps(settings), "utf-8")
    expected = text_of(greedy(SMALL, tuple(CHAT), 12)).encode() + b"\n"
    for source in ([bundle(folder)], [folder / "small.tflite", "--tokenizer", tmp_path]):
        result = command("generate", *source, "Hello", "--max-tokens", 12)
        assert result.stdout_bytes == expected
        assert "prefill: 22 tokens" in result.stderr and "decode: 12 tokens" in result.stderr


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("¿Qué?", "utf-8"),
        ("x ~{ y", "ascii"),
        ("né", "utf-8-sig"),
        ("日本", "utf-16"),
        ("café", "cp1252"),
    ],
)
def test_a_piped_prompt_is_read_as_it_was_written(folder, text, encoding):
    arguments = ["generate", str(bundle(folder)), "-", "--raw", "--max-tokens", "6"]
    piped = CliRunner().invoke(app, arguments, input=text.encode(encoding))
    typed = command(*arguments[:2], text, *arguments[3:])
    assert (piped.exit_code, piped.stdout_bytes) == (0, typed.stdout_bytes)
    assert piped.stderr.split(",")[0] == typed.stderr.split(",")[0]  # the number of tokens


def test_bad_input_gets_one_clear_line(folder, tmp_path):
    (encoder := tmp_path / "encoder.tflite").write_bytes(Encoder().build())
    (narrow := tmp_path / "narrow.tflite").write_bytes(Decoder(layers=1).build())
    (tmp_path / "junk.json").write_text("{}")
    (tmp_path / "junk.model").write_text("junk")
    small, tokenizer = folder / "small.tflite", ("--tokenizer", folder)
    broken = "jinja_prompt_template: \"{{ raise_exception('no users') }}\""
    for arguments, words in [
        ([bundle(folder), "a" * 60], "78 tokens, but the model's cache holds 64"),
        ([small, "Hello"], "has no tokenizer; give --tokenizer"),
        ([small, "", *tokenizer], "the prompt is empty"),
        ([small, "Hello", "--system", "s", *tokenizer], "without a chat template"),
        ([encoder, "Hello", *tokenizer], "not a language model"),
        ([encoder, "Hello"], "not a language model"),
        ([narrow, "zzz", *tokenizer], "another model's tokenizer"),
        ([small, "Hello", "--tokenizer", tmp_path / "junk.json"], "cannot be read"),
        ([small, "Hello", "--tokenizer", tmp_path / "junk.model"], "neither"),
        ([small, "Hello", "--tokenizer", tmp_path], "has no tokenizer.json"),
        ([bundle(folder, settings=broken, name="broken.litertlm"), "Hi"], "failed: no users"),
    ]:
        result = command("generate", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert words in " ".join(result.stderr.split())
