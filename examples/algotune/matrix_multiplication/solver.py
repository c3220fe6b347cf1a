import ctypes as c

import numpy as np

from avo.native import load


class Solver:
    def __init__(self):
        self.f = load("lib").mm
        self.f.argtypes = [c.c_void_p] * 3 + [c.c_long] * 3
        self.f.restype = None

    def solve(self, problem, **kw):
        A = np.ascontiguousarray(problem["A"], dtype=np.float64)
        B = np.ascontiguousarray(problem["B"], dtype=np.float64)
        if A.ndim != 2 or B.ndim != 2 or A.shape[1] != B.shape[0] or min(A.shape + B.shape) < 256:
            return np.dot(A, B)
        C = np.empty((A.shape[0], B.shape[1]))
        self.f(A.ctypes.data, B.ctypes.data, C.ctypes.data, *A.shape, B.shape[1])
        return C
