"""How far a whole graph's outputs may be from LiteRT's, if each node keeps its own tolerance.

LiteRT itself carries the nodes' tolerances to the outputs: it runs "shaken" copies of the graph, in
which each node that rounds is off by as much as it may be. An output may be twice as far from the
reference as those copies are, but never half as far as zeros would be.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from litelower import Builder
from litelower.tools.float_twin import float_twin, is_dynamic_range
from litelower.tools.tolerances import LARGEST_TOLERANCE, NODE_STEPS, NODE_TOLERANCE
from litelower_lowering.analysis.entries import analyse
from litelower_models.format.schema import make_options
from litelower_models.format.writer import write_model
from litelower_models.graph import Model, Node
from support import oracle

# Each element of their output is one of their inputs'.
MOVERS = frozenset({
    "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE", "DILATE", "DYNAMIC_UPDATE_SLICE", "GATHER",
    "MAXIMUM", "MAX_POOL_2D", "MINIMUM", "MIRROR_PAD", "PACK", "PAD", "PADV2", "READ_VARIABLE",
    "REDUCE_MAX", "RESHAPE", "RESIZE_NEAREST_NEIGHBOR", "REVERSE_V2", "SLICE", "SPACE_TO_DEPTH",
    "SPLIT_V", "STRIDED_SLICE", "TILE", "TRANSPOSE",
})  # fmt: skip
# In float32.
CORRECTLY_ROUNDED = frozenset(
    {"ABS", "ADD", "FLOOR", "MUL", "NEG", "RELU", "RELU6", "SIGN", "SQUARE", "SUB"}
)
_CLAMPED = frozenset({
    "ADD", "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D",
    "MUL", "REDUCE_MAX", "SUB", "TRANSPOSE_CONV",
})  # fmt: skip
_SHAKES = ("at random", "up", "down", "at random", "at random")
_FLOAT = np.finfo(np.float32)


class Leeway:
    """The right outputs of a `WholeGraph`'s calls, and the check against them."""

    def __init__(self, graph):
        self.graph, model = graph, graph.model
        self.has_float_weights = graph.arithmetic not in ("dynamic-range", "blockwise")
        if not self.has_float_weights:
            steps = analyse(model, [0]).entries[0].all_steps()
            model = float_twin(model, filter(is_dynamic_range, steps))
        self.expected = self._run(model, "reference")
        self._shaken = []

    def assert_allows(self, results):
        """Shaking is slow, so it goes on only for as long as the results are too far off."""
        while (complaint := self.complaint(results)) and len(self._shaken) < len(_SHAKES):
            self._shake()
        assert not complaint, complaint

    def shake_fully(self):
        while len(self._shaken) < len(_SHAKES):
            self._shake()

    def _shake(self):
        model = _shaken(self.graph.model, len(self._shaken))
        self._shaken.append(self._run(model, "reference" if self.has_float_weights else "xnnpack"))

    def complaint(self, results):
        for call, (outputs, expected) in enumerate(zip(results, self.expected, strict=True)):
            for position, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
                allowed = self._allowed(call, position)
                if (is_wrong := _gaps(actual, wanted) > allowed).any():
                    at = tuple(np.argwhere(is_wrong)[0].tolist())
                    return (
                        f"call {call} ({self.graph.styles[call]}), output {position}: "
                        f"{is_wrong.sum()} of {wanted.size} are wrong, such as {actual[at]} "
                        f"for {wanted[at]} ± {allowed[at]:.3g} at {at}"
                    )
        return None

    def _allowed(self, call, position):
        wanted = self.expected[call][position]
        moved = np.zeros(wanted.shape)
        for results in self._shaken:
            moved = np.maximum(moved, _gaps(results[call][position], wanted))
        is_open = np.isinf(moved)  # rounding decides whether these overflow
        moved[is_open] = 0
        sizes = np.abs(
            np.nan_to_num(wanted.astype(float), posinf=0, neginf=0) - self.zero(position)
        )
        if wanted.dtype.kind == "f":
            least = max(NODE_TOLERANCE * sizes.max(), _FLOAT.tiny)
        else:
            least = NODE_STEPS * self._rounds
        most = 2 * moved.max()
        if sizes.max() > moved.max():  # or else the output is nothing but rounding
            most = min(most, LARGEST_TOLERANCE * sizes.max())
        allowed = np.full(wanted.shape, max(least, most))
        if self.graph.arithmetic == "float32" and call >= self.graph.styles.index("outliers"):
            # An outlier excuses errors only where it reaches.
            ordinary = max(self._allowed(earlier, position).max() for earlier in (0, 1))
            is_clear = np.maximum(moved, NODE_TOLERANCE * sizes) <= ordinary
            allowed[is_clear] = np.minimum(allowed, 10 * ordinary)[is_clear]
        return np.where(is_open, np.inf, allowed)

    def zero(self, position):
        main = self.graph.model.subgraphs[0]
        quantization = main.tensors[main.outputs[position]].quantization
        return quantization.zero_points[0] if quantization else 0

    @cached_property
    def _rounds(self):
        return any(_rounds(g, node) for g in self.graph.model.subgraphs for node in g.nodes)

    def _run(self, model, path):
        if "non-finite" in self.graph.styles:
            model = _rewritten(model, _keep_infinity)
        return oracle.run_litert(write_model(_without_aliases(model)), self.graph.calls, path)


def _gaps(actual, wanted):
    """NaN equals NaN, and is infinitely far from anything else."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(actual.astype(float) - wanted)
    gaps[np.isnan(gaps)] = np.inf
    gaps[(actual == wanted) | ((actual != actual) & (wanted != wanted))] = 0
    return gaps


def _rounds(graph, node):
    if node.op in MOVERS or node.op in ("IF", "WHILE") or not node.outputs:
        return False
    result = graph.tensors[node.outputs[0]]
    is_float = result.type == "float32"
    return node.op not in CORRECTLY_ROUNDED if is_float else result.quantization is not None


def _rewritten(model, emit):
    """A copy in which `emit(builder, node)` has added what stands for each node."""
    copy = Model()
    for graph in model.subgraphs:
        b = Builder(copy)
        b.graph.tensors += graph.tensors
        b.graph.inputs, b.graph.outputs = graph.inputs, graph.outputs
        for node in graph.nodes:
            emit(b, node)
    return copy


def _without_aliases(model):
    """LiteRT's loops overwrite a body's input that moves to another place among its outputs."""
    copy = _rewritten(model, lambda b, node: b.graph.nodes.append(node))
    for graph in copy.subgraphs[1:]:
        outputs = list(graph.outputs)
        for position, index in enumerate(outputs):
            if index in graph.inputs and graph.inputs.index(index) != position:
                graph.tensors.append(graph.tensors[index])
                outputs[position] = len(graph.tensors) - 1
                options = make_options("ConcatenationOptions")
                graph.nodes.append(Node("CONCATENATION", (index,), (outputs[position],), options))
        graph.outputs = tuple(outputs)
    return copy


def _another(b, index, **changes):
    b.graph.tensors.append(replace(b.graph.tensors[index], **changes))
    return len(b.graph.tensors) - 1


def _keep_infinity(b, node):
    """The reference clamps it to the largest float, even where there is no activation."""
    if node.op not in _CLAMPED or b.graph.tensors[node.outputs[0]].type != "float32":
        b.graph.nodes.append(node)
        return
    result = _another(b, node.outputs[0])
    b.graph.nodes.append(replace(node, outputs=(result,)))
    for sign, restored in ((1, _another(b, result)), (-1, node.outputs[0])):
        is_clamped = _another(b, result, type="bool")
        b.node("EQUAL", [result, b.constant(sign * _FLOAT.max, "float32")], [is_clamped])
        b.node("SELECT_V2", [is_clamped, b.constant(sign * np.inf), result], [restored])
        result = restored


def _shaken(model, number):
    rng, direction = np.random.default_rng(number), {"up": 1, "down": -1}.get(_SHAKES[number])

    def shake(b, source, target, amount):
        tensor = b.graph.tensors[source]
        noise = np.full(tensor.shape, direction or rng.uniform(-1, 1, tensor.shape))
        if tensor.quantization:
            point = 1 if tensor.type == "uint8" else 0
            details = {"scale": tensor.quantization.scales, "zero_point": point}
            steps = b.constant(np.sign(noise) * NODE_STEPS + point, tensor.type, **details)
            b.node("ADD", [source, steps], [target], "AddOptions")
        else:
            factors = b.constant(1 + amount * noise, "float32")
            b.node("MUL", [source, factors], [target], "MulOptions")

    def emit(b, node):
        if not _rounds(b.graph, node):
            b.graph.nodes.append(node)
            return
        inputs, result = list(node.inputs), _another(b, node.outputs[0])
        position = 2 if node.op == "TRANSPOSE_CONV" else 0
        if b.graph.tensors[data := inputs[position]].type == "float32":
            # Where terms cancel, a sum's error follows them and not the result. A node that
            # quantizes them must be shaken enough to round them anew.
            is_hybrid = any(b.graph.tensors[other].quantization for other in inputs)
            inputs[position] = _another(b, data)
            shake(b, data, inputs[position], 2**-8 if is_hybrid else NODE_TOLERANCE)
        b.graph.nodes.append(replace(node, inputs=tuple(inputs), outputs=(result,)))
        shake(b, result, node.outputs[0], NODE_TOLERANCE)

    return _rewritten(model, emit)
