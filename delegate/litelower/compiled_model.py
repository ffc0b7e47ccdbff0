"""A replacement for LiteRT's `compiled_model` module, and for those that it draws on."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import ai_edge_litert.environment
import ai_edge_litert.options
from ai_edge_litert.environment import EnvironmentOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import OpResolverType
from ai_edge_litert.options import CpuKernelMode, CpuOptions, GpuOptions, Options

from litelower.planning.log import log
from litelower.planning.registry import Backends
from litelower.planning.report import Report, describe
from litelower.runtime.buffer_calls import FAILED_TO_INVOKE, BufferFunction
from litelower.runtime.collector import seldom_collecting
from litelower.runtime.drop_in import (
    InterpreterError,
    as_runtime_error,
    backends_for,
    refuse_to_pickle,
)
from litelower.runtime.listing import ListedPorts, ListedSignature, list_signatures, size_pattern
from litelower.runtime.sizes import ResizableModel, SizedModel
from litelower.runtime.tensor_buffer import Bindings, TensorBuffer, nbytes_of
from litelower.runtime.trial import settle_default_order
from litelower_models.diagnostics import ModelError, brackets, printable
from litelower_models.format.reader import ModelSource, read_model
from litelower_models.graph import Model, Shape, fits

__all__ = [
    "CompiledModel",
    "CpuKernelMode",
    "CpuOptions",
    "Environment",
    "EnvironmentOptions",
    "GpuOptions",
    "HardwareAccelerator",
    "Options",
    "TensorBuffer",
]

_HOST_MEMORY = 1
_RESOLVERS = {
    CpuKernelMode.REFERENCE: OpResolverType.BUILTIN_REF,
    CpuKernelMode.BUILTIN: OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
}


def __getattr__(name: str) -> Any:
    """LiteRT's other groups of options and their enums, which vary from release to release."""
    for module in (ai_edge_litert.options, ai_edge_litert.environment):
        if name[:1].isupper() and hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class Environment(_Closing):
    """Holds options for LiteRT's accelerators and logger, of which litelower needs none."""

    def __init__(self, options: EnvironmentOptions) -> None:
        self.options, self._is_open = options, True

    @classmethod
    def create(cls, options: EnvironmentOptions | str | None = None, **shortcuts: Any) -> Self:
        given = {name: value for name, value in shortcuts.items() if value not in (None, "")}
        if isinstance(options, str):
            if "runtime_path" in given:
                raise ValueError("runtime_path was provided twice.")
            return cls(EnvironmentOptions(runtime_path=options, **given))
        if options is not None and given:
            raise ValueError("Pass either options or environment path shortcuts.")
        return cls(options or EnvironmentOptions(**given))

    def close(self) -> None:
        self._is_open = False

    @property
    def capsule(self) -> object:
        if not self._is_open:
            raise ValueError("Environment is no longer valid")
        return self


class CompiledModel(_Closing):
    """LiteRT's CompiledModel on litelower's back ends. It serves one thread at a time.

    Make one with `from_file` or `from_buffer`.
    """

    @seldom_collecting()
    def __init__(
        self,
        model: ModelSource,
        hardware_accel: HardwareAccelerator | None = None,
        environment: Environment | None = None,
        options: Options | None = None,
        *,
        backends: Backends | None = None,
        fallback: bool = True,
        precision: str = "float32",
    ) -> None:
        cpu = _cpu_options(options, hardware_accel)
        self.environment = environment or Environment.create()
        self.environment.capsule  # noqa: B018 (which raises if it is closed)
        parsed = _read(model)
        if backends is None and cpu.kernel_mode in _RESOLVERS:
            backends = backends_for(_RESOLVERS[cpu.kernel_mode])
        settle_default_order(backends)
        self._entries = list_signatures(parsed)
        self._bindings = Bindings()
        self._functions: dict[int, tuple[SizedModel, BufferFunction]] = {}  # by subgraph
        self._resizable: ResizableModel | None = ResizableModel(
            parsed, backends, max(cpu.num_threads, 1), precision, fallback=fallback
        )
        # A model whose sizes are open may be right only once the user has set them.
        if not self._sizes.sized().may_need_resizing():
            with as_runtime_error():
                self._sizes.started()
            # Of several signatures, each is compiled when it is first run.
            if len(self._entries) == 1 and self._entries[0].is_ready_to_compile():
                self.compile()

    __reduce__ = refuse_to_pickle

    @classmethod
    def from_file(cls, model_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Takes `hardware_accel`, `environment` and `options`, and `load`'s own keywords."""
        log.info("model %s", printable(path := os.fsdecode(model_path)))
        return cls(path, *args, **kwargs)

    @classmethod
    def from_buffer(cls, model_data: bytes, *args: Any, **kwargs: Any) -> Self:
        if isinstance(model_data, str | os.PathLike):
            raise RuntimeError("Failed to load model from buffer: give a path to from_file")
        return cls(model_data, *args, **kwargs)

    def close(self) -> None:
        """Free the compiled code and the weights. Buffers stay readable."""
        self._bindings.clear()
        self._functions, self._resizable = {}, None

    def compile(self, signature: int | str = 0) -> None:
        """Compile a signature now, and not when it is first run. LiteRT has no such method."""
        self._function(self._entry(signature))

    def run_by_index(
        self,
        signature_index: int,
        input_buffers: Sequence[TensorBuffer],
        output_buffers: Sequence[TensorBuffer],
    ) -> None:
        """A buffer that is given as both an input and an output is updated in place."""
        key = (signature_index, *map(id, input_buffers), None, *map(id, output_buffers))
        try:
            call = self._bindings.get(key) or self._prepare(
                key, self._entry(signature_index), list(input_buffers), list(output_buffers)
            )
            call()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None

    def run_by_name(
        self,
        signature_key: str,
        input_map: Mapping[str, TensorBuffer],
        output_map: Mapping[str, TensorBuffer],
    ) -> None:
        """As `run_by_index`. Names that the signature lacks are ignored, as in LiteRT."""
        key = (
            signature_key,
            *input_map,
            *map(id, input_map.values()),
            None,
            *output_map,
            *map(id, output_map.values()),
        )
        try:
            if (call := self._bindings.get(key)) is None:
                entry = self._entry(signature_key)
                given = entry.inputs.in_order(input_map), entry.outputs.in_order(output_map)
                call = self._prepare(key, entry, *given)
            call()
        except ModelError as error:
            raise InterpreterError(error.diagnostics) from None

    def get_num_signatures(self) -> int:
        return len(self._entries)

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {entry.key: entry.listing() for entry in self._entries}

    def get_signature_by_index(self, index: int) -> dict[str, Any]:
        entry = self._listed(index)
        return {"key": entry.key, **entry.listing()}

    def get_signature_index(self, key: str) -> int:
        """-1 for an unknown key. The empty one means the first signature."""
        keys = [entry.key for entry in self._entries]
        return keys.index(key) if key in keys else -1 if key else 0

    def get_input_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._entry(signature_key)
        return self._details(entry, entry.inputs)

    def get_output_tensor_details(self, signature_key: str) -> dict[str, Any]:
        entry = self._entry(signature_key)
        return self._details(entry, entry.outputs)

    def get_input_buffer_requirements(
        self, input_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._entry(signature_index)
        return _requirements(*self._layout(entry, entry.inputs, input_index))

    def get_output_buffer_requirements(
        self, output_index: int, signature_index: int = 0
    ) -> dict[str, Any]:
        entry = self._entry(signature_index)
        return _requirements(*self._layout(entry, entry.outputs, output_index))

    def create_input_buffer_by_name(self, signature_key: str, input_name: str) -> TensorBuffer:
        entry = self._entry(signature_key)
        return self._buffer(entry, entry.inputs, input_name)

    def create_output_buffer_by_name(self, signature_key: str, output_name: str) -> TensorBuffer:
        entry = self._entry(signature_key)
        return self._buffer(entry, entry.outputs, output_name)

    def create_input_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._entry(signature_index)
        return [self._buffer(entry, entry.inputs, i) for i in range(len(entry.inputs.names))]

    def create_output_buffers(self, signature_index: int) -> list[TensorBuffer]:
        entry = self._entry(signature_index)
        return [self._buffer(entry, entry.outputs, i) for i in range(len(entry.outputs.names))]

    def resize_input_tensor(
        self, input_index: int, dims: Sequence[int], signature_index: int = 0, strict: bool = True
    ) -> None:
        """Give an input another shape. With `strict`, only its open dimensions may change."""
        entry, shape = self._entry(signature_index), tuple(map(operator.index, dims))
        index = entry.inputs.indices[entry.inputs.position(input_index)]
        pattern = entry.tensors[index].shape_signature or self._sizes.shape(entry.subgraph, index)
        detail = f"It is {brackets(shape)}, and the input is {brackets(pattern)}."
        if any(size < 0 for size in shape):
            raise RuntimeError(f"Dimensions must be nonnegative. {detail}")
        if strict and len(shape) != len(pattern):
            raise RuntimeError(f"New shape rank does not match current shape rank. {detail}")
        if strict and not fits(shape, pattern):
            raise RuntimeError(f"New shape is not compatible with current shape. {detail}")
        self._resize(entry, index, shape)

    def resize_input_tensor_by_name(
        self, signature_key: str, input_name: str, dims: Sequence[int], strict: bool = True
    ) -> None:
        if (number := self.get_signature_index(signature_key)) < 0:
            raise ValueError(f"Unknown signature: {signature_key}")
        if input_name not in (names := self._entries[number].inputs.names):
            raise ValueError(f"Unknown input '{input_name}' for signature '{signature_key}'")
        self.resize_input_tensor(names.index(input_name), dims, number, strict)

    def is_fully_accelerated(self) -> bool:
        """Whether back ends take every node that is not folded."""
        metrics = self.get_delegation_metrics()
        (ours,) = metrics["accelerators"]
        return bool(ours["delegated_node_count"] == metrics["total_node_count"])

    def is_non_cpu_fully_accelerated(self) -> bool:
        return False

    def get_delegation_metrics(self) -> dict[str, Any]:
        """The signatures' own nodes. One that is folded counts as delegated."""
        plan = self._sizes.sized().plan
        graphs = [plan.graphs[graph] for graph in plan.entries.values()]
        statuses = [placement.status for graph in graphs for placement in graph.placements]
        stages = [stage for graph in graphs for stage in graph.stages]
        accelerator = {
            "accelerator_name": "CpuAccelerator",
            "hardware_type": int(HardwareAccelerator.CPU),
            "delegated_node_count": statuses.count("delegated") + statuses.count("folded"),
            "partition_count": sum(
                any(each.status == "delegated" for each in stage.placements) for stage in stages
            ),
        }
        return {"total_node_count": len(statuses), "accelerators": [accelerator]}

    @property
    def report(self) -> Report:
        """Where each node runs at the current input sizes."""
        return describe(self._sizes.sized().plan)

    @property
    def _sizes(self) -> ResizableModel:
        if self._resizable is None:
            raise RuntimeError("the CompiledModel has been closed")
        return self._resizable

    def _listed(self, key: int | str) -> ListedSignature:
        number = self.get_signature_index(key) if isinstance(key, str) else operator.index(key)
        if not 0 <= number < len(self._entries):
            keys = [entry.key for entry in self._entries]
            raise RuntimeError(printable(f"Signature not found: {key}; the model has {keys}"))
        return self._entries[number]

    def _entry(self, key: int | str) -> ListedSignature:
        entry = self._listed(key)
        if entry.faults:
            raise InterpreterError(entry.faults)
        if entry.has_stray_ports:
            raise InterpreterError(self._sizes.sized().plan.errors(entry.subgraph))
        return entry

    def _layout(
        self, entry: ListedSignature, side: ListedPorts, key: int | str
    ) -> tuple[str, Shape]:
        """A port's type and current shape. An input's needs no plan, so that resizes are free."""
        position = side.position(key)
        index = side.indices[position]
        if side is entry.inputs:
            return entry.tensors[index].type, self._sizes.shape(entry.subgraph, index)
        plan = self._sizes.sized().plan
        graph = plan.entries[entry.subgraph]
        if not graph.is_sound:
            with as_runtime_error():
                plan.raise_for_errors(entry.subgraph)
        return graph.outputs[position].type, graph.outputs[position].shape

    def _buffer(self, entry: ListedSignature, side: ListedPorts, key: int | str) -> TensorBuffer:
        return TensorBuffer._for_tensor(*self._layout(entry, side, key))

    def _details(self, entry: ListedSignature, side: ListedPorts) -> dict[str, Any]:
        details = {}
        for position, (name, index) in enumerate(zip(side.names, side.indices, strict=True)):
            type, shape = self._layout(entry, side, position)
            own = entry.tensors[index].name
            details[name] = {"name": own, "index": index, "dtype": type, "shape": list(shape)}
        return details

    def _resize(self, entry: ListedSignature, index: int, shape: Shape) -> None:
        if shape != self._sizes.shape(entry.subgraph, index):
            self._sizes.resize(entry.subgraph, index, shape)
            self._bindings.clear()
            # Other signatures keep their code, unless it refers to state, which may move.
            self._functions = {
                subgraph: (sized, function)
                for subgraph, (sized, function) in self._functions.items()
                if subgraph != entry.subgraph and not sized.is_stateful
            }

    def _function(self, entry: ListedSignature) -> BufferFunction:
        if (subgraph := entry.subgraph) not in self._functions:
            with as_runtime_error():
                sized, executor = self._sizes.started()
                if subgraph not in sized.ready:
                    sized.ready[subgraph] = BufferFunction(executor, subgraph)
            self._functions[subgraph] = sized, sized.ready[subgraph]
        return self._functions[subgraph][1]

    def _prepare(
        self,
        key: tuple[Any, ...],
        entry: ListedSignature,
        inputs: list[TensorBuffer],
        outputs: list[TensorBuffer],
    ) -> Callable[[], object]:
        """The call for buffers that were not seen together before."""
        for side, buffers in ((entry.inputs, inputs), (entry.outputs, outputs)):
            if len(buffers) != len(side.names):
                raise RuntimeError(
                    f"{FAILED_TO_INVOKE}: {side.word} buffer size mismatch: the signature has "
                    f"{side.names}, but got {len(buffers)} buffers"
                )
            if strays := [type(each) for each in buffers if not isinstance(each, TensorBuffer)]:
                raise TypeError(f"a buffer must be a {__name__}.TensorBuffer, not {strays[0]}")
        for name, index, buffer in zip(
            entry.inputs.names, entry.inputs.indices, inputs, strict=True
        ):
            if buffer._shape != self._sizes.shape(entry.subgraph, index):
                self._follow(entry, name, index, buffer)
        function = self._function(entry)
        # A small model is quicker copied than bound, unless its buffers come again.
        binds = function.is_large or key in self._bindings
        call = function.call(inputs, outputs, binds=binds)
        self._bindings.keep(key, call if binds else None, inputs + outputs)
        return call

    def _follow(self, entry: ListedSignature, name: str, index: int, buffer: TensorBuffer) -> None:
        """As in LiteRT, an input's open dimensions take the sizes of its buffer."""
        tensor, shape = entry.tensors[index], self._sizes.shape(entry.subgraph, index)
        if fits(buffer._shape, size_pattern(tensor)):
            self._resize(entry, index, buffer._shape)
        elif len(buffer._shape) > 1 or buffer.capsule.size != nbytes_of(tensor.type, shape):
            raise RuntimeError(
                f"{FAILED_TO_INVOKE}: Cannot auto-resize tensor {printable(name)}: it is "
                f"{brackets(size_pattern(tensor))}, and its buffer is {brackets(buffer._shape)}"
            )


def _cpu_options(options: Options | None, accelerators: HardwareAccelerator | None) -> CpuOptions:
    if options is not None and accelerators is not None:
        raise ValueError("Pass either options or hardware_accel, not both.")
    if options is None:
        options = Options() if accelerators is None else Options(accelerators)
    wanted = HardwareAccelerator(options.hardware_accelerators)
    if others := [each.name for each in wanted if each is not HardwareAccelerator.CPU]:
        raise RuntimeError(
            f"litelower runs only on the CPU, but this asks for the {' and the '.join(others)}. "
            "Pass HardwareAccelerator.CPU alone, or use ai_edge_litert's CompiledModel"
        )
    if not wanted:
        raise RuntimeError("No acceleration provided. Pass HardwareAccelerator.CPU")
    return options.cpu_options


def _read(source: ModelSource) -> Model:
    try:
        with as_runtime_error():
            return read_model(source)
    except OSError as error:
        message = f"Failed to load model from file: {error.filename}: {error.strerror}"
        raise RuntimeError(message) from error


def _requirements(type: str, shape: Shape) -> dict[str, Any]:
    return {"buffer_size": nbytes_of(type, shape), "supported_types": [_HOST_MEMORY]}
