"""Which kind of judge a task needs."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from avo.judge.protocol import Message, Request


class Answering(Protocol):
    def answer(self, request: Request) -> Message: ...


def service_for(request: Request, folder: Path, progress: Callable[[str], None]) -> Answering:
    """`folder` is the judge's own, and goes when it ends."""
    from avo.judge.service import Service

    return Service(request, folder, progress)
