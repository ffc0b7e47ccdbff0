"""Checks and geometry that several families of operators share."""
