"""The back ends. `base` holds what they share; none imports another."""
