"""Commands that need no run."""

from pathlib import Path
from typing import Annotated

import typer

from avo import files
from avo.cli.options import TASK_HELP, AllowRead, Json, JudgeVia, Ray, TaskName
from avo.errors import AvoError
from avo.judge.transports import Route
from avo.tasks import catalog
from avo.text import printable

_CANDIDATE = "A folder with kernel.py, or one Python file. The default is the task's seed."


def judge(
    task: TaskName,
    candidates: Annotated[list[Path] | None, typer.Argument(metavar="[CANDIDATE]...", help=_CANDIDATE)] = None,
    against: Annotated[Path | None, typer.Option(metavar="CANDIDATE", help=_CANDIDATE)] = None,
    as_json: Json = False,
    allow_read: AllowRead = None,
    via: JudgeVia = None,
    ray: Ray = None,
) -> None:
    """Check candidates and time each against an opponent. Exits 1 if any is wrong, broken or cheated."""
    from avo.judge.protocol import Compare, Describe, Prepare, Test
    from avo.run import wording
    from avo.run.home import home
    from avo.run.opening import judge_for
    from avo.views.live import Screen

    source = catalog.locate(task)
    offered = [(str(path), files.snapshot(path)) for path in candidates or []]
    opponent = files.snapshot(against) if against else None
    failed = False
    with (
        Screen(stderr=True) as screen,
        judge_for(source, home(), screen.progress, allow_read or (), Route(via, ray)) as judging,
    ):
        seed = judging.ask(Describe()).seed
        machine = judging.ask(Prepare())
        screen.say(f"device: {machine.device}\nsandbox: {machine.sandbox}", "dim")
        if opponent is not None and (failure := judging.ask(Test(candidate=opponent)).failure):
            raise AvoError(f"The opponent {against} must itself be right. It is {wording.headline(failure)}")
        for name, candidate in offered or [("the seed", seed)]:
            verdict = judging.ask(Compare(candidate=candidate, opponent=opponent or seed))
            failed |= verdict.failed
            label = f"{name}: " if len(offered) > 1 else ""
            text = wording.verdict(verdict, "candidate", against.resolve().name if against else "the seed")
            with screen.paused():
                print(verdict.model_dump_json() if as_json else printable(label + text))
    raise typer.Exit(int(failed))


def tasks() -> None:
    """List the built-in tasks, and which can run here."""
    from avo.views.doctor import gpu_capability

    here = catalog.runnable(gpu_capability())
    for name, task in catalog.BUILT_IN.items():
        print(f"{name:14} {task.summary:33} needs {task.target.needs}{'  (runs here)' * (name in here)}")


def doctor(
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help=TASK_HELP)] = None,
    via: JudgeVia = None,
    ray: Ray = None,
) -> None:
    """Check this machine's set-up, down to building and running a seed."""
    from avo.views.doctor import examine
    from avo.views.live import Screen

    failed = False
    with Screen() as screen:
        for finding in examine(catalog.locate(task) if task else None, screen.progress, Route(via, ray)):
            mark, style = ("ok", "") if finding.ok else ("FAILED", "red") if finding.needed else ("missing", "yellow")
            screen.say(f"{mark:8}{finding.subject:12} {finding.text}", style)
            failed |= finding.needed and not finding.ok
    raise typer.Exit(int(failed))
