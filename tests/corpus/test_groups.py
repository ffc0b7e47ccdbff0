"""Each part of each real model, on the inputs that it gets in LiteRT's reference.

A whole quantized network is held only loosely, as it amplifies rounding. Its parts are not.
"""

from dataclasses import replace

import numpy as np
import pytest

import litelower
from litelower.tools import tolerances
from litelower.tools.bench.profiling import profile
from litelower.tools.compare.cuts import Cutter, run_in_floats
from litelower.tools.compare.detectors import suppression_nodes
from litelower.tools.float_twin import is_dynamic_range
from litelower_lowering.analysis.export import export_steps
from litelower_lowering.analysis.walk import Analysis
from litelower_models.format.reader import read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import ABSENT, Model, Subgraph
from support import corpus, jit, oracle, real_inputs, whole_models

BACKENDS = ["jit", "numpy"]
# LiteRT has no reference kernels for their custom operators, and for int4 in blocks.
ONLY_IN_XNNPACK = ("mediapipe_hair_segmentation_custom", "litert_qwen_fc_blockwise_int4")
RESOURCES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")


@jit.needs_jit
@corpus.each_model(whole_models.RUNNABLE)
def test_each_fused_group_on_jit(name):
    checked = 0
    for graph, calls in whole_models.calls_of(name).values():
        cuts = fused_groups(name, graph, calls)
        # One compilation serves all that can stand in one subgraph.
        plain = [cut for cut in cuts if len(cut.model.subgraphs) == 1 and not has_blocks(cut)]
        for batch in filter(None, [plain, *([cut] for cut in cuts if cut not in plain)]):
            for cut, actual in zip(batch, run_side_by_side(batch), strict=True):
                assert_group_agrees(name, cut, actual)
                checked += 1
    assert checked


@corpus.needs_corpus
def test_suppression_on_the_boxes_and_scores_of_the_reference():
    models = {name: read_model(corpus.path(name)) for name in whole_models.RUNNABLE}
    detectors = {name: model for name, model in models.items() if suppression_nodes(model)}
    assert detectors
    for name, model in detectors.items():
        graph, *_ = real_inputs.entries(name, model).values()
        cutter = Cutter(graph, real_inputs.calls(name, graph), "litert-reference")
        cut = cutter.cut(graph.steps[index] for index in suppression_nodes(model))
        for backends in (None, ["numpy"]):
            (actual,) = oracle.run_litelower(write_model(cut.model), cut.calls, backends)
            for array, value in zip(actual, cut.outputs, strict=True):
                assert array.any()
                oracle.assert_matches(array, cutter.tensors[value][0])


def fused_groups(name, graph, calls):
    """What jit runs as one kernel, or as a chain of them that has no times of its own."""
    steps = [step for step in graph.steps if step.verdict != "folded" or step.name == "CALL_ONCE"]
    model = export_steps(steps, graph.inputs, graph.outputs)
    graph = Analysis(model).entry(0)
    cutter = Cutter(graph, calls, "litert" if name in ONLY_IN_XNNPACK else "litert-reference")
    entries = profile(write_model(model), BACKENDS, num_threads=1, seconds=0)
    groups = [[i for subgraph, i in e.nodes if not subgraph] for e in entries if e.backend == "jit"]
    # Nodes that take no time, such as views, are each a group.
    timed = {index for entry in entries for subgraph, index in entry.nodes if not subgraph}
    groups += [[step.index] for step in cutter.steps if step.index not in timed]
    # A resource variable has no meaning in a part. The tests of whole models cover those.
    groups = ([graph.steps[i] for i in g if graph.steps[i].name not in RESOURCES] for g in groups)
    return [cut for cut in map(cutter.cut, filter(None, groups)) if cut.outputs]


def has_blocks(cut):
    return any(v.quant and v.quant.block for step in cut.steps for v in step.operands)


def run_side_by_side(cuts):
    """The outputs of each call of each cut, from one model that holds them all."""
    joined = Subgraph()
    for cut in cuts:
        part, start = cut.model.subgraphs[0], len(joined.tensors)

        def moved(indices, start=start):
            return tuple(index if index == ABSENT else index + start for index in indices)

        joined.tensors += part.tensors
        joined.inputs += moved(part.inputs)
        joined.outputs += moved(part.outputs)
        for node in part.nodes:
            lists = {f: moved(getattr(node, f)) for f in ("inputs", "outputs", "intermediates")}
            joined.nodes.append(replace(node, **lists))
    content = write_model(Model([joined, *cuts[0].model.subgraphs[1:]]))
    run = litelower.load(content, BACKENDS, num_threads=1)
    assert {node.backend for node in run.report.nodes if node.status != "folded"} <= {"jit"}
    calls = zip(*(cut.calls for cut in cuts), strict=True)
    results = [iter(run(*(array for inputs in call for array in inputs))) for call in calls]
    return [[[next(outputs) for _ in cut.outputs] for outputs in results] for cut in cuts]


def assert_group_agrees(name, cut, actual):
    content = write_model(cut.model)

    def litert(path):
        is_custom = any(step.node.is_custom for step in cut.steps)
        return oracle.run_litert(content, cut.calls, "xnnpack" if is_custom else path)

    def gaps(results, expected):
        return tolerances.differences(results, expected, cut.outputs)

    def fail(problem):
        nodes = ", ".join(f"{step.index} {step.name}" for step in cut.steps)
        pytest.fail(f"{nodes}: {problem}")

    if any(map(is_dynamic_range, cut.steps)):
        expected, others = run_in_floats(cut), ["xnnpack"]
    else:
        expected = run_in_floats(cut) if name in whole_models.RESTATED else litert("reference")
        # One node may amplify the last step of the one before it, or of the call before.
        is_chain = len(cut.steps) > 1 or cut.steps[0].state or cut.steps[0].bodies
        others = ["builtin", "xnnpack"] if is_chain and tolerances.is_quantized(cut.steps) else []
    for position, (gap, value) in enumerate(zip(gaps(actual, expected), cut.outputs, strict=True)):
        if value.dtype.kind in "fc":
            peak = max(np.abs(outputs[position]).max() for outputs in expected)
            is_near = gap.largest <= tolerances.NODE_TOLERANCE * peak
        else:
            is_near = not gap.unequal or (value.quant and gap.steps <= tolerances.NODE_STEPS)
        if not is_near and not others:
            fail(gap)
        elif not is_near:
            spreads = [gaps(litert(path), expected)[position] for path in others]
            if problem := gap.beyond(tolerances.allowance(spreads)):
                fail(problem)
