"""`Delegate`: litelower as a plug-in for a stock interpreter, in pure ctypes."""

from __future__ import annotations

import threading
import weakref

from litelower.planning.plan import Plan
from litelower.planning.registry import Backends
from litelower.planning.report import Report
from litelower.plugin import c_api
from litelower.plugin.callbacks import callback
from litelower.plugin.claims import claimed_nodes, describe_claims
from litelower.plugin.identity import identify
from litelower.plugin.kernel import NodeGroup
from litelower.runtime.executor import Executor
from litelower.runtime.trial import settle_default_order
from litelower_lowering.analysis.entries import Resizes
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.format.writer import write_model
from litelower_models.graph import Shape

_KERNEL_NAME = b"litelower"  # the host keeps the pointer


class Delegate:
    """For `experimental_delegates` of an Interpreter that is given the same model.

    Raises ModelError if none of the model's signatures can run. It uses the interpreter's
    `num_threads`.
    """

    def __init__(
        self,
        model: ModelSource,
        backends: Backends | None = None,
        *,
        precision: str = "float32",
    ) -> None:
        parsed = read_model(model)
        self._model = read_model(write_model(parsed)) if parsed.source is None else parsed
        self._backends, self._precision = backends, precision
        settle_default_order(backends)
        self._declared = self._latest = self._plan({})
        self._check(self._declared)
        self._claims = claimed_nodes(self._declared)
        self._preempted: set[tuple[int, int]] = set()  # by a delegate that came before this one
        self._sites: dict[int, _Site] = {}  # by context address
        self._pointers: dict[int, int] = {}  # by thread, as a callback serves one at a time

    @property
    def report(self) -> Report:
        """Where each node runs, at the input sizes that were last allocated."""
        return describe_claims(self._latest, self._claims, self._preempted)

    def _get_native_delegate_pointer(self) -> int:
        if (thread := threading.get_ident()) not in self._pointers:
            native = c_api.NativeDelegate(flags=c_api.ALLOW_DYNAMIC_TENSORS)
            address = self._pointers[thread] = c_api.pinned(native)
            native.prepare = callback(self, lambda this, context: this._attach(context, address))
        return self._pointers[thread]

    def _check(self, plan: Plan) -> None:
        plan.raise_if_nothing_runs()

    def _plan(self, resizes: Resizes) -> Plan:
        return Plan(self._model, self._backends, resizes, has_own_host=False)

    def _attach(self, address: int, delegate: int) -> None:
        subgraph = identify(address, self._model)
        if subgraph not in self._claims:
            return
        context, graph = c_api.Context.from_address(address), self._model.subgraphs[subgraph]
        waiting = set(context.plan())
        left = waiting.intersection(range(len(graph.nodes)))
        self._preempted |= {(subgraph, i) for i in range(len(graph.nodes)) if i not in left}
        nodes = left.intersection(self._claims[subgraph])
        if errors := self._declared.errors(subgraph):
            # The host must not run ill-formed nodes. Those of another delegate are its business.
            is_excused = all((error.subgraph, error.node) in self._preempted for error in errors)
            nodes = set() if is_excused else left
        if not nodes:
            return
        read_by_host = set(graph.outputs).union(
            *(node.inputs for index, node in enumerate(graph.nodes) if index not in nodes)
        )
        # This replaces the site of an interpreter that is gone, or that undid its delegates.
        site = self._sites[address] = _Site(self, context, subgraph, read_by_host)
        # `free` stays null, as the host may be destroyed after Python has shut down.
        context.claim(
            sorted(nodes), c_api.Registration(custom_name=_KERNEL_NAME, version=1), delegate
        )
        for index in set(context.plan()) - waiting:
            site.serve(*context.node_addresses(index), is_faulty=bool(errors))


class TrailingDelegate(Delegate):
    """Comes after the user's own delegates, which may run nodes that we would refuse."""

    def _check(self, plan: Plan) -> None:
        pass


class _Site:
    """One subgraph of one host interpreter."""

    def __init__(
        self, delegate: Delegate, context: c_api.Context, subgraph: int, read_by_host: set[int]
    ) -> None:
        self._delegate = weakref.proxy(delegate)  # a cycle would keep compiled code until collected
        self._context, self._subgraph, self._read_by_host = context, subgraph, read_by_host
        self._groups: list[NodeGroup] = []
        self._shapes: dict[int, Shape] | None = None
        self._executor: Executor | None = None

    def __del__(self) -> None:
        if self._executor:
            self._executor.release()

    def serve(self, node_at: int, registration_at: int, *, is_faulty: bool) -> None:
        """Give callbacks of its own to a node that the host made of some that we claimed."""
        registration = c_api.Registration.from_address(registration_at)
        context, position = self._context, len(self._groups)
        if is_faulty:  # failing in `prepare` would fail the other signatures too
            registration.invoke = callback(self, lambda site, _: site._fail(), context.address)
            return
        handed = c_api.DelegateParams.from_address(
            c_api.NativeNode.from_address(node_at).builtin_data
        )
        nodes, outputs = map(c_api.read_ints, (handed.nodes_to_replace, handed.output_tensors))
        self._groups.append(group := NodeGroup(context, nodes, outputs))
        registration.prepare = callback(
            self, lambda site, _: site._prepare(position), context.address
        )
        registration.invoke = callback(group, lambda group, _: group.run(), context.address)

    def _fail(self) -> None:
        self._delegate._declared.raise_for_errors(self._subgraph)

    def _prepare(self, position: int) -> None:
        delegate, context, subgraph = self._delegate, self._context, self._subgraph
        graph = delegate._model.subgraphs[subgraph]
        variables = (index for index, tensor in enumerate(graph.tensors) if tensor.is_variable)
        shapes = {index: context.shape(index) for index in (*graph.inputs, *variables)}
        if self._executor is None or shapes != self._shapes:
            is_declared = all(shape == graph.tensors[i].shape for i, shape in shapes.items())
            plan = delegate._declared if is_declared else delegate._plan({subgraph: shapes})
            plan.raise_for_errors(subgraph)
            if self._executor:
                self._executor.release()
            threads = max(context.recommended_num_threads, 1)
            self._executor, self._shapes = Executor(plan, threads, delegate._precision), shapes
            delegate._latest = plan
        entry = self._executor.plan.entries[subgraph]
        self._groups[position].prepare(self._executor, entry, self._read_by_host)
