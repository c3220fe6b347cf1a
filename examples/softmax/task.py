"""A NumPy function. With no seed/ folder, the search starts from `reference`."""

import numpy as np

from avo import Task


def inputs(rng, n):
    """The arguments of one call, all drawn from `rng`."""
    return (rng.standard_normal((n, n), dtype=np.float32),)


def reference(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


task = Task(brief="Softmax over rows.", cases=[{"n": 512}, {"n": 1024}], inputs=inputs, reference=reference)
