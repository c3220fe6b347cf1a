"""A method is an operator and a population."""

from collections.abc import Callable

from avo import models
from avo.errors import UsageError
from avo.evolve import agents, operators
from avo.evolve.crew import Crew
from avo.evolve.ledger import Ledger
from avo.evolve.operators import Operator
from avo.evolve.populations import Archipelago, Elites, Population, Seed
from avo.evolve.sampling import Sampling
from avo.memory.events import Search, Seat, Sitting
from avo.models.model import Model
from avo.run.run import Run

ONE_SHOT: dict[str, tuple[Operator, Callable[[Search], Population]]] = {
    "best-of-n": (operators.free, lambda _: Seed()),
    "free": (operators.free, lambda _: Elites(1)),
    "insight": (operators.insight, lambda _: Elites(1)),
    "full": (operators.full, lambda search: Elites(search.population)),
    "islands": (
        operators.inspired,
        lambda search: Archipelago(search.islands, search.bins, search.migration_interval, search.migration_rate),
    ),
}
ON_ISLANDS = ("islands", "agents")


def connect(sitting: Sitting, resuming: bool = False) -> list[Model]:
    """A model for each island. Each has one at least, and the rest go by weight."""
    search = sitting.search
    assert search
    seats = search.seats or [Seat(model=sitting.model)]
    for seat in seats:
        if seat.model == "tuner" or (seat.model.startswith("replay:") and not sitting.one_shot):
            raise UsageError(
                f"--method {search.method} cannot use {seat.model}. Name a language model, or use `avo run`."
            )
    given = [seat.model_dump(exclude={"weight"}, exclude_none=True) for seat in seats]
    connected = [models.connect(sitting.model_copy(update=flags), resuming) for flags in given]
    shares = list(range(len(seats)))
    while search.method in ON_ISLANDS and len(shares) < search.islands:
        shares.append(max(range(len(seats)), key=lambda index: seats[index].weight / (shares.count(index) + 1)))
    return [connected[index] for index in shares]


def work(run: Run, island_models: list[Model], say: Callable[[str], None]) -> str:
    """One sitting, which is recorded already. Returns why it stopped."""
    assert run.memory.sitting and run.memory.sitting.search
    search = run.memory.sitting.search
    if saved := run.checkout("champion"):
        say(f"The working files follow the champion from here on. What was there is kept as {saved}.")
    crew = Crew(run)
    if crew.size > 1:
        say(f"Verdicts are spread over {crew.size} devices.")
    if search.method == "agents":
        return agents.work(crew, island_models)
    operator, populate = ONE_SHOT[search.method]
    return Sampling(search, operator, Ledger(run, lambda: populate(search)), island_models, say).work(crew)
