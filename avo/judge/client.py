"""The caller's end of the judge's process."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from avo.errors import AvoError
from avo.judge.faults import NoDevice
from avo.judge.protocol import Action, Reply, Request, Result
from avo.judge.transports import HERE, Route

Progress = Callable[[str], None]

# The judge's own BLAS threads would spin beside the calls that it times.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Judge:
    def __init__(
        self,
        task: str,
        progress: Progress = lambda _: None,
        allow_read: Sequence[Path] = (),
        hide: Sequence[Path] = (),
        include: Sequence[Path] = (),
        route: Route = HERE,
    ) -> None:
        self.task, self.progress, self.route = task, progress, route
        self._paths = {"allow_read": list(allow_read), "hide": list(hide), "include": list(include)}
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, action: Action[Result]) -> Result:
        request = Request.model_validate({"task": self.task, **self._paths, "do": action})
        try:
            reply = self._exchange(request)
        except BaseException:
            self.close()  # a reply may still be on its way, and would answer the next request
            raise
        if reply.error is not None:
            raise (NoDevice if reply.no_device else AvoError)(reply.error)
        return action.result_type().model_validate(reply.result)

    def fleet(self) -> list["Judge"]:
        """A judge for each device that the route reaches: this one first, each for one thread, all closed with it."""
        return [self]

    def _exchange(self, request: Request) -> Reply:
        if self.route.far:
            raise AvoError(f"{self.route} is not supported yet.")
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "avo.judge"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": _import_path()},
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the judge in order
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()
        for line in self._process.stdout:
            reply = Reply.model_validate_json(line)
            if reply.progress is None:
                return reply
            self.progress(reply.progress)
        raise AvoError(f"The judge's process ended with status {self._process.wait()}. Its error output is above.")

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(3)
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _import_path() -> str:
    """The judge runs the same AVO as its caller, also from a checkout that is not installed."""
    root = str(Path(__file__).parents[2])
    extra = [] if Path(root).name in ("site-packages", "dist-packages") else [root]
    return os.pathsep.join([*extra, *filter(None, [os.environ.get("PYTHONPATH")])])
