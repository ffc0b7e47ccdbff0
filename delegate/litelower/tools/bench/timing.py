"""Time calls against one another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any

import numpy as np

from litelower_models.graph import Array

_ROUNDS = 7
_LEAST_SAMPLE_SECONDS = 2e-5  # shorter calls are timed in batches, or the clock would dominate
_SETTLING_SECONDS = 0.03


@dataclass(frozen=True)
class SignatureInputs:
    key: str
    arrays: dict[str, Array]


Inputs = Sequence[Array] | SignatureInputs  # by position, they are the main graph's


def race(
    calls: Mapping[str, Callable[[], object]], seconds: float, *, settle: bool = False
) -> dict[str, Array]:
    """Samples of each call's duration. They take turns, so that a slow spell hits them all.

    With `settle`, each turn first waits for the threads of the one before to stop spinning.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            if sum(samples[name]) > _ROUNDS * seconds:
                continue  # so slow that one sample has to do
            sleep(_SETTLING_SECONDS * settle)
            call()
            batch = range(int(_LEAST_SAMPLE_SECONDS / _duration(call, range(1))) + 1)
            stop = perf_counter() + seconds / _ROUNDS
            samples[name].append(_duration(call, batch))
            while perf_counter() < stop:
                samples[name].append(_duration(call, batch))
    return {name: np.array(durations) for name, durations in samples.items()}


def _duration(call: Callable[[], object], batch: range) -> float:
    start = perf_counter()
    for _ in batch:
        call()
    return max(perf_counter() - start, 1e-9) / len(batch)


def whole_call(interpreter: Any, inputs: Inputs) -> Callable[[], list[Array]]:
    """Set the inputs, invoke, and get the outputs, on our `Interpreter` or on LiteRT's."""
    if isinstance(inputs, SignatureInputs):
        runner, arrays = interpreter.get_signature_runner(inputs.key), inputs.arrays
        runner(**arrays)  # which allocates, and so is part of the load
        return lambda: list(runner(**arrays).values())
    given = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for detail, array in given:
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
    interpreter.allocate_tensors()
    feeds = [(detail["index"], array) for detail, array in given]
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def call() -> list[Array]:
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in results]

    return call
