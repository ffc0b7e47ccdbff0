"""The types that the stages pass on: values, steps, graphs and operator definitions."""
