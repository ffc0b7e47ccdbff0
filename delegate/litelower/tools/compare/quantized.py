"""A float model against its quantized form, and the layers that set them apart."""

from __future__ import annotations

from litelower.planning.plan import Plan
from litelower.tools.damage import LayerDamage, Study, rank_layers
from litelower.tools.damage.running import RealRunner
from litelower.tools.media.samples import Calls
from litelower.tools.tolerances import CONVERSION_TOLERANCES
from litelower_lowering.ir.values import Value
from litelower_models.graph import Array


def quantization_of(plan: Plan) -> str:
    """The `--quantize` mode that its coarsest tensors belong to."""
    values = [value for graph in plan.entries[0].walk() for value in graph.values.values()]
    stored = {value.type for value in values if value.quant and value.is_constant}
    computed = {value.type for value in values if value.quant and not value.is_constant}
    if stored & {"int4", "uint4", "int2"}:
        return "int4"
    if computed:
        return "int16" if computed == {"int16"} else "int8"
    if stored:
        return "dynamic"
    return "float16" if any(v.type == "float16" and v.is_constant for v in values) else "none"


def quantized_side(first: Plan, second: Plan) -> int | None:
    """Which of the two is quantized, if the other is in floats."""
    ranks = [{"none": 0, "float16": 1}.get(quantization_of(plan), 2) for plan in (first, second)]
    return None if ranks[0] == ranks[1] else int(ranks[1] > ranks[0])


def damaging_layers(
    source: Plan,
    quantized: Plan,
    pairs: dict[Value, Value],
    real_calls: Calls,
    error: float,
    *,
    is_real_data: bool,
) -> list[LayerDamage]:
    """`pairs` gives the source's input or output for each of the quantized model's.

    The calls are in the order of the source's inputs. Raises ModelError.
    """
    ours, theirs = quantized.entries[0], source.entries[0]
    calls = [[call[theirs.inputs.index(pairs[v])] for v in ours.inputs] for call in real_calls]
    run = RealRunner(source.model, 0, real_calls[0])

    def expected(position: int) -> list[Array]:
        outputs = run(real_calls[position])
        return [outputs[theirs.outputs.index(pairs[value])] for value in ours.outputs]

    study = Study(quantized.model, theirs, calls, expected)
    healthy = CONVERSION_TOLERANCES[quantization_of(quantized)]
    return rank_layers(study, error, healthy, is_real_data=is_real_data)
