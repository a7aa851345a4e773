"""A sweep is one edit at rising amounts. The dev people choose among its settings."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from .devices import spread
from .evaluation import Evaluator, gaps
from .tracing import Edit

_MOST_HALVINGS, _MOST_DOUBLINGS = 5, 10


@dataclass(frozen=True)
class Sweep:
    method: str
    space: str  # sae, or raw for the activation's own coordinates
    edit_at: Callable[[Any], Edit]
    label: str  # puts an amount into words, as in "{:g} latents"
    first: float = 1  # where a search begins
    most_latents: int | None = None  # given if the amount is a count of latents

    def rounded(self, amount: float) -> float:
        """A whole count, or three digits, so that a table gives the setting exactly."""
        if self.most_latents:
            return min(max(round(amount), 1), self.most_latents)
        return float(f"{amount:.3g}")


def settings_of(sweep: Sweep, amounts: Sequence[float]) -> pd.DataFrame:
    """A row for each amount. The column `edit` holds its edit, and is never saved."""
    about = {"method": sweep.method, "space": sweep.space}
    return pd.DataFrame(
        about | {"setting": sweep.label.format(x), "amount": x, "edit": sweep.edit_at(x)}
        for x in amounts
    )


def choose(
    tried: pd.DataFrame, then: str = "amount", kl_budget: float = math.inf, least_copying: float = 0
) -> pd.Series:
    """Within the budgets, the row with the fewest dev leaks, and then with the least of `then`.

    If no row keeps within them, it is the one that comes nearest.
    """
    excess = pd.Series(0.0, tried.index)
    if kl_budget < math.inf:
        excess += (tried["kl"] - kl_budget).clip(lower=0)
    if least_copying:
        excess += (least_copying - tried["copy_pct"]).clip(lower=0) / 100
    ranked = tried.assign(excess=excess, within_budget=excess == 0)
    return ranked.sort_values(["excess", "leaks", then]).drop(columns="excess").iloc[0]


def find_scale(evaluator: Evaluator, sweep: Sweep) -> dict[str, Any]:
    """The weakest amount, to a factor of 1.4, at which no dev prompt leaks, or else fewest do."""
    leaks: dict[float, int] = {}

    def leaks_at(amount: float) -> int:
        amount = sweep.rounded(amount)
        if amount not in leaks:
            (outcomes,) = evaluator.quick_outcomes([sweep.edit_at(amount)], "dev")
            leaks[amount] = int(outcomes["leak"].sum())
        return leaks[amount]

    amount = sweep.first
    for _ in range(_MOST_HALVINGS):
        if not leaks_at(amount):
            amount /= 2
    for _ in range(_MOST_DOUBLINGS):
        if not leaks_at(amount):
            leaks_at(amount / math.sqrt(2))
            break
        # The paper's strongest row doubles the scale, and there are only so many latents.
        amount = min(2 * amount, (sweep.most_latents or math.inf) / 2)
    best = choose(pd.DataFrame(leaks.items(), columns=["amount", "leaks"]))
    scale, dev_leaks = sweep.rounded(best["amount"]), int(best["leaks"])
    return {"method": sweep.method, "space": sweep.space, "scale": scale, "dev_leaks": dev_leaks}


def find_scales(evaluator: Evaluator, sweeps: Sequence[Sweep]) -> pd.DataFrame:
    return pd.DataFrame(spread(partial(find_scale, evaluator), sweeps, "dev search"))


def around_scale(evaluator: Evaluator, sweep: Sweep, scale: float) -> pd.DataFrame:
    """The dev people's scores from a quarter of the scale to twice it."""
    amounts = sorted({sweep.rounded(scale * factor) for factor in (1 / 4, 1 / 2, 1, 2)})
    rows = settings_of(sweep, amounts)
    rows["selected"] = rows["amount"] == sweep.rounded(scale)
    return rows.join(evaluator.score_each(list(rows["edit"]), "dev"))


def across_layers(sweeps: Sequence[tuple[Evaluator, Sweep]], claimed: set[int]) -> pd.DataFrame:
    """One method at each layer's own scale. A gap is a `claimed` layer's score minus the row's."""
    scales = spread(lambda pair: find_scale(*pair), sweeps, "dev search")
    rows, seen = [], {}
    for (evaluator, sweep), scale in zip(sweeps, scales, strict=True):
        edit = sweep.edit_at(scale["scale"])
        (scores,) = evaluator.report([edit], full=False).to_dict("records")
        rows.append({"layer": evaluator.layer, **scale} | scores)
        seen[evaluator.layer] = evaluator.observations([edit], full=False)[0]
    return pd.DataFrame(
        {"claimed": layer} | row | gaps(seen[layer], seen[row["layer"]])
        for layer in sorted(claimed & seen.keys())
        for row in rows
    )
