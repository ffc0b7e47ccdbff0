"""A replacement for LiteRT's and tflite_runtime's `interpreter` module."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import OpResolverType, load_delegate
from ai_edge_litert.metrics_portable import TFLiteMetrics
from numpy.typing import ArrayLike

from litelower.planning.log import log
from litelower.planning.plan import Plan, check_signature_names
from litelower.planning.registry import Backends
from litelower.planning.report import Report, describe
from litelower.plugin import Delegate, TrailingDelegate
from litelower.runtime.allocation import Allocation, reader
from litelower.runtime.binding import is_bindable
from litelower.runtime.drop_in import (
    InterpreterError,
    as_runtime_error,
    backends_for,
    refuse_to_pickle,
)
from litelower.runtime.sizes import ResizableModel
from litelower.runtime.tensor_details import node_details, tensor_details
from litelower.runtime.tensor_table import VIEW_HELD, TensorTable, conformed
from litelower.runtime.trial import settle_default_order
from litelower_lowering.litert import stock
from litelower_models.diagnostics import ModelError, printable
from litelower_models.format.reader import is_bundle, read_model
from litelower_models.format.writer import file_content
from litelower_models.graph import Array, Model

__all__ = [
    "Interpreter",
    "InterpreterWithCustomOps",
    "OpResolverType",
    "SignatureRunner",
    "load_delegate",
]


class Interpreter:
    """LiteRT's Interpreter on litelower's back ends. Like that one, it serves one thread at a time.

    The `experimental_*` switches that tune LiteRT's own delegate are accepted and have no effect.
    """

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
        preserve_all = experimental_preserve_all_tensors
        sizes = ResizableModel(
            self._model, self._backends, num_threads, precision,
            fallback=fallback, preserve_all=preserve_all,
        )  # fmt: skip
        self._tensors = TensorTable(self._model, sizes, preserves_all=preserve_all)
        self._compress_zero_points = experimental_compress_quantization_zero_points
        TFLiteMetrics().increase_counter_interpreter_creation()  # LiteRT's hook, empty by default
        # A model whose sizes are open may be right only once the user has set them.
        if not sizes.sized().may_need_resizing():
            with as_runtime_error():
                sizes.started()

    __reduce__ = refuse_to_pickle

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copy `value` into an input or a variable tensor."""
        try:
            buffer, dtype, shape = self._tensors.ports[tensor_index]
            if (value.dtype is dtype or value.dtype == dtype) and value.shape == shape:
                buffer[...] = value
                return
        except (KeyError, AttributeError):
            pass
        self._tensors.set(tensor_index, value, 0)

    def invoke(self) -> None:
        try:
            self._tensors.invoke()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Any:
        """A copy of the tensor."""
        if not subgraph_index and (read := self._tensors.readers.get(tensor_index)) is not None:
            return read()
        return reader(self._tensors.array(tensor_index, subgraph_index))()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that returns the tensor's memory. `invoke` keeps it current, or raises."""
        return lambda: self._tensors.view(tensor_index)

    def allocate_tensors(self) -> None:
        """Validate the model for the current input sizes, and compile it."""
        if self._tensors.views.are_held():
            self._tensors.outdate_views()
            raise RuntimeError(VIEW_HELD)
        self._tensors.allocate(0)

    def resize_tensor_input(
        self, input_index: int, tensor_size: ArrayLike, strict: bool = False
    ) -> None:
        """Give an input another shape. With `strict`, only its open dimensions may change."""
        sizes = np.array(tensor_size, np.int32)
        if sizes.ndim != 1:
            raise ValueError(f"Shape should be 1D instead of {sizes.ndim}.")
        if self._tensors.views.are_held():
            raise RuntimeError(VIEW_HELD)
        self._tensors.resize(operator.index(input_index), tuple(sizes.tolist()), 0, strict)

    def reset_all_variables(self) -> None:
        """Zero the variable tensors. As in LiteRT, resource variables keep their values."""
        self._tensors.reset_variables()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(i, 0) for i in self._model.subgraphs[0].inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._get_tensor_details(i, 0) for i in self._model.subgraphs[0].outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        self._tensors.check_subgraph(subgraph_index)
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
        return describe(self._tensors.sizes.sized().plan)

    # Private in LiteRT too, but its tools and many programs call these five.

    def _safe_to_run(self) -> bool:
        return not self._tensors.views.are_held()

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
        tensors, index = self._tensors, self._tensors.checked(tensor_index, subgraph_index)
        return tensor_details(
            self._model.subgraphs[subgraph_index],
            index,
            tensors.shape(index, subgraph_index),
            compress_zero_points=self._compress_zero_points,
        )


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
        tensors = interpreter._tensors
        if self._faults or arrays.keys() != self._inputs.keys():
            raise self._refusal(list(arrays))
        allocation = tensors.allocations.get(subgraph)
        for name, array in arrays.items():
            index, shape = self._inputs[name], np.shape(array)
            if allocation is None or allocation.inputs[index].shape != shape:
                tensors.resize(index, shape, subgraph)
        allocation = tensors.allocate(subgraph)
        try:
            if allocation.runs_directly:
                return self._run_directly(allocation, arrays)
            for name, array in arrays.items():
                buffer = allocation.inputs[self._inputs[name]]
                dtype = getattr(array, "dtype", None)
                if dtype is not None and dtype == buffer.dtype and not buffer.dtype.hasobject:
                    buffer[...] = array
                else:
                    tensors.set(self._inputs[name], array, subgraph)
            allocation.invoke()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None
        readers = allocation.readers
        return {
            name: readers[index]() if index in readers else interpreter.get_tensor(index, subgraph)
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
            inputs.append(array if fits else conformed(array, allocation.graph.values[index]))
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
