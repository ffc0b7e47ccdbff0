"""Faults in control flow, variables and recurrent layers."""

import numpy as np

import litelower
from support.faults import fault
from support.generators.control_flow import apply, branch, counted_loop, handle, initialise


def _if(b, condition, then, otherwise):
    indices = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    b.node("IF", [condition, b.input([2])], [b.output([2])], "IfOptions", **indices)


@fault("condition")
def if_with_two_conditions(b):
    _if(b, b.input([2], "bool"), *[branch(b, "NEG", [2], [2])] * 2)


@fault("subgraph-call")
def if_with_a_missing_branch(b):
    _if(b, b.input([], "bool"), branch(b, "NEG", [2], [2]), 7)


@fault("subgraph-call")
def if_calls_its_own_subgraph(b):
    _if(b, b.input([], "bool"), branch(b, "NEG", [2], [2]), 0)


@fault("subgraph-call")
def if_passes_too_few_arguments(b):
    _if(b, b.input([], "bool"), *[branch(b, "ADD", [2], [2], [2])] * 2)


@fault("condition")
def while_condition_is_a_float(b):
    index = branch(b, "NEG", [], [])
    indices = {"cond_subgraph_index": index, "body_subgraph_index": index}
    b.node("WHILE", [b.input([])], [b.output([])], "WhileOptions", **indices)


@fault("subgraph-call")
def while_body_changes_a_type(b):
    def body(b, counter, value):
        return [apply(b, "CAST", [value], [2], "int32")]

    counted_loop(b, b.constant(3), [(b.input([2]), [2], "float32")], body)


@fault("reshape-target", node=1, subgraph=2)
def while_body_does_not_fit_its_argument(b):
    def body(b, counter, value):
        return [apply(b, "RESHAPE", [value, b.constant([2])], [2])]

    results = counted_loop(b, b.constant(3), [(b.input([3]), [-1], "float32")], body)
    b.node("ADD", [*results, b.input([3])], [b.output([3])])


@fault("variable-access", node=1)
def variable_is_read_before_it_is_assigned(b):
    b.node("READ_VARIABLE", [handle(b, "v")], [b.output([2])])
    litelower.load(b.build(), ["numpy"])()


@fault("output-shape", node=2)
def variable_is_read_with_another_shape(b):
    initialise(b, v=np.zeros(3, np.float32))
    b.node("READ_VARIABLE", [handle(b, "v")], [b.output([2])])


def _rnn(b, recurrent=(4, 4), variable=True):
    weights = [b.constant(np.ones(shape, np.float32)) for shape in ((4, 3), recurrent, 4)]
    inputs = [b.input([1, 3]), *weights, b.tensor([1, 4], variable=variable)]
    if not variable:
        b.graph.inputs += (inputs[-1],)
    b.node("RNN", inputs, [b.output([1, 4])], "RNNOptions")


@fault("recurrent-layer")
def rnn_recurrent_weights_do_not_fit(b):
    _rnn(b, recurrent=(4, 5))


@fault("recurrent-layer")
def rnn_state_is_not_variable(b):
    _rnn(b, variable=False)


@fault("recurrent-layer")
def svdf_rank_is_zero(b):
    weights = [b.constant(np.ones(shape, np.float32)) for shape in ((4, 3), (4, 2))]
    inputs = [b.input([1, 3]), *weights, None, b.tensor([1, 8], variable=True)]
    b.node("SVDF", inputs, [b.output([1, 4])], "SVDFOptions", rank=0)


def _integer_lstm(b, *, without=(), cell_scale=2**-11, intermediates=5):
    def weights(shape, type="int8"):
        return [b.constant(np.ones(shape), type, scale=0.01) for _ in range(4)]

    inputs = [b.input([1, 3], "int8", scale=0.1), *weights((2, 3)), *weights((2, 2))]
    inputs += [None] * 3 + weights(2, "int32") + [None] * 2
    inputs += [b.tensor([1, 2], "int8", scale=0.01, variable=True)]
    inputs += [b.tensor([1, 2], "int16", scale=cell_scale, variable=True)]
    b.node(
        "LSTM",
        [None if position in without else tensor for position, tensor in enumerate(inputs)],
        [b.output([1, 2], "int8", scale=0.01)],
        "LSTMOptions",
        intermediates=[b.tensor([0], "int8", scale=0.01) for _ in range(intermediates)],
        fused_activation_function="TANH",
    )


@fault("recurrent-layer")
def lstm_has_half_an_input_gate(b):
    _integer_lstm(b, without=[1])


@fault("operand-count")
def lstm_lacks_its_forget_bias(b):
    _integer_lstm(b, without=[13])


@fault("operand-count")
def lstm_lacks_its_intermediates(b):
    _integer_lstm(b, intermediates=0)


@fault("quantization")
def lstm_cell_scale_is_no_power_of_two(b):
    _integer_lstm(b, cell_scale=0.001)


@fault("unsupported-type")
def lstm_with_8_bit_gates(b):
    _integer_lstm(b, intermediates=12)
