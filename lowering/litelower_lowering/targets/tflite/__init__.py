"""The releases of TensorFlow Lite that apps still ship."""
