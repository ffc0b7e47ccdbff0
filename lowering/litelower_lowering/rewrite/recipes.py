"""The rewrites that each target needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from litelower_lowering.ir.steps import Step
from litelower_lowering.rewrite.editing import Editor
from litelower_lowering.rewrite.patterns import fold, rewrite_for_xnnpack, select_as_prelu
from litelower_lowering.rewrite.repairs import avoid_hazard, repair_product, repair_reshape
from litelower_lowering.rewrite.sizing import ShapeInvariants
from litelower_lowering.targets.base import Target

# May replace the step. Each step meets the rules in order, until one does.
Rule = Callable[[Editor, Step, ShapeInvariants], None]

_COMMON = (fold, select_as_prelu, repair_reshape, repair_product)


def rules_for(target: Target[Any]) -> Sequence[Rule]:
    match target.family:
        case "xnnpack":
            return (*_COMMON, avoid_hazard, rewrite_for_xnnpack)
        case _:
            return _COMMON
