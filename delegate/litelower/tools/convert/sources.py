"""Keras files and SavedModels behind one interface. Only the worker process uses them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from litelower.tools.calibration import Tensors
from litelower_lowering.analysis.export import new_value
from litelower_lowering.ir.values import Value

DEFAULT_SIGNATURE = "serving_default"

Inputs = dict[str, Value]  # by name, in the model's order; an open size is -1


class Source(Protocol):
    signatures: dict[str, Inputs]

    def call(self, key: str, inputs: Tensors) -> Tensors:
        """The outputs, by the names that they have in the converted signature."""

    def converter(self, signatures: Mapping[str, Inputs], scratch: Path) -> Any:
        """TensorFlow's converter, for inputs of these shapes."""

    def output_names(self) -> dict[str, str]:
        """Better names for the outputs, in the model's order."""


class KerasSource:
    def __init__(self, path: Path) -> None:
        import keras

        self._model = model = keras.saving.load_model(path, compile=False)
        self.signatures = {DEFAULT_SIGNATURE: {each.name: _value(each) for each in model.inputs}}

    def unroll(self) -> bool:
        """Whether there was a recurrent layer. TensorFlow crashes when it calibrates a loop."""
        import keras

        layers = [layer for layer in _layers(self._model) if isinstance(layer, keras.layers.RNN)]
        for layer in layers:
            layer.unroll = True
        return bool(layers)

    def call(self, key: str, inputs: Tensors) -> Tensors:
        import tensorflow as tf

        outputs = self._apply([tf.constant(inputs[name]) for name in self.signatures[key]])
        return {f"output_{i}": np.asarray(output) for i, output in enumerate(outputs)}

    def converter(self, signatures: Mapping[str, Inputs], scratch: Path) -> Any:
        import keras
        import tensorflow as tf

        inputs = [
            keras.Input(batch_shape=_sizes(value), dtype=value.type, name=name)
            for name, value in signatures[DEFAULT_SIGNATURE].items()
        ]
        wrapped = keras.Model(inputs[0] if len(inputs) == 1 else inputs, self._apply(inputs))
        return tf.lite.TFLiteConverter.from_keras_model(wrapped)

    def output_names(self) -> dict[str, str]:
        numbered = [f"output_{i}" for i in range(len(self._model.outputs))]
        names = getattr(self._model, "output_names", None) or ()
        return dict(
            zip(numbered, names if len(set(names)) == len(numbered) else numbered, strict=True)
        )

    def _apply(self, inputs: list[Any]) -> list[Any]:
        import keras

        model = self._model
        structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
        outputs = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
        return list(keras.tree.flatten(outputs))


class SavedModelSource:
    def __init__(self, path: Path) -> None:
        import tensorflow as tf

        self._path, self._loaded = path, tf.saved_model.load(str(path))
        keys = sorted(self._loaded.signatures, key=lambda key: key != DEFAULT_SIGNATURE)
        if keys == [DEFAULT_SIGNATURE, "serve"]:  # Keras exports one function under both names
            del keys[1]
        if not keys:
            raise ValueError("it has no signature")
        self.signatures = {
            key: {
                name: _value(spec)
                for name, spec in sorted(
                    self._loaded.signatures[key].structured_input_signature[1].items()
                )
            }
            for key in keys
        }

    def call(self, key: str, inputs: Tensors) -> Tensors:
        import tensorflow as tf

        outputs = self._loaded.signatures[key](**{n: tf.constant(a) for n, a in inputs.items()})
        return {name: np.asarray(output) for name, output in outputs.items()}

    def converter(self, signatures: Mapping[str, Inputs], scratch: Path) -> Any:
        import tensorflow as tf

        path = self._path
        if _shapes(signatures) != _shapes(self.signatures):
            functions = {key: self._specialised(key, inputs) for key, inputs in signatures.items()}
            tf.saved_model.save(self._loaded, str(path := scratch / "sized"), functions)
        return tf.lite.TFLiteConverter.from_saved_model(str(path), list(signatures))

    def output_names(self) -> dict[str, str]:
        return {}

    def _specialised(self, key: str, inputs: Inputs) -> Any:
        import tensorflow as tf

        specs = {name: tf.TensorSpec(_sizes(v), v.type, name) for name, v in inputs.items()}
        function = self._loaded.signatures[key]
        return tf.function(lambda **named: function(**named)).get_concrete_function(**specs)


def _value(spec: Any) -> Value:
    import tensorflow as tf

    shape = tuple(-1 if size is None else size for size in spec.shape)
    return new_value(shape, tf.as_dtype(spec.dtype).name)


def _sizes(value: Value) -> list[int | None]:
    return [None if size == -1 else size for size in value.shape]


def _shapes(signatures: Mapping[str, Inputs]) -> list[tuple[int, ...]]:
    return [value.shape for inputs in signatures.values() for value in inputs.values()]


def _layers(layer: Any) -> Iterator[Any]:
    yield layer
    wrapped = (getattr(layer, name, None) for name in ("layer", "forward_layer", "backward_layer"))
    for inner in (*getattr(layer, "layers", ()), *wrapped):
        if inner is not None:
            yield from _layers(inner)
