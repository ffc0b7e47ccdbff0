"""A back end as a user would write it."""

import numpy as np

from litelower import custom


class Magnitude(custom.Backend):
    """Takes ABS. With another `gain` than 1 it is wrong, which shows that it ran."""

    name = "magnitude"

    def __init__(self, gain=1):
        self.gain, self.calls = gain, 0

    def lower(self, step):
        return self.kernel if step.name == "ABS" else None

    def kernel(self, x):
        self.calls += 1
        return self.gain * np.abs(x)
