"""Print the class, score and box of the surest detection in a picture."""

import sys

import numpy as np
from PIL import Image
from tflite_runtime.interpreter import Interpreter

interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
source = interpreter.get_input_details()[0]
picture = Image.open(sys.argv[2]).convert("RGB").resize(tuple(source["shape"][2:0:-1]))
interpreter.tensor(source["index"])()[0][:, :] = picture
interpreter.invoke()
boxes, classes, scores, count = (
    np.squeeze(interpreter.tensor(detail["index"])()) for detail in interpreter.get_output_details()
)
best = scores[: int(count)].argmax()
print(classes[best], scores[best], *boxes[best])
