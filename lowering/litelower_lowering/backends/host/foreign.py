"""Nodes that no definition has validated: whether the host can run one, and running it."""

from __future__ import annotations

from collections.abc import Sequence

from litelower_lowering.analysis.export import canonical, export_specs
from litelower_lowering.backends.host.advice import missing_kernel
from litelower_lowering.backends.host.probe import Probe, try_models
from litelower_lowering.backends.host.trust import CUSTOM_KERNELS
from litelower_lowering.execution.tape import Task
from litelower_lowering.ir.boundary import inputs_of
from litelower_lowering.ir.steps import Step
from litelower_lowering.ir.values import Value
from litelower_lowering.litert.release import is_litert_since
from litelower_lowering.litert.stock import LITERT_ERRORS, Kernels, Session, host_failure
from litelower_models.diagnostics import Code, ModelError, brackets
from litelower_models.format.writer import write_model
from litelower_models.graph import Array, Model

NO_KERNEL = Code(
    "no-kernel",
    "error",
    "litelower has no definition of the node, and LiteRT has no kernel that accepts it, so "
    "nothing can run the model. Flex operators need TensorFlow, a program for an Edge TPU or "
    "another NPU needs that hardware, and other custom operators their own library.",
)

_ATTENTION = "odml.scaled_dot_product_attention"
_LARGEST_PROBE_BYTES = 2**28
_STATE_TYPES = ("resource", "variant")


def why_not_runnable(steps: Sequence[Step]) -> dict[Step, str]:
    """The nodes that the host lacks, refuses or crashes on, each with the reason."""
    reasons: dict[Step, str] = {}
    probes: dict[Step, Probe] = {}
    for step in steps:
        try:
            if step.node.is_custom and step.name not in (*CUSTOM_KERNELS, _ATTENTION):
                raise ValueError(missing_kernel(step))
            elif _is_misread(step):
                raise ValueError(
                    "LiteRT before 2.4 ignores its quantization recipe or blocks; install "
                    "ai-edge-litert 2.4.1 or later"
                )
            else:
                size = sum(
                    value.nbytes for value in (*inputs_of([step], step.operands), *step.outputs)
                )
                can_run = size < _LARGEST_PROBE_BYTES and not any(v.dynamic for v in step.operands)
                probes[step] = Probe(write_model(_export(step)), can_run, _kernels(step))
        except ModelError as error:
            reasons[step] = error.diagnostics[0].message
        except ValueError as error:
            reasons[step] = str(error)
    problems = zip(probes, try_models(list(probes.values())), strict=True)
    return reasons | {step: problem for step, problem in problems if problem}


def _is_misread(step: Step) -> bool:
    has_recipe = bool(step.node.options and step.node.options.fields.get("quant_spec"))
    has_blocks = any(value.quant and value.quant.block for value in step.operands)
    return (has_recipe or has_blocks) and not is_litert_since(2, 4)


def _kernels(step: Step) -> Kernels:
    """Stock LiteRT has most float16 arithmetic, and fused attention, only through XNNPACK."""
    is_half = any(value.type == "float16" for value in step.outputs)
    return "xnnpack" if is_half or step.name == _ATTENTION else "builtin"


def foreign_runner(step: Step) -> Task:
    content, inputs = write_model(_export(step)), inputs_of([step], step.operands)
    variables = [position for position, value in enumerate(inputs) if value.is_variable]
    session: Session | None = None

    def run(*arrays: Array) -> Sequence[Array]:
        nonlocal session
        try:
            # Opened here, as the declared shapes of dynamic inputs may not be accepted.
            session = session or Session(content, _kernels(step), allocate=False)
            read = [*session.outputs, *(session.inputs[position] for position in variables)]
            results = session.run(dict(zip(session.inputs, arrays, strict=True)), read)
        except LITERT_ERRORS as error:
            raise host_failure(step, f"LiteRT's kernel failed: {error}") from None
        for position, state in zip(variables, results[len(step.outputs) :], strict=True):
            arrays[position][...] = state
        for value, result in zip(step.outputs, results, strict=False):
            _check_result(step, value, result)
        return results[: len(step.outputs)]

    return Task(run, inputs, step.outputs)


def _export(step: Step) -> Model:
    """The node alone. Its variable tensors are inputs too, so that their state stays with us."""
    model = export_specs(
        [canonical(step)], inputs_of([step], step.operands), step.outputs, step.analysis.model
    )
    for position, graph in enumerate(model.subgraphs):
        if any(t.type in _STATE_TYPES or (position and t.is_variable) for t in graph.tensors):
            raise ValueError("it uses a variable or a list that LiteRT's kernel cannot reach")
    return model


def _check_result(step: Step, value: Value, result: Array) -> None:
    if result.dtype != value.dtype or (not value.dynamic and result.shape != value.shape):
        found = f"{result.dtype.name} {brackets(result.shape)}"
        raise host_failure(step, f"LiteRT's kernel gives {found} for {value}")
