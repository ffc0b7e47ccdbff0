"""Everything needed to define a custom operator or a back end, as the built-in ones are."""

from litelower.planning.registry import register_backend
from litelower_lowering.backends.base import BACKEND_LIMIT, Backend, LateRefusal, Refusal
from litelower_lowering.execution.programs import BufferedRunner, Partition, Program
from litelower_lowering.ir.definition import Kernel, Op, Operand, Result
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.litert.plugins import import_plugin
from litelower_lowering.ops.common.checks import OPERAND_SHAPE, OPERAND_VALUE, OPTION_VALUE
from litelower_lowering.ops.common.custom_options import CustomOptions, unpack_struct
from litelower_lowering.ops.common.user_defined import operator
from litelower_lowering.ops.common.window import Window
from litelower_lowering.runtime import Runtime
from litelower_models.diagnostics import Code, Fault

__all__ = [
    "BACKEND_LIMIT",
    "OPERAND_SHAPE",
    "OPERAND_VALUE",
    "OPTION_VALUE",
    "Backend",
    "BufferedRunner",
    "Code",
    "CustomOptions",
    "Fault",
    "Kernel",
    "LateRefusal",
    "Op",
    "Operand",
    "Partition",
    "Program",
    "Refusal",
    "Result",
    "Runtime",
    "Step",
    "Value",
    "Window",
    "import_plugin",
    "operator",
    "register_backend",
    "unpack_struct",
]
