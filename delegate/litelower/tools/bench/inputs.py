"""What a measured call is given."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable

from litelower.planning.plan import Plan
from litelower.runtime.random_inputs import random_inputs
from litelower.tools.media.samples import Preprocessing
from litelower.tools.signatures import read_calls, subgraph_of
from litelower_models.graph import Array

Files = Iterable[str | os.PathLike[str]]


def inputs_to_time(
    plan: Plan, signature: str | None, files: Files, preprocessing: Preprocessing | None, seed: int
) -> list[Array]:
    """The first call that the files make, or else random arrays."""
    calls = read_calls(plan, files, preprocessing, signature)
    if len(calls) > 1:
        logging.getLogger("litelower").warning("timing the first of %d inputs", len(calls))
    graph = plan.entries[subgraph_of(plan.model, signature)]
    return calls[0] if calls else random_inputs(graph, seed)
