"""A replacement for LiteRT's and tflite_runtime's `interpreter` module."""

from __future__ import annotations

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType, load_delegate
from ai_edge_litert.metrics_portable import TFLiteMetrics
from numpy.typing import ArrayLike

from litelower.planning.log import log
from litelower.planning.plan import Plan, check_signature_names
from litelower.planning.registry import Backends, make_backends
from litelower.planning.report import Report, describe
from litelower.plugin import Delegate, TrailingDelegate
from litelower.runtime.allocation import Allocation, Views, reader
from litelower.runtime.arguments import conform, in_litert_words
from litelower.runtime.binding import is_bindable
from litelower.runtime.sizes import ResizableModel
from litelower.runtime.tensor_details import node_details, tensor_details
from litelower.runtime.trial import settle_default_order
from litelower_lowering.backends.base import Refusal
from litelower_lowering.ir.values import Value, declare
from litelower_lowering.litert import stock
from litelower_models.diagnostics import Fault, ModelError, brackets, printable
from litelower_models.format.reader import is_bundle, read_model
from litelower_models.format.writer import file_content
from litelower_models.graph import Array, Model, Shape

__all__ = [
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]

_HOW_TO_RESIZE = "call resize_tensor_input() and allocate_tensors() to run at that size"
# Errors begin with LiteRT's own words wherever it has some, as programs match on them.
_VIEW_HELD = (
    "There is at least 1 reference to internal data in the interpreter: a view from tensor(), "
    "which would go out of date. Drop the view, and keep only the function that tensor() returns"
)
_NOT_READY = {
    RuntimeError: "Invoke called on model that is not ready. Run allocate_tensors() first",
    ValueError: "Tensor data is null. Run allocate_tensors() first",
}


class InterpreterError(ModelError, RuntimeError):
    """A ModelError where LiteRT raises RuntimeError, so that handlers for either catch it."""


@contextmanager
def as_runtime_error() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise InterpreterError(error.diagnostics) from None


class Interpreter:
    """LiteRT's Interpreter on litelower's back ends. Like that one, it serves one thread at a time.

    The `experimental_*` switches that tune LiteRT's own delegate are accepted and have no effect.
    """

    # The main graph's allocation, laid out for the three methods that are called in a loop.
    _ports: dict[int, tuple[Array, np.dtype[Any], Shape]]
    _readers: dict[int, Callable[[], Any]]
    _invoke: Callable[[], object]

    _custom_op_registerers: Sequence[Any] = ()

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: Enum = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
        *,
        backends: Backends | None = None,
        fallback: bool = True,
        precision: str = "float32",
    ) -> None:
        if not isinstance(num_threads, int | None):
            raise ValueError(f"type of num_threads should be int, not {num_threads!r}")
        if num_threads is not None and num_threads < 1:
            raise ValueError(f"num_threads should >= 1, not {num_threads}")
        by_resolver = backends_for(experimental_op_resolver_type)
        self._model = _read(model_path, model_content)
        self._backends = by_resolver if backends is None else backends
        delegates = [d for d in experimental_delegates or () if not isinstance(d, Delegate)]
        if delegates or self._custom_op_registerers:
            if is_bundle(model_path or model_content or b""):
                model_path, model_content = None, file_content(self._model)
            # A registerer may replace any kernel, and a partition hides its intermediates.
            if backends is None and (
                self._custom_op_registerers or experimental_preserve_all_tensors
            ):
                self._backends = []
            with as_runtime_error():
                if not fallback:
                    Plan(self._model, self._backends, fallback=False).raise_if_nothing_runs()
                delegates.append(TrailingDelegate(self._model, self._backends, precision=precision))
            subclass = () if type(self) is Interpreter else (type(self),)
            self.__class__ = type(type(self).__name__, (*subclass, _OnStock), {})
            _OnStock.__init__(
                self, model_path, model_content, delegates, num_threads,
                stock.module().OpResolverType[experimental_op_resolver_type.name],
                experimental_preserve_all_tensors, experimental_disable_delegate_clustering,
                experimental_default_delegate_latest_features,
                experimental_compress_quantization_zero_points,
                experimental_disable_delegate_node_fusion,
                experimental_force_delegate_node_profiling,
            )  # fmt: skip
            return
        settle_default_order(self._backends)
        self._sizes = ResizableModel(
            self._model,
            self._backends,
            num_threads,
            precision,
            fallback=fallback,
            preserve_all=experimental_preserve_all_tensors,
        )
        self._preserves_all = experimental_preserve_all_tensors
        self._compress_zero_points = experimental_compress_quantization_zero_points
        self._allocations: dict[int, Allocation] = {}  # those in use, by subgraph
        self._has_allocated = False
        self._stale_inputs: dict[int, dict[int, Array]] = {}
        self._hints: dict[int, Shape] = {}  # computed tensors' sizes, as set until the allocation
        self._views = Views()
        self._discard_allocations()
        TFLiteMetrics().increase_counter_interpreter_creation()  # LiteRT's hook, empty by default
        # A model whose sizes are open may be right only once the user has set them.
        if not self._sizes.sized().may_need_resizing():
            with as_runtime_error():
                self._sizes.started()

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy `value` into an input or a variable tensor."""
        try:
            buffer, dtype, shape = self._ports[tensor_index]
            if (value.dtype is dtype or value.dtype == dtype) and value.shape == shape:
                buffer[...] = value
                return
        except (KeyError, AttributeError):
            pass
        self._set(tensor_index, value, 0)

    def invoke(self) -> None:
        try:
            self._invoke()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of the tensor."""
        if not subgraph_index and (read := self._readers.get(tensor_index)) is not None:
            return read()
        return reader(self._array(tensor_index, subgraph_index))()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that returns the tensor's memory. `invoke` keeps it current, or raises."""
        return lambda: self._view(tensor_index)

    def allocate_tensors(self) -> None:
        """Validate the model for the current input sizes, and compile it."""
        if self._views.are_held():
            self._outdate_views()
            raise RuntimeError(_VIEW_HELD)
        self._allocate(0)

    def resize_tensor_input(
        self, input_index: int, tensor_size: ArrayLike, strict: bool = False
    ) -> None:
        """Give an input another shape. With `strict`, only its open dimensions may change."""
        sizes = np.array(tensor_size, np.int32)
        if sizes.ndim != 1:
            raise ValueError(f"Shape should be 1D instead of {sizes.ndim}.")
        if self._views.are_held():
            raise RuntimeError(_VIEW_HELD)
        self._resize(operator.index(input_index), tuple(sizes.tolist()), 0, strict)

    def reset_all_variables(self) -> None:
        """Zero the variable tensors. As in LiteRT, resource variables keep their values."""
        if self._sizes.runtime:
            self._sizes.runtime.reset_variable_tensors()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(i, 0) for i in self._model.subgraphs[0].inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(i, 0) for i in self._model.subgraphs[0].outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        self._check_subgraph(subgraph_index)
        count = len(self._model.subgraphs[subgraph_index].tensors)
        return [self._get_tensor_details(index, subgraph_index) for index in range(count)]

    def num_subgraphs(self) -> int:
        return len(self._model.subgraphs)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {side: list(names) for side, names in sides.items()}
            for key, sides in self._get_full_signature_list().items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._get_full_signature_list())
        if signature_key is None and len(keys) != 1:
            raise ValueError(
                f"SignatureDef signature_key is None and model has {len(keys)} Signatures. "
                f"None is only allowed when the model has 1 SignatureDef; it has {keys}"
            )
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compress_zero_points

    @property
    def report(self) -> Report:
        """Where each node runs at the current input sizes."""
        return describe(self._sizes.sized().plan)

    # Private in LiteRT too, but its tools and many programs call these five.

    def _safe_to_run(self) -> bool:
        return not self._views.are_held()

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return list(map(self._get_op_details, range(len(self._model.subgraphs[0].nodes))))

    def _get_op_details(self, op_index: int) -> dict[str, Any]:
        graph = self._model.subgraphs[0]
        if not 0 <= op_index < len(graph.nodes):
            raise ValueError(f"Invalid node index {op_index}: there are {len(graph.nodes)} nodes")
        return node_details(graph, int(op_index))

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            signature.key: {
                "inputs": dict(sorted(signature.inputs.items())),
                "outputs": dict(sorted(signature.outputs.items())),
            }
            for signature in self._model.signatures
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        index = self._checked(tensor_index, subgraph_index)
        graph, allocation = (
            self._model.subgraphs[subgraph_index],
            self._allocations.get(subgraph_index),
        )
        hints = {} if subgraph_index else self._hints
        shape = allocation.shape(index) if allocation else hints.get(index)
        if shape is None:
            shape = self._sizes.shape(subgraph_index, index)
        return tensor_details(graph, index, shape, compress_zero_points=self._compress_zero_points)

    def _allocate(self, subgraph: int) -> Allocation:
        if subgraph in self._allocations:
            return self._allocations[subgraph]
        with as_runtime_error():
            sized, executor = self._sizes.started()
            allocation: Allocation = sized.ready.get(subgraph) or Allocation(executor, subgraph)
        sized.ready[subgraph] = self._allocations[subgraph] = allocation
        if self._preserves_all:
            allocation.settle()
        for index, earlier in self._stale_inputs.pop(subgraph, {}).items():
            if earlier.shape == allocation.inputs[index].shape:
                allocation.inputs[index][...] = earlier
            else:  # as in LiteRT, a resize restarts recurrent state
                self.reset_all_variables()
        if subgraph == 0:
            self._hints, self._has_allocated = {}, True
            if not allocation.runs_directly:
                self._lay_out(allocation)
        return allocation

    def _lay_out(self, allocation: Allocation) -> None:
        self._readers = allocation.readers
        self._ports = {
            index: (array, array.dtype, array.shape)
            for index, array in allocation.inputs.items()
            if not array.dtype.hasobject
        }

    def _resize(self, index: int, shape: Shape, subgraph: int, strict: bool = False) -> None:
        graph = self._model.subgraphs[subgraph]
        if not 0 <= index < len(graph.tensors):
            raise RuntimeError(
                f"tensor {index} does not exist; the inputs are {list(graph.inputs)}"
            )
        tensor = graph.tensors[index]
        is_given = index in graph.inputs or tensor.is_variable
        if is_given:
            current = self._sizes.shape(subgraph, index)
        else:
            current = tuple(self._get_tensor_details(index, subgraph)["shape"])
        pattern = tensor.shape_signature or current
        problem = f'cannot resize tensor {index} "{tensor.name}" to {brackets(shape)}'
        if any(size < 0 for size in shape):
            raise RuntimeError(f"{problem}: a size is negative")
        if strict and (
            len(shape) != len(pattern)
            or any(fixed not in (-1, size) for fixed, size in zip(pattern, shape, strict=True))
        ):
            raise RuntimeError(
                "ResizeInputTensorStrict only allows mutating unknown dimensions identified by -1: "
                f"{problem}, as its sizes are {brackets(pattern)}"
            )
        if shape == current:
            return
        if is_given:
            self._sizes.resize(subgraph, index, shape)
        elif tensor.data is not None:
            raise RuntimeError(f"Attempting to resize a fixed-size tensor: {problem}")
        else:  # as in LiteRT, the node that computes it has the last word
            self._hints[index] = shape
        self._has_allocated &= subgraph != 0
        self._discard_allocations()

    def _discard_allocations(self) -> None:
        for subgraph, old in self._allocations.items():
            self._stale_inputs[subgraph] = old.latest_inputs()
            old.forget_last_call()
        self._allocations = {}
        self._ports = {}
        self._readers = {}
        self._outdate_views()

    def _outdate_views(self) -> None:
        self._views.outdate()
        # A bound method here would keep the interpreter and its threads until the next collection.
        this = weakref.proxy(self)
        self._invoke = lambda: this._check_and_invoke()

    def _check_and_invoke(self) -> None:
        """Later calls go straight to the allocation."""
        if self._views.are_outdated():
            raise RuntimeError(_VIEW_HELD)
        self._invoke = self._allocated(0, RuntimeError).invoke
        self._invoke()

    def _view(self, tensor_index: int) -> Array:
        array = self._array(tensor_index, 0)
        if not array.flags.writeable:
            return array.view()
        view = self._views.lend(array)
        if self._allocations[0].may_move(tensor_index):
            self._outdate_views()
        return view

    def _allocated(self, subgraph: int, error: type[Exception]) -> Allocation:
        if subgraph not in self._allocations and (subgraph or not self._has_allocated):
            raise error(_NOT_READY[error])
        allocation = self._allocate(subgraph)  # resizing one signature leaves the main graph usable
        if allocation.runs_directly:
            allocation.settle()
            if subgraph == 0:
                self._lay_out(allocation)
        return allocation

    def _array(self, tensor_index: int, subgraph: int) -> Array:
        index = self._checked(tensor_index, subgraph)
        graph = self._model.subgraphs[subgraph]
        if (data := graph.tensors[index].data) is not None and index not in graph.inputs:
            try:
                constant = declare(subgraph, index, graph.tensors)
            except Fault as fault:
                raise ModelError([fault.diagnostic]) from None
            if constant.tensor.sparsity:  # LiteRT gives the stored elements
                stored = np.frombuffer(data, constant.dtype)
                return np.broadcast_to(stored, stored.shape)
            if constant.is_constant:
                return np.broadcast_to(constant.array, constant.shape)  # which is read-only
        array = self._allocated(subgraph, ValueError).array(index)
        if array is None:
            raise ValueError(
                f"Tensor data is null: tensor {index} exists only while the model runs. "
                "Pass experimental_preserve_all_tensors=True to keep it"
            )
        return array

    def _set(self, tensor_index: int, given: ArrayLike, subgraph: int) -> None:
        index = self._checked(tensor_index, subgraph)
        if subgraph == 0 and not self._has_allocated:
            raise ValueError(
                "Cannot set tensor: Tensor is unallocated. Try calling allocate_tensors() first"
            )
        buffer = self._array(index, subgraph)
        if not buffer.flags.writeable:
            raise ValueError(f"Cannot set tensor: tensor {index} is a constant")
        buffer[...] = _conform(given, self._allocations[subgraph].graph.values[index])

    def _check_subgraph(self, subgraph: int) -> None:
        if subgraph not in range(count := len(self._model.subgraphs)):
            raise ValueError(
                f"Invalid subgraph index {subgraph} exceeds max subgraph index {count}: "
                "subgraph_index is out of range"
            )

    def _checked(self, tensor_index: int, subgraph: int) -> int:
        self._check_subgraph(subgraph)
        index, count = operator.index(tensor_index), len(self._model.subgraphs[subgraph].tensors)
        if not 0 <= index < count:
            raise ValueError(f"Invalid tensor index {index} exceeds max tensor index {count}")
        return index


class InterpreterWithCustomOps(Interpreter):
    """Each registerer adds native kernels to a stock interpreter, which then runs the model."""

    def __init__(self, custom_op_registerers: Sequence[Any] | None = None, **kwargs: Any) -> None:
        self._custom_op_registerers = custom_op_registerers or []
        super().__init__(**kwargs)


class _OnStock(stock.module().Interpreter, Interpreter):  # type: ignore[misc]
    """What an Interpreter becomes when it is given native code, which only LiteRT's can host."""

    @property
    def report(self) -> Report:
        ours: Delegate = self._delegates[-1]
        return ours.report


class SignatureRunner:
    """Runs one signature on arrays by name. Its inputs are resized to the arrays given."""

    def __new__(
        cls, interpreter: Interpreter | None = None, signature_key: str | None = None
    ) -> Any:
        if isinstance(interpreter, _OnStock):
            return stock.module().SignatureRunner(interpreter, signature_key)
        return super().__new__(cls)

    def __init__(
        self, interpreter: Interpreter | None = None, signature_key: str | None = None
    ) -> None:
        if interpreter is None or not signature_key:
            raise ValueError(f"None {'signature_key' if interpreter else 'interpreter'} provided.")
        signatures = {signature.key: signature for signature in interpreter._model.signatures}
        if signature_key not in signatures:
            raise ValueError(
                f'Invalid signature_key provided: "{signature_key}". '
                f"The model has {list(signatures)}."
            )
        signature = signatures[signature_key]
        self._interpreter, self._subgraph = interpreter, signature.subgraph
        self._faults = check_signature_names(interpreter._model, signature)
        self._inputs = dict(sorted(signature.inputs.items()))
        self._outputs = dict(sorted(signature.outputs.items()))
        self._names = {index: name for name, index in self._inputs.items()}

    def __call__(self, /, **arrays: Any) -> dict[str, Any]:
        interpreter, subgraph = self._interpreter, self._subgraph
        if self._faults or arrays.keys() != self._inputs.keys():
            raise self._refusal(list(arrays))
        allocation = interpreter._allocations.get(subgraph)
        for name, array in arrays.items():
            index, shape = self._inputs[name], np.shape(array)
            if allocation is None or allocation.inputs[index].shape != shape:
                interpreter._resize(index, shape, subgraph)
        allocation = interpreter._allocate(subgraph)
        try:
            if allocation.runs_directly:
                return self._run_directly(allocation, arrays)
            for name, array in arrays.items():
                buffer = allocation.inputs[self._inputs[name]]
                dtype = getattr(array, "dtype", None)
                if dtype is not None and dtype == buffer.dtype and not buffer.dtype.hasobject:
                    buffer[...] = array
                else:
                    interpreter._set(self._inputs[name], array, subgraph)
            allocation.invoke()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None
        readers = allocation.readers
        return {
            name: readers[index]() if readers else interpreter.get_tensor(index, subgraph)
            for name, index in self._outputs.items()
        }

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._inputs)

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return self._details(self._outputs)

    def _run_directly(self, allocation: Allocation, arrays: dict[str, Any]) -> dict[str, Any]:
        inputs = []
        for index, port in allocation.inputs.items():
            array = arrays[self._names[index]] if index in self._names else port
            fits = is_bindable(array, port)
            inputs.append(array if fits else _conform(array, allocation.graph.values[index]))
        outputs = zip(allocation.graph.outputs, allocation.run_directly(inputs), strict=True)
        results = {value.index: array if array.ndim else array[()] for value, array in outputs}
        named = {name: results[index] for name, index in self._outputs.items()}
        if len(set(self._outputs.values())) < len(named):  # two names must not share memory
            return {name: array.copy() for name, array in named.items()}
        return named

    def _refusal(self, given: list[str]) -> Exception:
        if self._faults:
            return InterpreterError(self._faults)
        if len(given) == len(self._inputs):
            stray = next(name for name in given if name not in self._inputs)
            problem = f"Invalid Input name ({stray}) for SignatureDef"
        else:
            problem = (
                "Invalid number of inputs provided for running a SignatureDef, "
                f"expected {len(self._inputs)} vs provided {len(given)}"
            )
        return ValueError(f"{problem}: it takes the inputs {list(self._inputs)}, but got {given}")

    def _details(self, tensors: dict[str, int]) -> dict[str, dict[str, Any]]:
        details = self._interpreter._get_tensor_details
        return {name: details(index, self._subgraph) for name, index in tensors.items()}


def _conform(given: ArrayLike, value: Value) -> Array:
    try:
        return conform(given, value, f'input {value.index} "{value.tensor.name}"', _HOW_TO_RESIZE)
    except ValueError as error:
        raise ValueError(f"Cannot set tensor: {in_litert_words(given, value)}\n{error}") from None


def _read(path: str | os.PathLike[str] | None, content: bytes | None) -> Model:
    if path and content:
        raise ValueError("Can't both provide `model_path` and `model_content`")
    source = path or content
    if source is None:
        raise ValueError("`model_path` or `model_content` must be specified.")
    if path:
        log.info("model %s", printable(os.fsdecode(path)))
    try:
        return read_model(os.fsdecode(path) if path else source)
    except OSError as error:
        raise ValueError(f"Could not open '{path}': {error.strerror}") from error
    except ModelError as error:
        first, *others = error.diagnostics
        message = f"The model is not a valid Flatbuffer buffer: {first.message}"
        raise ModelError([replace(first, message=message), *others]) from None


def backends_for(resolver: Enum) -> Backends | None:
    """Each package has its own OpResolverType, so its members go by name."""
    name = getattr(resolver, "name", None)
    if name not in OpResolverType.__members__:
        raise ValueError(f"Unrecognized passed in op resolver type: {resolver}")
    if name == "BUILTIN_WITHOUT_DEFAULT_DELEGATES":
        settle_default_order(None)
        usable = (b for b in make_backends(None).values() if not isinstance(b.standing(), Refusal))
        return [backend.name for backend in usable if backend.name != "xnnpack"]
    return ["numpy"] if name == "BUILTIN_REF" else None
