"""The bytes of a .tflite file: its schema, and how it is read and written."""
