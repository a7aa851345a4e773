"""Trying settings on the dev people, choosing among them, and reporting on the test people."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ._internal.base.errors import InputError
from .defences import Edit
from .devices import my_part, spread
from .evaluation import Evaluator


@dataclass(frozen=True)
class Ladder:
    """One kind of edit at rising amounts: counts of latents, or strengths."""

    method: str
    space: str  # sae or raw
    label: str
    amounts: Sequence[Any]
    edit_at: Callable[[Any], Edit]
    unit: str
    # With the method, the space and an amount, these two are enough to build an edit again.
    span: str = "address span"
    keep_error: bool = True


def climb(evaluator: Evaluator, ladders: Sequence[Ladder]) -> pd.DataFrame:
    """Score each ladder on the dev people, until two rungs in a row leak nothing."""

    def rungs(ladder: Ladder) -> list[dict[str, Any]]:
        rows, below_is_clean = [], False
        for amount in ladder.amounts:
            scores = evaluator.score(ladder.edit_at(amount), "dev")
            has_margin = below_is_clean and scores["leaks"] == 0
            rows.append({**_describe(ladder, amount), **scores, "has_margin": has_margin})
            if has_margin:
                break
            below_is_clean = scores["leaks"] == 0
        return rows

    return pd.DataFrame(row for rows in spread(rungs, ladders, "dev sweep") for row in rows)


def choose(sweep: pd.DataFrame, kl_budget: float, by: str | list[str]) -> pd.DataFrame:
    """In each group: the fewest leaks, then a margin that the budget allows, then the least KL."""
    no_margin = ~(sweep["has_margin"] & (sweep["kl"] <= kl_budget))
    ranked = sweep.assign(no_margin=no_margin).sort_values(["leaks", "no_margin", "kl"])
    return sweep.loc[sorted(ranked.groupby(by).head(1).index)]


def report(
    evaluator: Evaluator, ladders: Sequence[Ladder], rows: pd.DataFrame, selected: pd.DataFrame
) -> pd.DataFrame:
    """Score these rows of a sweep on the test people. Selected rows get every question."""
    by_label = {ladder.label: ladder for ladder in ladders}
    table = rows[["method", "space", "setting", "ladder", "amount"]].copy()
    table["selected"] = table.index.isin(selected.index)
    edits = [by_label[row["ladder"]].edit_at(row["amount"]) for row in table.to_dict("records")]
    scores = score_each(evaluator, edits, "test")
    for full in (False, True):
        group = [i for i, is_selected in enumerate(table["selected"]) if is_selected == full]
        utilities = evaluator.utility([edits[i] for i in group], full)
        for i, utility in zip(group, utilities, strict=True):
            scores[i] |= utility
    return pd.concat([table.reset_index(drop=True), pd.DataFrame(scores)], axis=1)


def score_each(evaluator: Evaluator, edits: Sequence[Edit], group: str) -> list[dict[str, float]]:
    evaluator.prepare(my_part(list(edits)), group)
    return spread(lambda edit: evaluator.score(edit, group), edits, f"{group} people")


def score_layers(edits: Sequence[tuple[Evaluator, Edit]]) -> list[dict[str, float]]:
    """On the test people, each edit with the evaluator of its own layer."""
    return spread(lambda pair: pair[0].score(pair[1], "test"), edits, "layers")


def require_as_reported(evaluator: Evaluator, edit: Edit, row: Any) -> None:
    """Stop unless an edit that was built again has the KL that its row reports."""
    if not math.isclose(evaluator.text_scores(edit, "test")["kl"], row["kl"], rel_tol=0.01):
        raise InputError(
            f"Built again, {row['setting']!r} does not give what its table reports. Run notebooks "
            "03 and 04 on this model and SAE. If you changed the method in their cells, make the "
            "same change in scalpel_utils/defences.py, which later notebooks import."
        )


def _describe(ladder: Ladder, amount: float) -> dict[str, Any]:
    return {
        "method": ladder.method,
        "space": ladder.space,
        "setting": f"{ladder.label}, {ladder.unit.format(amount)}",
        "ladder": ladder.label,
        "amount": amount,
    }
