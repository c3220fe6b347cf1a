"""What works on this machine, and the fix for what does not."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from avo.errors import AvoError
from avo.judge import sandbox, toolchain
from avo.judge.client import Judge
from avo.judge.devices import nvml
from avo.judge.faults import NoDevice
from avo.judge.protocol import Describe, Prepare, Profile, Profiled, Progress, Test
from avo.judge.transports import HERE, Route
from avo.tasks import catalog


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str
    needed: bool


def gpu_capability() -> int | None:
    try:
        return nvml.find().capability
    except AvoError:
        return None


def examine(task: str | None, progress: Progress, route: Route = HERE) -> Iterator[Finding]:
    """Without a task, the CPU's attention task and the best fit for the GPU are tried."""
    yield Finding("Python", True, sys.version.split()[0], True)
    yield _finding("git", True, lambda: _need(shutil.which("git"), "Not found. Install git."))
    key = next(
        (f"{name} is set" for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN") if os.environ.get(name)), None
    )
    yield _finding(
        "API key", False, lambda: _need(key, "Set ANTHROPIC_API_KEY. --model tuner and `avo call` need none.")
    )
    if route.far:
        yield (reached := _finding("judge", True, lambda: _far_machine(progress, route)))
        if not reached.ok:
            return
    else:
        yield from _this_machine(task)
    for name in [task] if task else ["mha_cpu"]:
        yield from _try_task(name, progress, route)
    if not task and route.far:
        yield from _try_far_gpu(progress, route)
    elif not task and (best := catalog.runnable(gpu_capability())[0]) != "mha_cpu":
        yield from _try_task(best, progress, route)


def _this_machine(task: str | None) -> Iterator[Finding]:
    yield _finding("C compiler", task is None, lambda: toolchain.host().version)
    yield _finding(
        "sandbox", False, lambda: _need(sandbox.choose_mode() != "none" and sandbox.describe(), sandbox.describe())
    )
    torch = find_spec("torch") and "installed"
    yield _finding(
        "torch", False, lambda: _need(torch, "Not installed, so the CPU baseline is NumPy. pip install torch")
    )
    yield _finding("GPU", False, lambda: "; ".join(card.describe() for card in nvml.visible()))
    yield _finding("nvcc", False, lambda: toolchain.nvcc().version)


def _far_machine(progress: Progress, route: Route) -> str:
    with Judge("mha_cpu", progress, route=route) as judge:
        machine = judge.ask(Prepare(self_test=False))
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return f"reached by {route}; sandbox: {machine.sandbox}; {versions}"


def _try_far_gpu(progress: Progress, route: Route) -> Iterator[Finding]:
    try:
        with Judge("mha_cuda", progress, route=route) as judge:
            device = judge.ask(Prepare(self_test=False)).device
    except AvoError as error:
        yield Finding("GPU", False, str(error), not isinstance(error, NoDevice))
        return
    yield Finding("GPU", True, device, False)
    capability = re.search(r"sm_(\d+)", device)
    yield from _try_task(catalog.runnable(int(capability[1]) if capability else None)[0], progress, route)


def _finding(subject: str, needed: bool, look: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, look(), needed)
    except AvoError as error:
        return Finding(subject, False, str(error), needed)


def _need(found: object, fix: str) -> str:
    if not found:
        raise AvoError(fix)
    return str(found)


def _try_task(task: str, progress: Progress, route: Route) -> Iterator[Finding]:
    name = catalog.short_name(task)
    with Judge(task, progress, route=route) as judge:
        try:
            machine, described = judge.ask(Prepare()), judge.ask(Describe())
            if failure := judge.ask(Test(candidate=described.seed)).failure:
                raise AvoError(f"The seed is {failure.outcome}: {failure.reason}")
            yield Finding(name, True, f"the seed builds and is right on {machine.device}", True)
            if described.task.device == "cuda":
                yield from measuring(judge.ask(Profile(candidate=described.seed)))
        except AvoError as error:
            yield Finding(name, False, str(error), True)


def measuring(profiled: Profiled) -> Iterator[Finding]:
    """One profile goes the rest of the way: the seed is timed beside the baselines, and then the profilers run."""
    if not (standing := profiled.standing):
        yield Finding("timing", False, profiled.failure.reason if profiled.failure else profiled.refusal, True)
        return
    first, left_out = standing.cases[0], [note for note in standing.notes if "is left out" in note]
    seconds = next(iter(first.seconds.values()))
    conditions = [note for note in standing.notes if note not in left_out]
    yield Finding("timing", True, " ".join([f"{first.case} takes {seconds * 1e3:.3g} ms.", *conditions]), True)
    for name, ratio in standing.over.items():
        yield Finding("baseline", True, f"the seed is at {ratio.speedup:.2f}× of {name}", False)
    yield from (Finding("baseline", False, note, False) for note in left_out)
    lines = [line for section in profiled.sections for line in section.lines]
    faults = [line for line in lines if line.startswith(("No kernel times", "No counters", "No SASS"))]
    if not lines[0].startswith("Profile of"):
        faults = [" ".join(lines)]
    yield Finding("profiler", not faults, " ".join(faults) or lines[0], False)
