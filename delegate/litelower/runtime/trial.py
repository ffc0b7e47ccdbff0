"""On a processor that the project has not measured, the first load tries `jit` against XNNPACK.

The back end keeps what is found for each arithmetic. The planner only asks it for its standing.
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

_ARITHMETICS = ("int8", "uint8", "float32")
_ROUNDS = 15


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
        log.info("jit is %s in this machine's trial against XNNPACK: %s", standing, figures)


def _speedup(tensor_type: str) -> float | None:
    """XNNPACK's time over jit's on one inverted residual block, or None if their results differ."""
    model = read_model(_trial_model(tensor_type))
    plans = [Plan(model, [name], fallback=False) for name in ("jit", "xnnpack")]
    runs = [Executor(plan).runner(plan.entries[0]) for plan in plans]
    (image,), best = random_inputs(plans[0].entries[0]), [np.inf, np.inf]
    for _ in range(_ROUNDS):
        for number, run in enumerate(runs):
            start = perf_counter()
            run(image)
            best[number] = min(best[number], perf_counter() - start)
    ours, theirs = (run(image)[0].astype(np.float64) for run in runs)
    allowed = 1e-4 * np.abs(theirs).max() if tensor_type == "float32" else 2
    return best[1] / best[0] if np.abs(ours - theirs).max() <= allowed else None


def _trial_model(tensor_type: str) -> bytes:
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
