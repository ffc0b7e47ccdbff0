"""Convert Keras networks with random weights, as models that no kernel was tuned to.

    python benchmarks/keras_models.py FOLDER [int8|float|open]
    python benchmarks/suite.py FOLDER/int8 FOLDER/float
    python benchmarks/sizes.py FOLDER/open/transformer_encoder.tflite --axes 1

It needs the `convert` extra.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers


def encoder(tokens=128, width=256, heads=4, depth=4):
    x = given = keras.Input((tokens, width))
    for _ in range(depth):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(given, x)


def image_model(make, height, width):
    model = make(weights=None, input_shape=(height, width, 3))
    # Trained filters have a few large weights among many small ones. Initialisers are uniform.
    random = np.random.default_rng(0)
    for weights in model.weights:
        if len(weights.shape) > 1:
            weights.assign(random.laplace(0, np.std(weights.numpy()) / 2**0.5, weights.shape))
    # One training step's statistics keep random weights from shrinking every layer to nothing.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(0).uniform(-1, 1, (4, height, width, 3)), training=True)
    return model


MODELS = {
    "int8/efficientnet_b0_224": (lambda: image_model(applications.EfficientNetB0, 224, 224), 1),
    "int8/mobilenet_v3_large_201x157": (
        lambda: image_model(applications.MobileNetV3Large, 201, 157),
        1,
    ),
    "int8/inception_v3_171": (lambda: image_model(applications.InceptionV3, 171, 171), 1),
    "int8/densenet_121_127": (lambda: image_model(applications.DenseNet121, 127, 127), 1),
    "float/mobilenet_v2_batch1": (lambda: image_model(applications.MobileNetV2, 224, 224), 1),
    "float/mobilenet_v2_batch16": (lambda: image_model(applications.MobileNetV2, 224, 224), 16),
    "float/resnet50_batch1": (lambda: image_model(applications.ResNet50, 224, 224), 1),
    "float/resnet50_batch16": (lambda: image_model(applications.ResNet50, 224, 224), 16),
    "float/transformer_encoder": (encoder, 1),
    "open/transformer_encoder": (lambda: encoder(tokens=None), 1),
}


def convert(model, batch, is_int8):
    shape = (batch, *model.input_shape[1:])
    given = keras.Input(batch_shape=shape)
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model(given, model(given)))
    if is_int8:
        samples = np.random.default_rng(1).uniform(-1, 1, (4, *shape)).astype(np.float32)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([sample] for sample in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


if __name__ == "__main__":
    for name, (make, batch) in MODELS.items():
        if not name.startswith(tuple(sys.argv[2:]) or ""):
            continue
        keras.utils.set_random_seed(0)
        path = Path(sys.argv[1], f"{name}.tflite")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(convert(make(), batch, name.startswith("int8")))
