"""Export PyTorch models from Hugging Face with litert-torch, and quantize them.

    uv venv --python 3.11 exporter
    uv pip install --python exporter --no-deps -r benchmarks/modern_requirements.txt
    exporter/bin/python benchmarks/make_modern.py modern/ [NAME ...]

A name is a float model, such as `minilm`, or a variant, such as `minilm-dyn8`. All of them take
about six minutes. Beside NAME.tflite goes NAME.npz, with real inputs keyed `signature/input`.
Models that are already there are kept.
"""

import argparse
import ctypes
import multiprocessing
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

os.environ["USE_HUB_KERNELS"] = "0"

MAIN = "serving_default"
RECIPES = {
    "dyn8": "dynamic_wi8_afp32",
    "wo8": "weight_only_wi8_afp32",
    "a8w8": "static_wi8_ai8",
    "a16w8": "static_wi8_ai16",
    "dyn4": "dynamic_wi4_afp32",
    "dyn4b32": "dynamic_wi4b32_afp32",
}
SENTENCES = (
    "The library closes early on Fridays, so bring the books back before you catch the train. "
    "If the door is locked, the box beside the steps takes anything but the large atlases.",
    "Knead the dough for ten minutes, cover it, and leave it somewhere warm until it has doubled.",
    "Shipments fell 7% in March, the third monthly drop in a row.",
    "How long does a spacecraft take to reach Jupiter?",
    "The hotel was spotless and the staff could not have been kinder.",
    "My headphones broke within a week, and nobody answers my emails.",
)
PHOTOGRAPHS = ("coffee.png", "rocket.jpg", "chelsea.png", "astronaut.png", "motorcycle_right.png")


def photographs():
    """From scikit-image's samples, prepared as for ImageNet."""
    import skimage.data
    from PIL import Image, ImageOps

    for name in PHOTOGRAPHS:
        image = Image.open(Path(skimage.data.data_dir, name)).convert("RGB")
        pixels = np.float32(ImageOps.fit(image, (224, 224))) / 255
        pixels = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
        yield {"pixel_values": np.moveaxis(pixels, -1, 0)[None].copy()}


def spoken(text, rate):
    """The text in eSpeak's voice."""
    import espeakng_loader
    from scipy.signal import resample_poly

    library, pieces = ctypes.CDLL(espeakng_loader.get_library_path()), [np.zeros(0, np.int16)]
    synchronous = 2
    own_rate = library.espeak_Initialize(
        synchronous, 0, espeakng_loader.get_data_path().encode(), 0
    )

    def receive(address, count, _):
        pieces.append(np.frombuffer(ctypes.string_at(address, 2 * count) if address else b"", "i2"))
        return 0

    callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        receive
    )
    library.espeak_SetSynthCallback(callback)
    library.espeak_SetVoiceByName(b"en-us")
    library.espeak_Synth(text.encode(), ctypes.c_size_t(len(text) + 1), 0, 1, 0, 1, None, None)
    return resample_poly(np.concatenate(pieces) / 2**15, rate, own_rate)


def export(network, forward, samples, path):
    """Convert `forward(**inputs)`, and keep the samples for calibration."""
    import litert_torch
    import torch

    class Exported(torch.nn.Module):
        def forward(self, **inputs):
            return forward(**inputs)

    module, samples = Exported(), list(samples)
    module.network = network
    example = {name: torch.tensor(array) for name, array in samples[0].items()}
    with torch.no_grad():
        litert_torch.convert(module.float().eval(), sample_kwargs=example).export(str(path))
    save_inputs(path, {MAIN: samples[0]})
    columns = {name: [sample[name] for sample in samples] for name in example}
    np.savez_compressed(path.with_suffix(".calibration.npz"), **columns)


def minilm(path):
    from torch.nn.functional import normalize
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    network, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    batch = tokenizer(list(SENTENCES), padding="max_length", max_length=128, return_tensors="np")
    samples = [
        {"input_ids": np.int32([tokens]), "attention_mask": np.int32([mask])}
        for tokens, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]

    def sentence_vector(input_ids, attention_mask):
        states = network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).float()
        return normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1e-9))

    export(network, sentence_vector, samples, path)


def whisper_encoder(path):
    from transformers import AutoFeatureExtractor, WhisperModel

    name, rate = "openai/whisper-tiny", 16_000
    network = WhisperModel.from_pretrained(name).encoder
    to_mel = AutoFeatureExtractor.from_pretrained(name)
    mel = to_mel(spoken(SENTENCES[1], rate), sampling_rate=rate, return_tensors="np")
    samples = [{"input_features": np.float32(mel["input_features"])}]
    export(network, lambda **x: network(**x).last_hidden_state, samples, path)


def dinov2(path):
    from transformers import AutoModel

    network = AutoModel.from_pretrained("facebook/dinov2-small")
    export(network, lambda **x: network(**x).last_hidden_state, photographs(), path)


def resnet18(path):
    import timm

    network = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    export(network, lambda pixel_values: network(pixel_values), photographs(), path)


def smollm2(path, **settings):
    """With the signatures `prefill_128` and `decode`, and a cache of 1,024."""
    from ai_edge_litert.interpreter import Interpreter
    from litert_torch.generative.export_hf import export as exporter
    from transformers import AutoTokenizer

    name, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", path.with_name("parts")
    settings |= {"prefill_lengths": [128], "cache_length": 1024, "quantization_recipe": "none"}
    exporter.export(name, str(folder), keep_temporary_files=True, **settings)
    for made in (folder / "model.tflite", *folder.glob("*.litertlm")):
        made.rename(path.with_suffix(made.suffix))

    request = {"role": "user", "content": f"Summarize these notes. {' '.join(SENTENCES[:2])}"}
    encoded = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [request], add_generation_prompt=True
    )
    *context, last = encoded["input_ids"]
    interpreter, calls, results = Interpreter(str(path)), {}, {}
    for key, tokens, start in (("prefill_128", context, 0), ("decode", [last], len(context))):
        runner = interpreter.get_signature_runner(key)
        calls[key] = inputs = {
            port: results.get(port, np.zeros(details["shape"], details["dtype"]))
            for port, details in runner.get_input_details().items()
        }
        end, mask = start + inputs["input_pos"].size, inputs["mask"]
        inputs["tokens"].flat[: len(tokens)], inputs["input_pos"][:] = tokens, range(start, end)
        seen = np.tri(end - start, mask.shape[-1], start, bool)
        mask[...] = seen if mask.dtype == bool else ~seen * -1e30
        if "param_tensor" in inputs:
            inputs["param_tensor"].flat[:3] = start, end, end
        results = runner(**inputs)
    save_inputs(path, calls)


def quantize(source, recipe_name, path):
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import quantizer, recipe

    job = quantizer.Quantizer(str(source), getattr(recipe, recipe_name)())
    if not job.need_calibration:
        job.quantize().export_model(str(path))
        shutil.copyfile(source.with_suffix(".npz"), path.with_suffix(".npz"))
        return
    columns = dict(np.load(source.with_suffix(".calibration.npz")))
    count = min(map(len, columns.values()))
    samples = [{name: column[i] for name, column in columns.items()} for i in range(count)]
    job.quantize(job.calibrate({MAIN: samples}, num_threads=1)).export_model(str(path))

    def stored(array, details):
        step, zero = details["quantization"]
        if not step:
            return array
        bounds = np.iinfo(details["dtype"])
        return np.clip(np.rint(array / step) + zero, bounds.min, bounds.max).astype(bounds.dtype)

    ports = Interpreter(str(path)).get_signature_runner().get_input_details()
    save_inputs(path, {MAIN: {name: stored(x, ports[name]) for name, x in samples[0].items()}})


def save_inputs(path, calls):
    members = {f"{key}/{name}": calls[key][name] for key in calls for name in calls[key]}
    np.savez_compressed(path.with_suffix(".npz"), **members)


FOR_THE_GPU = {"apply_gpu_composites": True, "enable_gpu_dynamic_cache": False}
FLOAT_MODELS = {
    "minilm": (minilm, "dyn8 wo8 a8w8 a16w8 dyn4 dyn4b32"),
    "whisper_encoder": (whisper_encoder, "dyn8 wo8"),
    "dinov2": (dinov2, "dyn8 wo8 a8w8 a16w8"),
    "resnet18": (resnet18, "dyn8 wo8 a8w8 a16w8"),
    "smollm2": (smollm2, "dyn8 dyn4b32"),
    "smollm2_composites": (partial(smollm2, bundle_litert_lm=False, **FOR_THE_GPU), "dyn8"),
}


def make(name, folder):
    """In a process of its own, as the converter keeps its memory. False if it failed."""
    target, (base, _, variant) = folder / f"{name}.tflite", name.partition("-")
    if target.exists():
        return True
    if variant and not make(base, folder):
        return False
    source = folder / f"{base}.tflite"
    work = partial(quantize, source, RECIPES[variant]) if variant else FLOAT_MODELS[base][0]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, target.name)
        child = multiprocessing.get_context("spawn").Process(target=work, args=[draft])
        child.start()
        child.join()
        if child.exitcode == 0:  # the model goes last, so that it is never there without its inputs
            for file in (*(set(draft.parent.glob(f"{name}.*")) - {draft}), draft):
                file.replace(folder / file.name)
    print(f"{name}: {'made' if target.exists() else 'failed'}", flush=True)
    return target.exists()


def main():
    known = []
    for base, (_, variants) in FLOAT_MODELS.items():
        known += [base, *(f"{base}-{variant}" for variant in variants.split())]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=" ".join(known))
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model {' or '.join(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    failed = [name for name in options.names or known if not make(name, options.folder.resolve())]
    parser.exit(bool(failed))


if __name__ == "__main__":
    main()
