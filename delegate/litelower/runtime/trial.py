"""On a processor that the project has not measured, the first load tries `jit` against XNNPACK.

The back end keeps what is found for each arithmetic. The planner only asks it what follows.
"""

from __future__ import annotations

import warnings
from time import perf_counter
from typing import Any

import numpy as np

from litelower.planning.log import log
from litelower.planning.plan import Plan
from litelower.planning.registry import Backends
from litelower.runtime.executor import Executor
from litelower.runtime.random_inputs import random_inputs
from litelower_lowering.backends.base import Refusal
from litelower_models.builder import Builder
from litelower_models.format.reader import read_model

_ARITHMETICS = ("int8", "uint8", "float32", "dynamic-range", "int4")
_ROUNDS, _ENOUGH_SECONDS = 15, 0.2  # for each arithmetic


def settle_default_order(backends: Backends | None) -> None:
    """Call this before making a plan that will run."""
    if backends is not None:
        return
    from litelower_lowering.backends.jit import JitBackend

    jit = JitBackend()
    if jit.speedups() is None:
        speedups = {arithmetic: _speedup(arithmetic) for arithmetic in _ARITHMETICS}
        if jit.speedups() is None:  # another thread's or process's result stands
            jit.keep_speedups(speedups)
    standing = jit.standing()
    if isinstance(standing, Refusal):
        message = f"litelower is not using jit: {standing.reason}. Please report this"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    elif found := jit.speedups():
        figures = ", ".join(f"{name} {speedup:.2f}x" for name, speedup in found.items())
        log.info("jit's speed in this machine's trial, as a multiple of XNNPACK's: %s", figures)


def _speedup(arithmetic: str) -> float | None:
    """XNNPACK's time over jit's on a typical block of layers, or None if their results differ."""
    is_hybrid = arithmetic in ("dynamic-range", "int4")
    model = read_model((_feed_forward if is_hybrid else _inverted_residual)(arithmetic))
    plans = [Plan(model, [name], fallback=False) for name in ("jit", "xnnpack")]
    runs = [Executor(plan).runner(plan.entries[0]) for plan in plans]
    (image,), best = random_inputs(plans[0].entries[0]), [np.inf, np.inf]
    end = perf_counter() + _ENOUGH_SECONDS
    for turn in range(_ROUNDS):
        if turn > 1 and perf_counter() > end:
            break
        for number, run in enumerate(runs):
            start = perf_counter()
            run(image)
            best[number] = min(best[number], perf_counter() - start)
    ours, theirs = (run(image)[0].astype(np.float64) for run in runs)
    # The two may quantize activations differently as they run.
    share = 0.05 if is_hybrid else 1e-4
    allowed = share * np.abs(theirs).max() if is_hybrid or arithmetic == "float32" else 2
    return best[1] / best[0] if np.abs(ours - theirs).max() <= allowed else None


def _feed_forward(arithmetic: str) -> bytes:
    b, random, rows = Builder(), np.random.default_rng(0), 32
    data = b.input([rows, 256])
    for shape, make in (((768, 256), b.tensor), ((256, 768), b.output)):
        if arithmetic == "int4":
            weights = b.constant(random.integers(-7, 8, shape), "int4")
            b.quantize_in_blocks(weights, np.full((shape[0], shape[1] // 32), 2.0**-6))
        else:
            steps = random.integers(-127, 128, shape)
            weights = b.constant(steps, "int8", scale=[2.0**-10] * shape[0])
        result = make([rows, shape[0]])
        b.node("FULLY_CONNECTED", [data, weights, None], [result], "FullyConnectedOptions")
        data = result
    return b.build()


def _inverted_residual(tensor_type: str) -> bytes:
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
