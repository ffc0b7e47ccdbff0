"""Everything needed to define a custom operator, in the same way as a builtin one."""

from litelower_lowering.checks import OPERAND_SHAPE, OPERAND_VALUE, OPTION_VALUE
from litelower_lowering.custom import operator
from litelower_lowering.definition import Kernel, Op, Operand, Result
from litelower_lowering.ops.custom_options import CustomOptions, unpack_struct
from litelower_lowering.ops.window import Window
from litelower_lowering.runtime import Runtime
from litelower_lowering.steps import Step
from litelower_lowering.values import Value
from litelower_models.diagnostics import Code, Fault

__all__ = [
    "OPERAND_SHAPE",
    "OPERAND_VALUE",
    "OPTION_VALUE",
    "Code",
    "CustomOptions",
    "Fault",
    "Kernel",
    "Op",
    "Operand",
    "Result",
    "Runtime",
    "Step",
    "Value",
    "Window",
    "operator",
    "unpack_struct",
]
