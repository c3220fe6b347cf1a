"""How far an output may be from the truth, derived from how far the reference itself is."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

FLOAT64_TOLERANCE = 1e-9  # no higher precision is at hand to derive one
_RMS_FACTOR = 2
_PEAK_FACTOR = 8  # the largest of many errors is a noisy figure


def wide(array: Any) -> Any:
    """In float64, or complex128, on the device where it is."""
    if isinstance(array, np.ndarray):
        return array.astype(np.result_type(array.dtype, np.float64))
    return array.detach().cdouble() if array.is_complex() else array.detach().double()


def floor_for(array: Any, terms: float = 1) -> float:
    """The relative error that is allowed however exact the reference happens to be. `terms` go into each value."""
    if "float4" in str(array.dtype):  # torch knows no eps for it
        return 0.25
    epsilon = float((np if isinstance(array, np.ndarray) else sys.modules["torch"]).finfo(array.dtype).eps)
    if epsilon > 1e-4:
        return epsilon / 2  # half precision: sums are kept in float32, so only the last rounding counts
    # What another order of the additions costs. A few thousand are always allowed for.
    return max(max(16, terms**0.5 / 4) * epsilon, FLOAT64_TOLERANCE)


@dataclass(frozen=True)
class Size:
    rms: float
    peak: float
    count: int

    @staticmethod
    def of(values: Any) -> "Size":
        """`values` are wide and not negative."""
        count = math.prod(values.shape)
        if not count or not (peak := float(values.max())) or not math.isfinite(peak):
            return Size(0, 0, count) if not count else Size(peak, peak, count)
        return Size(peak * float(((values / peak) ** 2).mean()) ** 0.5, peak, count)

    def pooled(self, other: "Size") -> "Size":
        count = self.count + other.count
        rms = math.hypot(self.rms * self.count**0.5, other.rms * other.count**0.5) / max(count, 1) ** 0.5
        return Size(rms, max(self.peak, other.peak), count)


@dataclass(frozen=True)
class Limits:
    rms: float
    peak: float

    def broken_by(self, errors: Any) -> str:
        """Which limit these absolute errors pass, if any."""
        size = Size.of(errors)
        if not size.peak <= self.peak:
            return f"the largest error is {size.peak:.2g} and may be {self.peak:.2g}"
        if size.rms <= self.rms:
            return ""
        # An RMS that rests on few values is noisy. This is the number of values that effectively carry it.
        squares = (errors / size.peak) ** 2
        carried_by = float(squares.sum()) ** 2 / float((squares**2).sum())
        limit = self.rms * (1 + 8 / carried_by**0.5)
        return f"the RMS error is {size.rms:.2g} and may be {limit:.2g}" if size.rms > limit else ""


class Yardstick:
    """For one output of one case: the size of right answers and of the reference's own error, over all draws."""

    def __init__(self, floor: float, tolerance: float | None) -> None:
        self._floor, self._tolerance = floor, tolerance
        self._value = self._error = self._last_value = self._last_error = Size(0, 0, 0)

    def learn(self, exact: Any, own: Any) -> None:
        self._last_value, self._last_error = Size.of(abs(exact)), Size.of(abs(own - exact))
        self._value, self._error = self._value.pooled(self._last_value), self._error.pooled(self._last_error)

    def limits(self) -> Limits:
        value, error = max(self._value.rms, self._last_value.rms), max(self._error.rms, self._last_error.rms)
        if self._tolerance:
            return Limits(self._tolerance * value, _PEAK_FACTOR * self._tolerance * self._value.peak)
        peak = max(_PEAK_FACTOR * self._error.peak, _PEAK_FACTOR / _RMS_FACTOR * self._floor * self._value.peak)
        return Limits(max(_RMS_FACTOR * error, self._floor * value), peak)
