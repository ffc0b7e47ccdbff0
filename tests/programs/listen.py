"""Stream a sound through a noise suppressor, and print the mean gain of each block."""

import sys
import wave

import numpy as np
import tflite_runtime.interpreter as tflite

BLOCK, HOP = 512, 128

interpreter = tflite.Interpreter(model_path=sys.argv[1])
interpreter.allocate_tensors()
inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
state = np.zeros(inputs[1]["shape"]).astype("float32")
with wave.open(sys.argv[2]) as file:
    sound = np.frombuffer(file.readframes(16000), np.int16) / 32768
for start in range(0, len(sound) - BLOCK, HOP):
    magnitudes = np.abs(np.fft.rfft(sound[start : start + BLOCK]))
    interpreter.set_tensor(inputs[1]["index"], state)
    interpreter.set_tensor(inputs[0]["index"], magnitudes.reshape(1, 1, -1).astype("float32"))
    interpreter.invoke()
    state = interpreter.get_tensor(outputs[1]["index"])
    print(interpreter.get_tensor(outputs[0]["index"]).mean())
