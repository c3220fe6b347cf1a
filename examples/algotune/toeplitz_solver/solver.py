import ctypes as C
import struct

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import solve_toeplitz

from avo import native

base = native.load("k").schur
base.argtypes = [C.c_void_p, C.c_int, C.c_void_p]
base.restype = None


def arr(v):
    if type(v) is list:
        try:
            return np.frombuffer(struct.Struct(f"{len(v)}d").pack(*v))
        except (struct.error, TypeError):
            pass
    return np.asarray(v)


def mul(A, B, L):
    P = A[:, :1] * B[0]
    P += A[:, 1:] * B[1]
    return irfft(P, L)


def schur(W):
    m = W.shape[2]
    if m <= 560:
        W = W.copy()
        M = np.empty((2, 2, m + 1))
        base(W.ctypes.data, m, M.ctypes.data)
        return M
    h = m // 2
    L = next_fast_len(m + 1, True)
    A = rfft(schur(np.stack((W[:, 0, :h], W[:, 1, m - h :]), 1)), L)
    B = rfft(schur(mul(A, rfft(W, L), L)[:, :, h:m]), L)
    return mul(B, A, L)[:, :, : m + 1]


def fast(c, r, b):
    """Divide-and-conquer Schur, Gohberg-Semencul, refinement. None unless backward stable."""
    n = len(b)
    t = np.concatenate((r[:0:-1], c))
    M = schur(np.array([[t[n:], t[1:n]], [t[n - 1 : -1], t[: n - 1]]]))
    P = np.zeros((2, n + 1))
    P[:, :n] = M[:, 0]
    P[:, 1:] += M[:, 1]
    f = P[0, :n]
    E = c[0] + f[1:] @ r[1:]
    L = next_fast_len(2 * n, True)
    P[0, n] = 0
    F = rfft(P, L)
    T = rfft(t, L)
    tn = abs(T).max()
    x = np.zeros(n)
    e = b
    for _ in range(6):
        y = rfft(irfft(F * rfft(e, L), L)[:, n : 2 * n], L)
        x += irfft(F[0] * y[1] - F[1] * y[0], L)[:n] / E
        e = b - irfft(T * rfft(x, L), L)[n - 1 : 2 * n - 1]
        if np.sqrt(e @ e) < 2e-15 * tn * np.sqrt(x @ x) < np.inf and e @ e < 1e-18 * (b @ b):
            return x
    return None


class Solver:
    def solve(self, problem, **kw):
        c, r, b = arr(problem["c"]), arr(problem["r"]), arr(problem["b"])
        if (
            b.ndim == 1
            and len(b) > 400
            and c.shape == r.shape == b.shape
            and c.dtype == r.dtype == b.dtype == np.float64
        ):
            with np.errstate(all="ignore"):
                x = fast(c, r, b)
            if x is not None:
                return x.tolist()
        return solve_toeplitz((c, r), b).tolist()
