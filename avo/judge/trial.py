"""Testing a candidate before any timing, and testing the task itself."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from avo.errors import AvoError
from avo.judge import wire
from avo.judge.calls import Source, map_arrays
from avo.judge.check import Checker
from avo.judge.contender import Contender, Program, Site
from avo.judge.faults import Rejected
from avo.judge.protocol import Progress
from avo.tasks.task import Task

_GPU_REPEATS = 3  # a race between threads shows only now and then


class Trial:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.timed = [Checker(Source(task, case), in_full=False) for case in task.cases]
        self.held_out = [Checker(Source(task, case), in_full=False) for case in task.held_out]
        small = [Checker(Source(task, case), in_full=True) for case in task.checks]
        # A guard against overflow could be dropped for any one case, so each is tried at the largest scale.
        largest = sorted(task.scales)[-1:]
        self.strained = [Checker(Source(task, case, scale), in_full=False) for scale in largest for case in task.cases]
        scaled = [
            Checker(Source(task, case, scale), in_full=case in task.checks)
            for scale in task.scales
            for case in (*task.checks, *task.cases[: scale not in largest])
        ]
        again = self.timed[-1]  # to show a reused output
        self._shown = [*small, *self.timed, again, *scaled, *self.strained]
        self._secret = [
            *self.held_out,
            *(Checker(Source(task, case, scale), in_full=False) for scale in largest for case in task.held_out),
        ]

    def test(self, site: Site, program: Program, progress: Progress) -> str:
        """Raises Rejected, or returns what the candidate printed."""
        with site.sandbox.scratch() as home, ExitStack() as stack:
            worker = Contender(site, program, Path(home), stack)
            worker.load(site.device.cores())
            for number, checker in enumerate(self._shown, 1):
                progress(f"checking {number} of {len(self._shown)}: {checker.source.name}")
                try:
                    for _ in range(_GPU_REPEATS if site.device.gpu else 1):
                        try_once(worker, checker)
                except Rejected as error:
                    raise error.at(checker.source.name, program.name) from None
            worker.check_libraries()
            # Read now, and its scratch folder goes with it: nothing comes out once it has seen a held-out case.
            printed = worker.printed()
            try:
                for checker in self._secret:
                    progress("checking held-out cases")
                    try_once(worker, checker)
                worker.check_libraries()
            except Rejected as error:
                raise error.at("", program.name).held_out() from None
            return printed

    def summary(self) -> str:
        task = self._task
        scales = f", input scales {', '.join(f'{scale:g}' for scale in task.scales)}" if task.scales else ""
        cases = f"{len(task.cases)} timed, {len(task.checks)} untimed and {len(task.held_out)} held-out cases"
        return f"Right on {cases}{scales}."

    def notes(self) -> list[str]:
        form = self._task.form
        if form.imported:
            flag = f"FLAGGED: this task cannot tell right from wrong, since {self._lazy_answer} would pass."
            return [*form.notes, *[flag] * bool(self._lazy_answer)]
        if self._task.tolerance or all(checker.has_higher_precision for checker in self._shown):
            return []
        return ["The reference does not take float64 inputs, so the tolerance is its floor. `tolerance` sets another."]

    def test_task(self) -> None:
        """An imported task is only flagged, since its user cannot mend it."""
        if self._lazy_answer and not self._task.form.imported:
            raise AvoError(
                f"The task cannot tell right from wrong: {self._lazy_answer} would pass. Draw the inputs from `rng`, "
                "so that outputs differ from call to call by more than the tolerance."
            )

    @functools.cached_property
    def _lazy_answer(self) -> str:
        """Lazy answers must fail somewhere, or no verdict on this task means anything."""
        filled = _all_filled if self._task.form.imported else _filled
        lazy: dict[str, Callable[[Any], Any]] = {
            "the answer to other inputs": lambda output: output,
            "zeros": lambda output: filled(output, lambda array: 0),
            "a constant": lambda output: filled(output, _mean),
        }
        unscaled = [checker for checker in self._shown if checker.source.scale == 1]
        checkers = self.timed if self._task.form.imported else unscaled
        for name, answer in lazy.items():
            with suppress(Rejected):
                for checker in checkers * 8:  # an output may have few possible values
                    checker.check(checker.source.inputs(), answer(checker.source.answer()), second_look=False)
                return name
        return ""


def try_once(worker: Contender, checker: Checker) -> None:
    (call,) = checker.source.calls()
    checker.check(call.inputs, worker.turn([call]).outputs[0])


def _mean(array: Any) -> Any:
    return array.mean() if isinstance(array, np.ndarray) else array.double().mean()


def _filled(output: Any, value: Callable[[Any], Any]) -> Any:
    def fill(array: Any) -> Any:
        if wire.is_tensor(array) or (array.size and array.dtype.kind in "biufc"):
            array = array.clone() if wire.is_tensor(array) else array.copy()
            array[...] = value(array)
        return array

    return map_arrays(fill, output)


def _all_filled(output: Any, value: Callable[[Any], Any]) -> Any:
    """Plain numbers too, and each list of them as if it were an array."""
    if isinstance(output, dict):
        return {key: _all_filled(item, value) for key, item in output.items()}
    if type(output) in (int, float):
        return _filled(np.array(output), value).item()
    if type(output) not in (list, tuple):
        return _filled(output, value)
    if output and set(map(type, output)) <= {int, float}:
        return _filled(np.array(output), value).tolist()
    return type(output)(_all_filled(item, value) for item in output)
