"""Seeded whole graphs against LiteRT, through every interface, on one and two threads.

LITELOWER_GRAPHS raises the number of graphs. `soak_graphs.py` runs thousands, and can resume.
"""

import os
from collections import Counter

import numpy as np
import pytest

from support import jit
from support.leeway import Leeway
from support.trials import check_seed
from support.whole_graphs import random_graph

GRAPHS = int(os.environ.get("LITELOWER_GRAPHS", "400"))
OUTLIER_CHANNEL = 1231  # the seed of a 3x3 filter with a zero weight for one huge channel


@jit.needs_jit
@pytest.mark.parametrize("seed", sorted({*range(GRAPHS), OUTLIER_CHANNEL}))
def test_a_whole_graph_agrees_with_litert(seed):
    check_seed(seed)


@pytest.mark.parametrize("damage", ["blank", "one element"])
def test_the_widest_leeway_still_catches_damage(damage):
    """Each output of each call is damaged in turn. Some hold nothing, and cannot show it."""
    verdicts = Counter()
    for graph in map(random_graph, range(64)):
        if graph.is_large:
            continue
        leeway = Leeway(graph)
        leeway.shake_fully()
        assert not leeway.complaint(leeway.expected)
        for outputs in (results := [list(call) for call in leeway.expected]):
            for position, right in enumerate(outputs):
                zero = leeway.zero(position)
                sizes = np.abs(right.astype(float) - zero)
                if not (sizes > (right.dtype.kind != "f")).any():
                    continue
                outputs[position] = right.copy()
                outputs[position].flat[slice(None) if damage == "blank" else sizes.argmax()] = zero
                verdicts[bool(leeway.complaint(results))] += 1
                outputs[position] = right
    assert verdicts[True] > 200
    assert not verdicts[False]
