import ctypes

import numpy as np

from avo import native

fir = native.load("fir").fir
fir.argtypes, fir.restype = [ctypes.c_void_p] * 3 + [ctypes.c_size_t] * 2, None


def run(signal, weights):
    out = np.empty(len(signal) - len(weights) + 1, np.float32)
    fir(signal.ctypes.data, weights.ctypes.data, out.ctypes.data, len(out), len(weights))
    return out
