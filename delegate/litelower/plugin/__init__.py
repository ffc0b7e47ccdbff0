"""`Delegate`: litelower as a plug-in for a stock interpreter, in pure ctypes."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import c_void_p
from itertools import count

from litelower.delegation_log import log
from litelower.executor import Executor
from litelower.plan import Plan, Resizes
from litelower.plugin import c_api
from litelower.plugin.claims import claimed_nodes, describe_claims
from litelower.plugin.identity import UnknownHostError, identify
from litelower.plugin.kernel import Kernel
from litelower.report import Report
from litelower_models.graph import Shape
from litelower_models.reader import ModelSource, read_model
from litelower_models.writer import write_model

_KERNEL_NAME = b"litelower"  # the host keeps the pointer
_USER_DATA = c_api.Node.user_data.offset


class Delegate:
    """For `experimental_delegates` of an Interpreter that is given the same model.

    Raises ModelError for an ill-formed model. It uses the interpreter's `num_threads`.
    """

    def __init__(
        self,
        model: ModelSource,
        backends: Sequence[str] | None = None,
        *,
        precision: str = "float32",
    ) -> None:
        self._plugin = _Plugin(model, backends, precision)
        self._pointer = c_api.pinned_delegate(self._plugin.on_attach)
        # The callbacks refer to the plug-in, so its kernels would linger until the next collection.
        weakref.finalize(self, self._plugin.release).atexit = False

    @property
    def report(self) -> Report:
        """Where each node runs, at the input sizes that were last allocated."""
        return describe_claims(self._plugin.latest, self._plugin.claims)

    def _get_native_delegate_pointer(self) -> int:
        return self._pointer


class _Site:
    """One subgraph of one host interpreter."""

    def __init__(self, context: c_api.Context, subgraph: int, read_by_host: set[int]) -> None:
        self.context, self.subgraph, self.read_by_host = context, subgraph, read_by_host
        self.kernels: list[int] = []
        self.shapes: dict[int, Shape] | None = None
        self.executor: Executor | None = None


class _Plugin:
    def __init__(self, source: ModelSource, backends: Sequence[str] | None, precision: str) -> None:
        model = read_model(source)
        self._model = read_model(write_model(model)) if model.source is None else model
        self._backends, self._precision = backends, precision
        self._declared = self.latest = self._plan({})
        self.claims = claimed_nodes(self._declared)
        self._sites: dict[int, _Site] = {}  # by context address
        self._kernels: dict[int, Kernel] = {}  # by the number in the host node's `user_data`
        self._numbers = count(1)
        self.on_attach = c_api.PrepareDelegate(_guarded(self._attach))
        # `free` stays null, as the host may be destroyed after Python has shut down.
        self._registration = c_api.Registration(
            init=c_api.InitKernel(self._init),
            prepare=c_api.KernelStep(_guarded(self._prepare)),
            invoke=c_api.KernelStep(_invoker(self._kernels)),
            custom_name=_KERNEL_NAME,
            version=1,
        )

    def release(self) -> None:
        for address in list(self._sites):
            self._forget(address)

    def _plan(self, resizes: Resizes) -> Plan:
        plan = Plan(self._model, self._backends, resizes, has_own_host=False, will_run=True)
        plan.raise_for_errors()
        return plan

    def _forget(self, address: int) -> None:
        if site := self._sites.pop(address, None):
            for number in site.kernels:
                del self._kernels[number]
            if site.executor:
                site.executor.release()

    def _attach(self, address: int, delegate: int) -> None:
        subgraph = identify(address, self._model)
        context, graph = c_api.Context.from_address(address), self._model.subgraphs[subgraph]
        nodes = set(self.claims.get(subgraph, ())).intersection(context.plan())
        if not nodes:
            return
        read_by_host = set(graph.outputs).union(
            *(node.inputs for index, node in enumerate(graph.nodes) if index not in nodes)
        )
        self._forget(address)  # an interpreter that is gone, or one that undid its delegates
        self._sites[address] = _Site(context, subgraph, read_by_host)
        context.claim(sorted(nodes), self._registration, delegate)

    def _init(self, address: int, parameters: int, length: int) -> int:
        try:
            site, handed = self._sites[address], c_api.DelegateParams.from_address(parameters)
            nodes, outputs = map(c_api.read_ints, (handed.nodes_to_replace, handed.output_tensors))
            number = next(self._numbers)
            self._kernels[number] = Kernel(site.context, nodes, outputs)
            site.kernels.append(number)
        except BaseException:
            log.exception("the Delegate could not make a kernel")
            return 0  # which fails in `prepare`
        return number

    def _prepare(self, address: int, node: int) -> None:
        site = self._sites[address]
        context, graph = site.context, self._model.subgraphs[site.subgraph]
        shapes = {index: context.shape(index) for index in graph.inputs}
        if site.executor is None or shapes != site.shapes:
            is_declared = all(shape == graph.tensors[i].shape for i, shape in shapes.items())
            self.latest = self._declared if is_declared else self._plan({site.subgraph: shapes})
            if site.executor:
                site.executor.release()
            threads = max(context.recommended_num_threads, 1)
            site.executor, site.shapes = Executor(self.latest, threads, self._precision), shapes
        kernel = self._kernels[c_api.Node.from_address(node).user_data]
        kernel.prepare(site.executor, site.executor.plan.entries[site.subgraph], site.read_by_host)


def _fail(address: int, error: BaseException) -> int:
    if isinstance(error, UnknownHostError):
        # The host's own error would have no text, and the context cannot carry ours.
        with suppress(RuntimeWarning):  # where warnings are errors
            warnings.warn(f"litelower: {error}", RuntimeWarning, stacklevel=2)
    else:
        c_api.Context.from_address(address).report(f"litelower: {str(error) or repr(error)}\n")
    return c_api.ERROR


def _guarded(callback: Callable[[int, int], None]) -> Callable[[int, int], int]:
    """An exception that left a callback would give the host any status, even success."""

    def guarded(address: int, argument: int) -> int:
        try:
            callback(address, argument)
        except BaseException as error:
            return _fail(address, error)
        return c_api.OK

    return guarded


def _invoker(kernels: dict[int, Kernel]) -> Callable[[int, int], int]:
    pointer_at = c_void_p.from_address

    def invoke(address: int, node: int) -> int:
        try:
            kernels[pointer_at(node + _USER_DATA).value or 0].run()
        except BaseException as error:
            return _fail(address, error)
        return 0

    return invoke
