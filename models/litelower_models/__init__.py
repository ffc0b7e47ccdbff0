"""The .tflite file format: graph types, reader, writer, builder and diagnostics."""
