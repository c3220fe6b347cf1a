"""Fresh, secret inputs for a turn, laid out as a worker will find them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from avo.judge import wire
from avo.tasks.load import blaming_task
from avo.tasks.task import Case, Task, label

_PLAIN = {int, float, bool, str, type(None)}


def _is_flat(value: Any) -> bool:
    """A list of a million numbers should not cost a million calls."""
    return type(value) in (list, tuple) and set(map(type, value)) <= _PLAIN


def leaves(value: Any) -> Iterator[Any]:
    if _is_flat(value):
        yield from value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value.data if wire.is_sparse(value) else value


def all_contiguous(value: Any) -> bool:
    return all(map(wire.is_contiguous, filter(wire.is_array, leaves(value))))


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of a nested value, with each array replaced."""
    if wire.is_array(value):
        return change(value)
    if _is_flat(value):
        return value[:]
    if wire.is_sparse(value):
        return type(value)((change(value.data), value.indices.copy(), value.indptr.copy()), value.shape)
    if isinstance(value, dict):
        return {key: map_arrays(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_arrays(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return copy.copy(value)


def is_inexact(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind in "fc"
    return bool(array.is_floating_point() or array.is_complex())


@dataclass(frozen=True)
class Piece:
    offset: int
    content: Any
    on_gpu: bool


@dataclass(frozen=True)
class Call:
    inputs: tuple[Any, ...]
    message: bytes
    pieces: list[Piece]
    end: int
    """The first free offset after it."""


@dataclass(frozen=True)
class Source:
    """One case at one scale."""

    task: Task
    case: Case
    scale: float = 1

    @property
    def name(self) -> str:
        return label(self.case) + (f", inputs × {self.scale:g}" if self.scale != 1 else "")

    def inputs(self) -> tuple[Any, ...]:
        with blaming_task("making inputs"):
            made = self.task.inputs(np.random.default_rng(), **self.case)
            inputs = made if isinstance(made, tuple) else (made,)
            if self.scale != 1:
                inputs = map_arrays(self._scaled, inputs)
        return inputs

    def answer(self) -> Any:
        """The reference's output for fresh inputs."""
        with blaming_task("running the reference"):
            output = self.task.reference(*self.inputs())
            wire.pack(output, lambda *_: None)  # refuses what a worker could not send
        return output

    def _scaled(self, array: Any) -> Any:
        if not is_inexact(array):
            return array
        return np.asarray(array * self.scale) if isinstance(array, np.ndarray) else array * self.scale

    def calls(self, count: int = 1) -> list[Call]:
        made: list[Call] = []
        for _ in range(count):
            made.append(_lay_out(self.inputs(), made[-1].end if made else 0))
        return made


def _lay_out(inputs: tuple[Any, ...], free: int) -> Call:
    pieces: list[Piece] = []

    def place(array: Any, on_gpu: bool) -> int:
        nonlocal free
        pieces.append(Piece(free, wire.raw(array, on_gpu), on_gpu))
        free = wire.aligned(free + array.nbytes)
        return pieces[-1].offset

    with blaming_task("making inputs"):
        message = wire.pack(list(inputs), place)
    return Call(inputs, message, pieces, free)
