"""`avo run`, and what every search shares with it: the flags, and a sitting's start and end."""

import inspect
import math
import shlex
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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

Connect = Callable[["Sitting", bool], list["Model"]]
Work = Callable[["Run", list["Model"], Callable[[str], None]], str]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
_MODELS = "A Claude id (default claude-opus-5-6), bedrock:ID, vertex:ID, openai:ID, responses:ID, tuner or replay:FILE."


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number above 0.")
    return value


def _temperature(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 2:
        raise typer.BadParameter("give a number from 0 to 2.")
    return value


@dataclass(frozen=True)
class Flags:
    """Those that `avo run` and `avo evolve` share."""

    task: Annotated[str | None, typer.Option(help=TASK_HELP)] = None
    name: NewName = None
    hours: Annotated[float | None, typer.Option(callback=_positive, help="Working time, over all sittings.")] = None
    max_cost: Annotated[float | None, typer.Option(callback=_positive, help="Dollars, over all sittings.")] = None
    max_steps: Annotated[int | None, typer.Option(min=1, help="Model replies, over all sittings.")] = None
    model: Annotated[str | None, typer.Option(help=_MODELS)] = None
    effort: Annotated[Effort | None, typer.Option(help="How hard the model thinks (default high).")] = None
    temperature: Annotated[float | None, typer.Option(callback=_temperature, help="Where the model takes one.")] = None
    max_output: Annotated[int | None, typer.Option(min=16, help="Tokens at which a reply is cut off.")] = None
    price: Annotated[str | None, typer.Option(metavar="IN,OUT", help="Dollars per million tokens.")] = None
    base_url: Annotated[str | None, typer.Option(help="Another server for the model.")] = None
    context: Annotated[
        int | None, typer.Option(min=4000, help="Tokens at which a conversation ends (default 160000).")
    ] = None
    origin: Origin = None
    resume: Annotated[Path | None, typer.Option(metavar="MEMORY.json", help="Resume the run of this file.")] = None
    allow_read: AllowRead = None
    via: JudgeVia = None
    ray: Ray = None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer is shown the fields of Flags in place of the command's first parameter."""
    shared = inspect.signature(Flags).parameters

    def spread(**given: Any) -> None:
        command(Flags(**{name: given.pop(name) for name in shared}), **given)

    _, *own = inspect.signature(command).parameters.values()
    spread.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared.values())}
    spread.__name__, spread.__doc__ = command.__name__, command.__doc__
    return spread


@with_flags
def run(flags: Flags) -> None:
    """Let the agent work on a task. The same command resumes, with the last sitting's flags as its defaults."""
    from avo import models
    from avo.agent.loop import work

    place, source, last = locate(flags)
    sit(
        flags,
        place,
        source,
        plan(flags, last),
        lambda sitting, resuming: [models.connect(sitting, resuming)],
        lambda opened, seated, _: work(opened, seated[0]),
    )


def locate(flags: Flags) -> tuple["Place", str | None, "Sitting | None"]:
    """The run, its task if one is named, and its last sitting."""
    from avo.memory.store import Store
    from avo.run.home import Place, home

    source = catalog.locate(flags.task) if flags.task else None
    if flags.resume:
        place = Place.of_checkpoint(flags.resume)
        if flags.name not in (None, place.name):
            raise UsageError(f"{flags.resume} belongs to the run {place.name}. Leave out --run.")
    elif source:
        place = Place(home(), flags.name or catalog.short_name(source))
    elif flags.name:
        place = Place.existing(flags.name)
    else:
        raise UsageError("Give --task TASK (`avo tasks` lists the built-in ones), or --resume MEMORY.json.")
    return place, source, Store(place.memory).memory.sitting if place.exists() else None


def plan(flags: Flags, last: "Sitting | None") -> "Sitting":
    from avo import models
    from avo.memory.events import Budget, Sitting

    if flags.base_url and not flags.base_url.startswith(("http://", "https://")):
        raise UsageError(f"--base-url {flags.base_url} is not a web address. Begin it with http:// or https://.")
    last = last or Sitting(model=models.DEFAULT, budget=Budget())
    chosen, budget = models.canonical(flags.model or last.model), last.budget
    kept = last if chosen == last.model else Sitting(model=chosen, budget=budget)
    return Sitting(
        model=chosen,
        budget=Budget(
            hours=flags.hours or budget.hours, cost=flags.max_cost or budget.cost, steps=flags.max_steps or budget.steps
        ),
        effort=flags.effort or kept.effort,
        temperature=kept.temperature if flags.temperature is None else flags.temperature,
        max_output=flags.max_output or kept.max_output,
        price=_price(flags.price) if flags.price else kept.price,
        base_url=flags.base_url or kept.base_url,
        context=flags.context or kept.context,
        allow_read=[str(path) for path in flags.allow_read] if flags.allow_read else last.allow_read,
    )


def sit(flags: Flags, place: "Place", source: str | None, sitting: "Sitting", connect: Connect, work: Work) -> None:
    from avo.run.opening import open_run
    from avo.views.live import Screen

    route = Route(flags.via, flags.ray)
    try:
        with Screen() as screen:
            parent = place.origin(flags.origin)
            seated = _connect(connect, sitting, None if place.route(route).far else source, place.exists())
            with open_run(
                place,
                source,
                say=screen.say,
                progress=screen.progress,
                allow_read=flags.allow_read or (),
                route=route,
                needs_device=True,
                origin=parent,
            ) as opened:
                _begin(opened, sitting, seated, screen)
                _see_through(opened, work, seated, screen)
    except KeyboardInterrupt:
        with suppress(OSError):  # after SIGHUP there is no terminal
            print(
                f"Stopped and saved. {_again(place, sitting)}" if place.exists() else "Stopped before a run was made."
            )
        raise


def _again(place: "Place", sitting: "Sitting | None") -> str:
    command = f"avo evolve --method {sitting.method}" if sitting and sitting.search else "python -m avo.agent"
    return f"Resume with: {command} --resume {shlex.quote(str(place.memory / 'memory.json'))}"


def _price(text: str) -> tuple[float, float]:
    try:
        read, written = map(float, text.split(","))
        if 0 <= read < math.inf and 0 <= written < math.inf:
            return read, written
    except ValueError:
        pass
    raise UsageError(f"--price {text} is not two prices. Give dollars per million tokens in and out, such as 4,20.")


def _connect(connect: Connect, sitting: "Sitting", source: str | None, resuming: bool) -> list["Model"]:
    """A task that cannot run here is the greater obstacle, so it is named before a missing key."""
    from avo.judge.client import Judge
    from avo.judge.protocol import Prepare

    try:
        return connect(sitting, resuming)
    except AvoError:
        if source:
            with Judge(source) as judge:
                judge.ask(Prepare(self_test=False))
        raise


def _begin(run: "Run", sitting: "Sitting", seated: list["Model"], screen: "Screen") -> None:
    from avo import knowledge
    from avo.run import wording
    from avo.views.live import Reporter

    if (last := run.memory.sitting) and last.method != sitting.method:
        screen.say(
            f"The method changes from {last.method} to {sitting.method}. The champion, {run.memory.champion}, the "
            "attempts and the budgets carry over. To compare methods, give each a --run of its own.",
            "yellow",
        )
    run.record(sitting)
    assert run.memory.standing
    machine = run.memory.standing.machine
    lines = [f"method: {sitting.method}"] * bool(sitting.search)
    for text, count in Counter(model.description for model in seated).items():
        lines.append(f"model{f' of {count} of the {len(seated)} islands' * (len(seated) > 1)}: {text}")
    screen.say("\n".join([*lines, f"device: {machine.device}", f"sandbox: {machine.sandbox}"]))
    if any(model.window for model in seated) and sitting.budget.cost is None:
        screen.say(
            "There is no cap on the spend: --max-cost sets one. After ten minutes each step shows where it is heading.",
            "yellow",
        )
    if run.memory.task.device == "cuda" and not sitting.one_shot and (missing := knowledge.missing()):
        screen.say(f"The knowledge base lacks {', '.join(missing)}. `avo kb fetch` downloads them.", "yellow")
    screen.say(wording.standing(run.memory.standing))
    run.watchers.append(Reporter(run, screen))


def _see_through(run: "Run", work: Work, seated: list["Model"], screen: "Screen") -> None:
    from avo.memory.events import Stopped
    from avo.run import wording
    from avo.views import status

    try:
        reason = work(run, seated, lambda text: screen.say(text, "yellow"))
        run.record(Stopped(reason=reason))
        screen.say(reason)
        if not run.memory.verified and run.memory.champion != "v0":
            screen.say(wording.standing(run.measure_champion(verify=True), held_out=True))
    except KeyboardInterrupt:
        run.record(Stopped(reason="Interrupted."))
        raise
    except AvoError as error:
        run.record(Stopped(reason=str(error)))
        raise AvoError(f"{error}\nThe run is saved. {_again(run.place, run.memory.sitting)}") from error
    screen.say(f"{status.result(run.memory)}\nIts history: git -C {shlex.quote(str(run.place.workspace))} log", "bold")
