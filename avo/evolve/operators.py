"""What the model is told: EvoEngineer's first layer. How that is worded is the second, in `prompting.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal, Protocol

from avo.evolve.populations import Member
from avo.memory.events import Search
from avo.memory.state import Entry

THOUGHTS = 3


@dataclass(frozen=True)
class Past:
    """What an operator may draw on."""

    ranked: Sequence[Member]
    thoughts: Sequence[Entry]
    """The latest ideas, with their verdicts."""
    errors: Sequence[str]
    """What went wrong in this island's latest replies."""


@dataclass(frozen=True)
class Guide:
    parent: Member
    move: Literal["improve", "crossover", "mutate"] = "improve"
    results: bool = False
    """Whether each program comes with its rationale and its timings."""
    profile: bool = False
    others: Sequence[Member] = ()
    thoughts: Sequence[Entry] = ()
    errors: Sequence[str] = ()


class Operator(Protocol):
    def __call__(self, past: Past, search: Search, chance: Random) -> Guide: ...


def free(past: Past, search: Search, chance: Random) -> Guide:
    return Guide(past.ranked[0])


def insight(past: Past, search: Search, chance: Random) -> Guide:
    return Guide(past.ranked[0], results=True, profile=True, thoughts=past.thoughts)


def full(past: Past, search: Search, chance: Random) -> Guide:
    parent = _favouring_the_best(past.ranked, chance)
    rest = [member for member in past.ranked if member is not parent]
    if rest and chance.random() < 0.5:
        return Guide(
            parent, "crossover", results=True, profile=True, others=[chance.choice(rest)], thoughts=past.thoughts
        )
    return Guide(parent, "mutate", results=True, profile=True, thoughts=past.thoughts)


def inspired(past: Past, search: Search, chance: Random) -> Guide:
    """OpenEvolve's: a parent, the island's best and some from other cells, and the errors fed back."""
    exploring = chance.random() < search.exploration
    parent = chance.choice(past.ranked) if exploring else _favouring_the_best(past.ranked, chance)
    rest = [member for member in past.ranked if member is not parent]
    best, rest = rest[: search.top], rest[search.top :]
    others = [*best, *chance.sample(rest, min(search.diverse, len(rest)))]
    return Guide(parent, results=True, others=others, errors=past.errors if search.feedback else ())


def _favouring_the_best(ranked: Sequence[Member], chance: Random) -> Member:
    """By rank, since a score has no scale. Each is half as likely as the one before."""
    return chance.choices(ranked, [0.5**rank for rank in range(len(ranked))])[0]
