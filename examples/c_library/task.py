"""A C library. Your sources are the seed, and NumPy says what is right."""

import numpy as np

from avo import Task


def inputs(rng, n, taps):
    return rng.standard_normal(n, dtype=np.float32), rng.standard_normal(taps, dtype=np.float32)


def reference(signal, weights):
    return np.correlate(signal, weights, "valid")


task = Task(
    brief="A FIR filter: out[i] is the sum over j of signal[i + j] * weights[j], for every n >= taps >= 1.",
    cases=[{"n": 100_000, "taps": 32}],
    checks=[{"n": 1, "taps": 1}, {"n": 77, "taps": 13}],
    held_out=[{"n": 30_001, "taps": 50}],
    inputs=inputs,
    reference=reference,
    baselines={"NumPy": reference},
    work=lambda n, taps: 2 * (n - taps + 1) * taps,
)
