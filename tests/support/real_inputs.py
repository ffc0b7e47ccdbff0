"""Inputs for corpus models: a real picture or sound where one fits, and seeded noise elsewhere."""

import wave
from functools import cache

import numpy as np
from PIL import Image

import litelower
from litelower_lowering.analysis.entries import analyse
from litelower_lowering.ops.quant.fixed_point import quantize
from support import corpus

# Its declared input is one pixel.
INPUT_SHAPES = {"support_dilated_conv_dynamic_f32": [(1, 37, 45, 3)]}

# The real values that a model's black and white pixels have, where they are not -1 and 1.
_PIXEL_RANGES = {
    "mlperf_resnet8_f32": (0, 255),
    "samples_silentface_litert_torch_f32": (0, 255),
    "yolox_nano_f16": (0, 255),
    "yolox_nano_hybrid": (0, 255),
    "mlperf_vww_f32": (0, 1),
    "mediapipe_hair_segmentation_custom": (0, 1),
    "mediapipe_hand_landmark_sparse_f32": (0, 1),
    "tflm_mnist_lstm_f32": (0, 1),
}
_WAVEFORMS = ("support_yamnet_int8", "dtln_stage2_hybrid")
_MAGNITUDES = ("dtln_stage1_f32", "tflm_dtln_lstm_int8")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_STATEFUL_CALLS = 6


def entries(name, model):
    """The analysed subgraphs that a user can call, by signature key, or by None for no key."""
    keys = {signature.key: signature.subgraph for signature in model.signatures} or {None: 0}
    resizes = {0: dict(zip(model.subgraphs[0].inputs, INPUT_SHAPES.get(name, ()), strict=False))}
    graphs = analyse(model, keys.values(), resizes).entries
    return {key: graphs[index] for key, index in keys.items()}


def calls(name, graph):
    """The inputs of successive calls: several if the graph has state, and otherwise one."""
    count = _STATEFUL_CALLS if graph.state else 1
    return [_inputs(name, graph, turn) for turn in range(count)]


def _inputs(name, graph, turn):
    arrays = litelower.random_inputs(graph, seed=turn)
    if name == "litert_computed_reshape_attention_f32":
        arrays[2][...] = 7  # how many rows of the second input to attend to
    first = graph.inputs[0]
    if (real := _real_input(name, first, turn)) is not None:
        real = real.reshape(first.shape)
        arrays[0] = quantize(real, first) if real.dtype != first.dtype else real
    return arrays


def _real_input(name, value, turn):
    start = 3000 * (name != "support_yamnet_int8") + 128 * turn
    if name in _WAVEFORMS:
        return _sound()[start : start + value.size]
    if name in _MAGNITUDES:
        return np.abs(np.fft.rfft(_sound()[start : start + 512])).astype(np.float32)
    if name == "tflm_micro_speech_int8":
        frames = np.lib.stride_tricks.sliding_window_view(_sound(), 480)[::320]
        bands = np.abs(np.fft.rfft(frames * np.hanning(480)))[:, :200].reshape(49, 40, 5).sum(-1)
        return (np.log1p(20 * bands) * 40 - 128).clip(-128, 127).astype(np.int8)
    shape = (*value.shape, 1) if "mnist" in name else value.shape
    is_planar = len(shape) == 4 and shape[1] == 3
    shape = (*shape[2:], 3) if is_planar else shape[1:]
    if len(shape) != 3 or shape[2] not in _MODES or min(shape[:2]) < 28 or value.shape[0] > 1:
        return None
    picture = _picture().convert(_MODES[shape[2]]).rotate(15 * turn).resize(shape[1::-1])
    pixels = np.atleast_3d(np.array(picture))
    pixels[..., 3:] = 0  # a segmenter's fourth channel is its mask from the frame before
    pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1)) if is_planar else pixels
    if value.dtype.kind in "iu":
        return (pixels.astype(int) + np.iinfo(value.dtype).min).astype(value.dtype)
    black, white = _PIXEL_RANGES.get(name, (-1, 1))
    return (black + pixels * ((white - black) / 255)).astype(np.float32)


@cache
def _picture():
    with Image.open(corpus.FOLDER / "inputs" / "grace_hopper.jpg") as file:
        return file.convert("RGB")


@cache
def _sound():
    with wave.open(str(corpus.FOLDER / "inputs" / "yes_1000ms.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(2**15)
