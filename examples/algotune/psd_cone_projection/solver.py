import ctypes as C

import numpy as np

from avo import native

f = native.load("k").proj
f.argtypes = [C.c_void_p, C.c_int, C.c_double, C.c_void_p]


class Solver:
    def solve(self, problem, **kw):
        A = np.ascontiguousarray(problem["A"], dtype=float)
        n = len(A)
        if 8 <= n <= 1000:
            s = max(A.max(), -A.min())
            if 1e-100 < s < 1e100:
                o = np.empty(n * n)
                k = f(A.ctypes.data, n, s, o.ctypes.data)
                if k >= 0:
                    Z = o[: n * k].reshape(n, k)
                    X = Z @ Z.T
                    if np.isfinite(X.trace()):
                        return {"X": X}
        w, V = np.linalg.eigh(A)
        Z = V[:, w > 0] * np.sqrt(w[w > 0])
        return {"X": Z @ Z.T}
