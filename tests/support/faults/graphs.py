"""Faults in a graph's wiring."""

from support.faults import fault


@fault("tensor-index")
def tensor_index_out_of_range(b):
    b.node("RESHAPE", [99, b.constant([4])], [b.output([4])])
