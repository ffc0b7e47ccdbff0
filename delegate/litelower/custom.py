"""Everything needed to define a custom operator, in the same way as a builtin one."""

from litelower_lowering.ir.definition import Kernel, Op, Operand, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, OPERAND_VALUE, OPTION_VALUE
from litelower_lowering.ops.common.custom_options import CustomOptions, unpack_struct
from litelower_lowering.ops.common.user_defined import operator
from litelower_lowering.ops.common.window import Window
from litelower_lowering.runtime import Runtime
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
