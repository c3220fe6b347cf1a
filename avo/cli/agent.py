"""`avo run`: a sitting of the agent."""

import math
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from avo.cli.options import TASK_HELP, AllowRead, JudgeVia, NewName, Origin, Ray
from avo.errors import AvoError, UsageError
from avo.judge.transports import Route
from avo.tasks import catalog

if TYPE_CHECKING:
    from avo.memory.events import Sitting
    from avo.models.model import Model
    from avo.run.home import Place
    from avo.run.run import Run
    from avo.views.live import Screen

Effort = Literal["low", "medium", "high", "xhigh", "max"]
_MODELS = "A Claude id (default claude-opus-5-6), bedrock:ID, vertex:ID, openai:ID, responses:ID, tuner or replay:FILE."


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number above 0.")
    return value


def run(
    task: Annotated[str | None, typer.Option(help=TASK_HELP)] = None,
    name: NewName = None,
    hours: Annotated[float | None, typer.Option(callback=_positive, help="Working time, over all sittings.")] = None,
    max_cost: Annotated[float | None, typer.Option(callback=_positive, help="Dollars, over all sittings.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Model replies, over all sittings.")] = None,
    model: Annotated[str | None, typer.Option(help=_MODELS)] = None,
    effort: Annotated[Effort | None, typer.Option(help="How hard the model thinks (default high).")] = None,
    price: Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars per million tokens.")] = None,
    base_url: Annotated[str | None, typer.Option(help="Another server for the model.")] = None,
    context: Annotated[
        int | None, typer.Option(min=4000, help="Tokens at which a conversation ends (default 160000).")
    ] = None,
    origin: Origin = None,
    resume: Annotated[Path | None, typer.Option(metavar="MEMORY.json", help="Resume the run of this file.")] = None,
    allow_read: AllowRead = None,
    via: JudgeVia = None,
    ray: Ray = None,
) -> None:
    """Let the agent work on a task. The same command resumes, with the last sitting's flags as its defaults."""
    from avo import models
    from avo.memory.events import Budget, Sitting
    from avo.memory.store import Store
    from avo.run.home import Place, home
    from avo.run.opening import open_run
    from avo.views.live import Screen

    source, route = catalog.locate(task) if task else None, Route(via, ray)
    if resume:
        place = Place.of_checkpoint(resume)
        if name not in (None, place.name):
            raise UsageError(f"{resume} belongs to the run {place.name}. Leave out --run.")
    elif source:
        place = Place(home(), name or catalog.short_name(source))
    elif name:
        place = Place.existing(name)
    else:
        raise UsageError("Give --task TASK (`avo tasks` lists the built-in ones), or --resume MEMORY.json.")
    last = (place.exists() and Store(place.memory).memory.sitting) or Sitting(model=models.DEFAULT, budget=Budget())
    chosen = models.canonical(model or last.model)
    kept = last if chosen == last.model else Sitting(model=chosen, budget=last.budget)
    sitting = Sitting(
        model=chosen,
        budget=Budget(
            hours=hours or last.budget.hours, cost=max_cost or last.budget.cost, steps=max_steps or last.budget.steps
        ),
        effort=effort or kept.effort,
        price=_price(price) if price else kept.price,
        base_url=base_url or kept.base_url,
        context=context or kept.context,
        allow_read=[str(path) for path in allow_read] if allow_read else last.allow_read,
    )
    if base_url and not base_url.startswith(("http://", "https://")):
        raise UsageError(f"--base-url {base_url} is not a web address. Begin it with http:// or https://.")
    try:
        with Screen() as screen:
            parent, seat = (
                place.origin(origin),
                _connect(sitting, None if place.route(route).far else source, place.exists()),
            )
            with open_run(
                place,
                source,
                say=screen.say,
                progress=screen.progress,
                allow_read=allow_read or (),
                route=route,
                needs_device=True,
                origin=parent,
            ) as opened:
                _sit(opened, sitting, seat, screen)
    except KeyboardInterrupt:
        with suppress(OSError):  # after SIGHUP there is no terminal
            print(f"Stopped and saved. {_again(place)}" if place.exists() else "Stopped before a run was made.")
        raise


def _again(place: "Place") -> str:
    return f"Resume with: python -m avo.agent --resume {shlex.quote(str(place.memory / 'memory.json'))}"


def _price(text: str) -> tuple[float, float]:
    try:
        read, written = map(float, text.split(","))
        if 0 <= read < math.inf and 0 <= written < math.inf:
            return read, written
    except ValueError:
        pass
    raise UsageError(f"--price {text} is not two prices. Give dollars per million tokens in and out, such as 4,20.")


def _connect(sitting: "Sitting", source: str | None, resuming: bool) -> "Model":
    """A task that cannot run here is the greater obstacle, so it is named before a missing key."""
    from avo import models
    from avo.judge.client import Judge
    from avo.judge.protocol import Prepare

    try:
        return models.connect(sitting, resuming)
    except AvoError:
        if source:
            with Judge(source) as judge:
                judge.ask(Prepare(self_test=False))
        raise


def _sit(run: "Run", sitting: "Sitting", model: "Model", screen: "Screen") -> None:
    from avo import knowledge
    from avo.agent.loop import work
    from avo.memory.events import Stopped
    from avo.run import wording
    from avo.views import status
    from avo.views.live import Reporter

    run.record(sitting)
    assert run.memory.standing
    machine = run.memory.standing.machine
    screen.say(f"model: {model.description}\ndevice: {machine.device}\nsandbox: {machine.sandbox}")
    if model.window and sitting.budget.cost is None:
        screen.say(
            "There is no cap on the spend: --max-cost sets one. After ten minutes each step shows where it is heading.",
            "yellow",
        )
    if run.memory.task.device == "cuda" and (missing := knowledge.missing()):
        screen.say(f"The knowledge base lacks {', '.join(missing)}. `avo kb fetch` downloads them.", "yellow")
    screen.say(wording.standing(run.memory.standing))
    run.watchers.append(Reporter(run, screen))
    try:
        reason = work(run, model)
        run.record(Stopped(reason=reason))
        screen.say(reason)
        if not run.memory.verified and run.memory.champion != "v0":
            screen.say(wording.standing(run.measure_champion(verify=True), held_out=True))
    except KeyboardInterrupt:
        run.record(Stopped(reason="Interrupted."))
        raise
    except AvoError as error:
        run.record(Stopped(reason=str(error)))
        raise AvoError(f"{error}\nThe run is saved. {_again(run.place)}") from error
    screen.say(f"{status.result(run.memory)}\nIts history: git -C {shlex.quote(str(run.place.workspace))} log", "bold")
