"""The CPU: workers are held to as many cores as the task has threads."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil

from avo.judge.faults import NoDevice

_VECTOR_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_tile", "asimd", "sve", "sve2")


def _cpuinfo(*keys: str) -> str:
    found = re.search(rf"^(?:{'|'.join(keys)})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def processor() -> str:
    return " ".join(_cpuinfo(*keys) for keys in (["model name"], ["model", "CPU part"], ["flags", "Features"]))


class Cpu:
    gpu = False
    turn_seconds = 0.002

    def __init__(self, threads: int = 1) -> None:
        self._threads, self._allowed = threads, os.sched_getaffinity(0)
        self.processor = processor()
        self.crowded = False

    def arch(self) -> str:
        return os.uname().machine

    def identity(self) -> str:
        return "cpu"

    def describe(self) -> str:
        features = [name for name in _VECTOR_FEATURES if name in self.processor.split()]
        name = _cpuinfo("model name") or self.arch()
        return f"{name} ({', '.join(features) or self.arch()}), {self._threads} of {len(self._allowed)} cores"

    def require(self) -> None:
        if self._threads > len(self._allowed):
            raise NoDevice(
                f"The task asks for {self._threads} threads, and {len(self._allowed)} cores are here. Lower `threads`."
            )

    def turn_bytes(self) -> int:
        return 16 << 20

    def cores(self) -> set[int]:
        load = dict(enumerate(psutil.cpu_percent(0.03, percpu=True)))
        # Among idle cores take the last: core 0 serves most interrupts.
        chosen = sorted(self._allowed, key=lambda core: (load.get(core, 0) > 50, -core))[: self._threads]
        self.crowded = load.get(chosen[-1], 0) > 50
        return set(chosen)

    def arena(self) -> AbstractContextManager[None]:
        return nullcontext()

    def conditions(self) -> list[str]:
        return []
