"""What works on this machine, and the fix for what does not."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

from avo.errors import AvoError
from avo.judge import sandbox, toolchain
from avo.judge.client import Judge, Progress
from avo.judge.devices import nvml
from avo.judge.protocol import Describe, Prepare, Test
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
    yield _finding("C compiler", task is None, lambda: toolchain.host().version)
    yield _finding(
        "sandbox", False, lambda: _need(sandbox.choose_mode() != "none" and sandbox.describe(), sandbox.describe())
    )
    key = next(
        (f"{name} is set" for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN") if os.environ.get(name)), None
    )
    yield _finding(
        "API key", False, lambda: _need(key, "Set ANTHROPIC_API_KEY. --model tuner and `avo call` need none.")
    )
    torch = find_spec("torch") and "installed"
    yield _finding(
        "torch", False, lambda: _need(torch, "Not installed, so the CPU baseline is NumPy. pip install torch")
    )
    yield _finding("GPU", False, lambda: nvml.find().describe())
    yield _finding("nvcc", False, lambda: toolchain.nvcc().version)
    on_gpu = [name for name in catalog.runnable(gpu_capability()) if not name.endswith("_cpu")]
    for name in [task] if task else ["mha_cpu", *on_gpu[:1]]:
        yield _finding(catalog.short_name(name), True, lambda name=name: _try_seed(name, progress, route))  # type: ignore[misc]


def _finding(subject: str, needed: bool, look: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, look(), needed)
    except AvoError as error:
        return Finding(subject, False, str(error), needed)


def _need(found: object, fix: str) -> str:
    if not found:
        raise AvoError(fix)
    return str(found)


def _try_seed(task: str, progress: Progress, route: Route) -> str:
    with Judge(task, progress, route=route) as judge:
        machine = judge.ask(Prepare())
        if failure := judge.ask(Test(candidate=judge.ask(Describe()).seed)).failure:
            raise AvoError(f"The seed is {failure.outcome}: {failure.reason}")
    return f"the seed builds and is right on {machine.device}"
