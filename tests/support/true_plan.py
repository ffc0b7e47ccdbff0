"""What a stock interpreter really runs where, read by a delegate that claims nothing."""

from ai_edge_litert.interpreter import Interpreter

from litelower.plugin import c_api


def true_plan(interpreter):
    """By subgraph, each entry as (the delegate's name, its nodes), or as (None, (node,))."""
    plans = {}

    @c_api.Callback
    def read(address):
        context, entries = c_api.Context.from_address(address), []
        for index in context.plan():
            node_at, registration_at = context.node_addresses(index)
            registration = c_api.Registration.from_address(registration_at)
            if registration.builtin_code != c_api.DELEGATE_OPCODE:
                entries.append((None, (index,)))
                continue
            handed = c_api.DelegateParams.from_address(
                c_api.NativeNode.from_address(node_at).builtin_data
            )
            name = registration.custom_name.decode()
            entries.append((name, c_api.read_ints(handed.nodes_to_replace)))
        plans[context.subgraph_index(interpreter.num_subgraphs())] = entries
        return c_api.OK

    native = c_api.NativeDelegate(prepare=c_api.pinned(read), flags=c_api.ALLOW_DYNAMIC_TENSORS)
    interpreter._interpreter.ModifyGraphWithDelegate(c_api.pinned(native))
    return plans


def stock_plan(content):
    """The plan with LiteRT's default XNNPACK delegate. Raises if LiteRT cannot allocate."""
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    return true_plan(interpreter)


def left_out(entries):
    return sorted(nodes[0] for name, nodes in entries if name is None)
