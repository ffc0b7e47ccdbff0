"""The default order of back ends. `jit` leads only where it has been measured ahead of XNNPACK."""

from __future__ import annotations

import math
import platform
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from litelower_lowering.backends.jit import targets
from litelower_lowering.backends.jit.targets import Target

_JIT_FIRST = ("jit", "xnnpack", "numpy")
_XNNPACK_FIRST = ("xnnpack", "jit", "numpy")
_TRIAL_ROUNDS = 15

_verdicts: dict[Target, bool] = {}


def default_order(*, may_compile: bool = False) -> Sequence[str]:
    """Where the project has no measurement, the first load on a machine makes one and keeps it."""
    target = targets.host_target()
    if target is None or target.measured:
        return _JIT_FIRST  # without a target, each node then says why jit refuses it
    if target not in _verdicts:
        from litelower_lowering.backends.jit.runtime import cache, compiler

        key = compiler.cache_key(target, ("trial", platform.node(), compiler.processor_name()))
        if (stored := cache.fetch(key)) is None:
            if not may_compile:
                return _XNNPACK_FIRST
            stored = bytes([math.prod(map(_speedup, ("int8", "uint8", "float32"))) > 1])
            cache.keep(key, stored)
        _verdicts[target] = any(stored)
    return _JIT_FIRST if _verdicts[target] else _XNNPACK_FIRST


def _speedup(tensor_type: str) -> float:
    """XNNPACK's time over jit's on one inverted residual block, or 0 if their results differ."""
    from litelower.loading import load
    from litelower.runtime.random_inputs import random_inputs

    model = _trial_model(tensor_type)
    (image,), best = random_inputs(model), [np.inf, np.inf]
    runs = [load(model, [name], fallback=False) for name in ("jit", "xnnpack")]
    for _ in range(_TRIAL_ROUNDS):
        for number, run in enumerate(runs):
            start = perf_counter()
            run(image)
            best[number] = min(best[number], perf_counter() - start)
    ours, theirs = (run(image)[0].astype(np.float64) for run in runs)
    allowed = 1e-4 * np.abs(theirs).max() if tensor_type == "float32" else 2
    return best[1] / best[0] if np.abs(ours - theirs).max() <= allowed else 0.0


def _trial_model(tensor_type: str) -> bytes:
    from litelower_models.builder import Builder

    b, random, size = Builder(), np.random.default_rng(0), 56
    is_float, offset = tensor_type == "float32", 128 * (tensor_type == "uint8")
    quantization: dict[str, Any] = {} if is_float else {"scale": 1 / 32, "zero_point": offset}
    image = data = b.input([1, size, size, 24], tensor_type, **quantization)
    for op, table, shape, channels in (
        ("CONV_2D", "Conv2DOptions", (144, 1, 1, 24), 144),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", (1, 3, 3, 144), 144),
        ("CONV_2D", "Conv2DOptions", (24, 1, 1, 144), 24),
    ):
        steps, unit = random.integers(-127, 128, shape), 2.0**-10
        if is_float:
            weights, bias = b.constant(steps * unit, "float32"), b.constant([0.0] * channels)
        else:
            weights = b.constant(steps + offset, tensor_type, scale=unit, zero_point=offset)
            bias = b.constant([0] * channels, scale=unit / 32)
        result = b.tensor([1, size, size, channels], tensor_type, **quantization)
        fields: dict[str, Any] = {"depth_multiplier": 1} if shape[0] == 1 else {}
        b.node(op, [data, weights, bias], [result], table, stride_w=1, stride_h=1, **fields)
        data = result
    total = b.output([1, size, size, 24], tensor_type, **quantization)
    b.node("ADD", [image, data], [total], "AddOptions")
    return b.build()
