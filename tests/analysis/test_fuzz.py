"""A short, seeded run of what tests/fuzz.py does at length."""

import random
import signal
from collections import Counter

import pytest

from support import fuzzing


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize(("backend", "rounds"), [*zip(fuzzing.BACKENDS, [4000, 600], strict=False)])
def test_a_damaged_model_runs_or_is_refused(backend, rounds):
    samples, rng, outcomes = fuzzing.sample_graphs([0]), random.Random(0), Counter()
    for _ in range(rounds):
        content = fuzzing.damage(rng.choice(samples), rng)
        try:
            outcomes[fuzzing.exercise(content, list(dict.fromkeys(["numpy", backend])))] += 1
        except Exception as error:
            error.add_note(f"the model in hexadecimal: {content.hex()}")
            raise
    assert min(outcomes["ran"], outcomes["refused"]) > rounds / 20
