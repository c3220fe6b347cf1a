"""`python -m avo.judge`: read requests from standard input, and answer each with progress and then a result."""

import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from avo.errors import AvoError, problems
from avo.judge.confine import end_with_parent
from avo.judge.faults import NoDevice
from avo.judge.protocol import Reply, Request
from avo.judge.serving import service_for


def serve(folder: Path) -> None:
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # what a task prints must not pass for a reply

    def send(reply: Reply) -> None:
        print(reply.model_dump_json(exclude_defaults=True), file=replies, flush=True)

    service = None
    for line in sys.stdin.buffer:
        try:
            request = Request.model_validate_json(line)
            service = service or service_for(request, folder, lambda text: send(Reply(progress=text)))
            send(Reply(result=service.answer(request).model_dump(mode="json")))
        except ValidationError as error:
            send(Reply(error=f"The judge cannot read the request: {problems(error)}"))
        except AvoError as error:
            send(Reply(error=str(error), no_device=isinstance(error, NoDevice)))


def stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt  # unwinds through every worker's owner


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, stop)
    end_with_parent(signal.SIGTERM)
    with (
        suppress(KeyboardInterrupt, BrokenPipeError),
        tempfile.TemporaryDirectory(prefix="avo-judge-", ignore_cleanup_errors=True) as scratch,
    ):
        serve(Path(scratch).resolve())
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
