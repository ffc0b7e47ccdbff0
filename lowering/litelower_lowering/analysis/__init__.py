"""Validate a model's nodes, infer their shapes and fold their constants."""
