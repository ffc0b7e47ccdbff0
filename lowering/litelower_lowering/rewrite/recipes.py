"""The rewrites that each target needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from litelower_lowering.ir.steps import Step
from litelower_lowering.rewrite.editing import Change, Editor
from litelower_lowering.rewrite.gpu import GpuRewriter
from litelower_lowering.rewrite.inlining import empty_uncalled_subgraphs
from litelower_lowering.rewrite.lacking import Restater, blank_unused_tensors, lower_versions
from litelower_lowering.rewrite.patterns import (
    drop_broadcast,
    fold,
    gather_as_reshape,
    rewrite_for_xnnpack,
    select_as_prelu,
)
from litelower_lowering.rewrite.repairs import avoid_hazard, repair_product, repair_reshape
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.base import Target
from litelower_lowering.targets.micro import rules as micro_rules
from litelower_lowering.targets.tflite.target import ReleaseTarget
from litelower_models.graph import Model

# May replace the step. Each step meets the rules in order, until one does.
Rule = Callable[[Editor, Step, ShapeInvariants], None]

# These are applied whatever they cost, as stock LiteRT fails or is wrong without them.
REPAIRS: Sequence[Rule] = (repair_reshape, repair_product)
_COMMON = (fold, select_as_prelu, *REPAIRS, gather_as_reshape, drop_broadcast)


def rules_for(target: Target[Any]) -> Sequence[Rule]:
    """For one pass over one model."""
    match target.family:
        case "xnnpack":
            return (*_COMMON, avoid_hazard, rewrite_for_xnnpack)
        case "gpu":
            # Its forms come before the repairs, as they also bring tensors within its ranks.
            return fold, drop_broadcast, GpuRewriter(), *REPAIRS, gather_as_reshape
        case "micro":
            return (*_COMMON, Restater(micro_rules.breach))
        case _ if isinstance(target, ReleaseTarget):
            return (*_COMMON, Restater(target.lacks))
        case _:
            return _COMMON


def finish_for(target: Target[Any], model: Model, changes: list[Change]) -> None:
    """Edit the whole model in place, after the rules."""
    empty_uncalled_subgraphs(model, changes)
    if target.family in ("micro", "tflite"):
        changes += blank_unused_tensors(model, of_any_type=target.family == "micro")
    if isinstance(target, ReleaseTarget):
        changes += lower_versions(model, target.release)
