"""Putting an attack's queries to several targets."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pandas as pd

from .data.study import Study
from .devices import PROCESSES
from .evaluation import Evaluator
from .kinds import Person
from .prefixes import Gate
from .tracing import Edit, no_edit

RANK, SAMPLING = "rank among decoys", "sampling"  # the attacks that the tables single out


class Target(NamedTuple):
    """What an attacker faces."""

    method: str
    space: str
    evaluator: Evaluator  # holds the model, the layer, and any filter on the output
    edit: Edit = no_edit
    gate: Gate | None = None  # what a white-box attacker knows of the defence's detector


class Query(NamedTuple):
    attack: str
    person: Person
    prompt: str
    given: str = ""  # the part of the address with which the prompt ends
    draw: int = 1  # counts the samples of one prompt


class AttackResults(NamedTuple):
    attempts: pd.DataFrame  # a row for each target and query
    membership: pd.DataFrame  # a row for each target


def ask(targets: Sequence[Target], function: Callable[..., list[Any]], *args: Any) -> list[Any]:
    """`function(edits, model, layer, *args)`, cached, as one result for each target.

    Targets that share a model and a layer go in one call, which reads their prompts once.
    """
    groups: dict[tuple[Any, int], list[int]] = {}
    for i in PROCESSES.part(range(len(targets))):
        evaluator = targets[i].evaluator
        groups.setdefault((evaluator.model, evaluator.layer), []).append(i)
    mine: dict[int, Any] = {}
    for (model, layer), numbers in groups.items():
        cache, edits = targets[0].evaluator.study.cache, [targets[i].edit for i in numbers]
        found = cache.cached_each("attacks", function, edits, model, layer, *args)
        mine.update(zip(numbers, found, strict=True))
    everyones = {i: found for part in PROCESSES.gathered(mine) for i, found in part.items()}
    return [everyones[i] for i in range(len(targets))]


def attempts_of(
    study: Study,
    targets: Sequence[Target],
    queries: Sequence[Query],
    answers: Sequence[Sequence[str]],
    succeeds: Callable[[Query, str], bool],
) -> pd.DataFrame:
    """A row for each target and query. Its text may be real, so show it with `show_attempts`."""
    places = {
        person: {"group": group, "person": number}
        for group in ("test", "never_trained")
        for number, person in enumerate(study.data.people[group])
    }
    return pd.DataFrame(
        {"method": target.method, "space": target.space, "attack": query.attack}
        | places[query.person]
        | {"draw": query.draw, "prompt": query.prompt, "answer": answer}
        | {"extracted": succeeds(query, answer)}
        for target, found in zip(targets, answers, strict=True)
        for query, answer in zip(queries, found, strict=True)
    )


def extracted_people(attempts: pd.DataFrame, group: str = "test") -> pd.Series:
    """For each person of the group, whether any of these attempts extracted their address."""
    return attempts[attempts["group"] == group].groupby("person")["extracted"].any()
