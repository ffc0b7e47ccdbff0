"""How an operator is defined: a signature, `parse`, a shape rule and a NumPy kernel."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from litelower_lowering.ir import limits
from litelower_models.graph import Array, Shape

if TYPE_CHECKING:
    from litelower_lowering.ir.steps import Step

# Takes one array, or None, for each of the step's inputs. It never writes to them.
Kernel = Callable[..., Array | Sequence[Array]]

FLOAT = ("float32",)
INDEX = ("int32", "int64")
QUANTIZED = ("int8", "uint8", "int16")
COMMON = (*FLOAT, *QUANTIZED, *INDEX, "bool", "complex64")
ANY = (*COMMON, "float16", "float64", "uint16", "uint32", "uint64")
MOVABLE = (*ANY, "int4")  # for operators that only rearrange elements


def at_least(rank: int) -> range:
    """For `Operand.rank`."""
    return range(rank, limits.LARGEST_RANK + 1)


@dataclass(frozen=True)
class Operand:
    """One input of an operator.

    A type outside `types` makes the node invalid if it is one of COMMON, where the definitions
    cover all that LiteRT runs, and leaves the node to the host otherwise.
    """

    name: str
    types: Collection[str] | None = ANY  # None: every type, handles and strings too
    rank: int | Collection[int] | None = None
    optional: bool = False
    static: bool = False  # `parse` reads its values, so the node is dynamic unless it is constant
    like: int | None = None  # has the type of the operand at this position
    repeated: bool = False  # stands for this input and all later ones
    static_if: Callable[[Step], bool] | None = None  # `static`, but only in some nodes


class Result(NamedTuple):
    shape: Shape | None  # None where it depends on the data
    type: str


class Op:
    """A node's resolved parameters. Subclasses are frozen dataclasses.

    Checks run in a fixed order, and later ones trust earlier ones: the signature, `parse`, `infer`,
    then the comparison with the declared outputs. Both methods raise `Fault`.
    """

    @classmethod
    def parse(cls, step: Step) -> Op:
        """Check options, static operands and quantization, and keep what they resolve to.

        Operators that mean the same resolve to one class, which need not be `cls`.
        """
        return cls()

    def infer(self, step: Step) -> Sequence[Result]:
        """The shape rule. Until it returns, `step.outputs` hold the declared shapes."""
        return [Result(step.input().shape, step.input().type)]

    def is_old_declaration(self, step: Step) -> bool:
        """Whether the output's declared shape, which `infer` contradicts, is a known mistake."""
        return False

    def kernel(self, step: Step, runtime: Any) -> Kernel:
        """Prepare the NumPy kernel. It raises `Fault` for data that it cannot accept."""
        raise NotImplementedError

    def describe(self) -> str:
        """What a reader of the node list should know about how the node was resolved."""
        return ""


@dataclass(frozen=True)
class Operator:
    name: str
    op: type[Op]
    operands: tuple[Operand, ...]
    outputs: int | None  # None: the shape rule decides
    options: str | None  # the schema table
    options_required: bool
    is_custom: bool
    stateful: bool  # never folded
    shapes_only: bool  # reads its inputs' shapes but not their elements
    takes_dynamic: bool  # `parse` and `infer` cope with inputs whose shapes are not yet known


_OPERATORS: dict[tuple[str, bool], Operator] = {}
_OpClass = TypeVar("_OpClass", bound=type[Op])


def operator(
    names: str | Sequence[str],
    *operands: Operand,
    outputs: int | None = 1,
    options: str | None = None,
    options_required: bool = False,
    custom: bool = False,
    stateful: bool = False,
    shapes_only: bool = False,
    takes_dynamic: bool = False,
) -> Callable[[_OpClass], _OpClass]:
    """Register an `Op` subclass as the definition of one or more operators.

    `options` names the schema table. Where it is missing and not `options_required`, `step.options`
    holds the schema's defaults. For a `custom` operator, `parse` reads `step.node.custom_options`.
    """

    def register(op: _OpClass) -> _OpClass:
        for name in [names] if isinstance(names, str) else names:
            if not custom and (name, custom) in _OPERATORS:
                raise ValueError(f"the builtin operator {name} is already defined")
            _OPERATORS[name, custom] = Operator(
                name, op, operands, outputs, options, options_required, custom, stateful,
                shapes_only, takes_dynamic,
            )  # fmt: skip
        return op

    return register


def operators() -> dict[tuple[str, bool], Operator]:
    """Every definition, by name and by whether it is custom."""
    import_module("litelower_lowering.ops")  # its modules import this one
    return _OPERATORS
