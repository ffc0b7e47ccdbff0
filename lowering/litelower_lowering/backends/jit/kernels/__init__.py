"""The kernel families. Each is written once, for every arithmetic and target."""
