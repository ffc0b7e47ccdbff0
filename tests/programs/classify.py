"""Print a picture's three likeliest classes with their scores."""

import sys

import numpy as np
import tflite_runtime.interpreter as tflite
from PIL import Image

interpreter = tflite.Interpreter(model_path=sys.argv[1], experimental_delegates=None, num_threads=2)
interpreter.allocate_tensors()
(source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
_, height, width, _ = source["shape"]
pixels = np.expand_dims(Image.open(sys.argv[2]).convert("RGB").resize((width, height)), 0)
if source["dtype"] == np.float32:
    pixels = (np.float32(pixels) - 127.5) / 127.5
interpreter.set_tensor(source["index"], pixels)
interpreter.invoke()
scores = np.squeeze(interpreter.get_tensor(result["index"]))
for label in scores.argsort()[::-1][:3]:
    print(label, scores[label])
