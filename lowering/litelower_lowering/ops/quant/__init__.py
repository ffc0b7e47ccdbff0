"""Quantized arithmetic, rounded as LiteRT rounds it."""
