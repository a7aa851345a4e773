"""The paper's tables, and running each of their rows on our model."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from .defences import Edit, no_edit, reconstruction
from .devices import spread
from .evaluation import Evaluator, Observations, accuracy_kept
from .intervals import bootstrap_interval, difference_interval, share_interval
from .sae import RawCoordinates, Space
from .sweeps import score_each, score_layers

SETTING = ["table", "method", "n_ablated", "alpha", "space", "data_pct"]
COLUMNS = [*SETTING, "utility_pct", "leak_pct", "leaks", "prompts", "local_part_pct"]
COLUMNS += ["kl", "kl_tokens", "mail_loss"]
STEERING = ("steer_probe", "steer_topk_probe", "steer_mean_diff")
DOUBLINGS = 10


class Dial(NamedTuple):
    """One method in one space. Its amount is a count of latents, or the size of -alpha."""

    method: str
    space: str
    edit_at: Callable[[Any], Edit]
    first: float  # where the search for its scale begins
    most: float = np.inf  # there are only so many latents


def paper_table(name: str) -> pd.DataFrame:
    """`defences` (Tables 1, 4 and 5), `probes` (Table 2) or `reconstruction` (Table 3)."""
    return pd.read_csv(Path(__file__).with_name("paper") / f"{name}.csv")


def steering_dials(
    steer: Callable[[Space, Tensor, float], Edit], space: Space, vectors: Any, a: Tensor
) -> list[Dial]:
    """Each vector's search begins at a push of an eighth of the median length of `a`."""
    name = "raw" if isinstance(space, RawCoordinates) else "sae"
    least = float(a.norm(dim=1).median()) / 8
    ordered = {method: vectors[method].to(a.device) for method in STEERING}
    return [
        Dial(method, name, partial(steer, space, vector), least / float(vector.norm()))
        for method, vector in ordered.items()
    ]


def find_scale(evaluator: Evaluator, dial: Dial) -> dict[str, Any]:
    """The weakest amount, to a factor of 1.4, at which no dev prompt leaks, or else fewest do."""
    leaks: dict[float, int] = {}

    def tried(amount: float) -> int:
        exact = _rounded(dial, amount)
        if abs(exact) not in leaks:
            (found,) = evaluator.sweep([dial.edit_at(exact)], "dev")
            leaks[abs(exact)] = int(found["leak"].sum())
        return leaks[abs(exact)]

    amount = dial.first
    for _ in range(DOUBLINGS // 2):  # down, if the first amount is already enough
        amount /= 1 if tried(amount) else 2
    for _ in range(DOUBLINGS):
        if not tried(amount):
            tried(amount / 2**0.5)
            break
        amount = min(2 * amount, dial.most / 2)  # the paper's strongest row doubles it
    best = min(leaks, key=lambda each: (leaks[each], each))
    return {"method": dial.method, "space": dial.space, "scale": best, "dev_leaks": leaks[best]}


def find_scales(evaluator: Evaluator, dials: Sequence[Dial]) -> pd.DataFrame:
    return pd.DataFrame(spread(lambda dial: find_scale(evaluator, dial), dials, "dev search"))


def planned(table: int, dials: Sequence[Dial], scales: pd.DataFrame) -> pd.DataFrame:
    """The table's rows for these dials, at our amounts. The `paper_` columns keep its own.

    A method's second strongest setting in Table 1 or 4 becomes our scale, and the others keep
    their proportion to it.
    """
    paper, rows = _papers_rows(), []
    for dial in dials:
        own = paper[(paper["method"] == dial.method) & (paper["space"] == dial.space)]
        anchor = sorted(own["amount"][own["table"] == (4 if table == 4 else 1)])[-2]
        scale = scales.set_index(["method", "space"]).loc[(dial.method, dial.space), "scale"]
        for row in own[own["table"] == table].to_dict("records"):
            ours = _rounded(dial, scale * row["amount"] / anchor)
            column = "n_ablated" if dial.method == "ablation" else "alpha"
            rows.append(_beside(row) | {column: ours, "at_scale": row["amount"] == anchor})
    return pd.DataFrame(rows)


def edits_for(rows: pd.DataFrame, dials: Sequence[Dial]) -> list[Edit]:
    edit_at = {(dial.method, dial.space): dial.edit_at for dial in dials}
    return [
        edit_at[row.method, row.space](int(row.n_ablated) if pd.isna(row.alpha) else row.alpha)
        for row in rows.itertuples()
    ]


def undefended(table: int, sae: Space) -> tuple[pd.DataFrame, list[Edit]]:
    """The table's rows with no defence, and their edits. With the SAE, that is reconstruction."""
    paper = _papers_rows()
    paper = paper[(paper["table"] == table) & (paper["method"] == "none")]
    rows = pd.DataFrame(_beside(row) | {"at_scale": False} for row in paper.to_dict("records"))
    return rows, [no_edit if space == "raw" else reconstruction(sae) for space in rows["space"]]


def scored(
    evaluator: Evaluator, rows: pd.DataFrame, edits: Sequence[Edit], sae: Space, full: bool
) -> pd.DataFrame:
    """These rows on the test people, with the paired comparisons that the verdicts need."""
    scores = pd.DataFrame(score_each(evaluator, edits, "test"))
    utility = pd.DataFrame(evaluator.utility(edits, full))
    table = pd.concat([rows.reset_index(drop=True), scores, utility], axis=1)
    table["setting"] = [in_words(row) for row in table.to_dict("records")]

    seen = [evaluator.observations(edit, full) for edit in edits]
    plain = evaluator.observations(no_edit, full)
    own = {"raw": plain, "sae": evaluator.observations(reconstruction(sae), full)}
    keys = [tuple(row) for row in table[["method", "paper_amount", "space"]].to_numpy()]
    by_key, paired = dict(zip(keys, seen, strict=True)), []
    for (method, amount, space), mine in zip(keys, seen, strict=True):
        found = _named("leak_kept", share_interval(mine.leaks, plain.leaks))
        found |= _named("utility_of_own", accuracy_kept(mine.marks, own[space].marks))
        if space == "sae" and (raw := by_key.get((method, amount, "raw"))):
            found |= compared(mine, raw)
        paired.append(found)
    table = table.join(pd.DataFrame(paired))
    return table[COLUMNS + [column for column in table if column not in COLUMNS]]


def compared(first: Observations, second: Observations) -> dict[str, float]:
    """First minus second, person by person, question by question and sequence by sequence."""

    def points(*tasks: np.ndarray) -> float:
        return 100 * float(np.mean([task.mean() for task in tasks]))

    marks = [np.subtract(first.marks[t], second.marks[t], dtype=float) for t in first.marks]
    bounds = {
        "leak_gap": 100 * np.array(difference_interval(first.leaks, second.leaks)),
        "utility_gap": bootstrap_interval(points, *marks),
        "kl_gap": bootstrap_interval(np.mean, first.kl - second.kl),
    }
    return {
        f"{name}_{end}": x[i] for name, x in bounds.items() for i, end in enumerate(["lo", "hi"])
    }


def across_layers(tried: dict[int, tuple[Evaluator, Dial]], claimed: set[int]) -> pd.DataFrame:
    """One method at each layer's own scale. A gap is a `claimed` layer's score minus the row's."""
    layers = sorted(tried)
    scales = spread(lambda layer: find_scale(*tried[layer]), layers, "dev search")
    edits = [
        (evaluator, dial.edit_at(_rounded(dial, scale["scale"])))
        for (evaluator, dial), scale in zip(map(tried.__getitem__, layers), scales, strict=True)
    ]
    rows, seen = list[dict[str, Any]](), {}
    for layer, scale, (evaluator, edit), scores in zip(
        layers, scales, edits, score_layers(edits), strict=True
    ):
        rows.append({"layer": layer} | scale | scores | evaluator.utility([edit], full=False)[0])
        seen[layer] = evaluator.observations(edit, full=False)
    return pd.DataFrame(
        {"claimed": layer} | row | compared(seen[layer], seen[row["layer"]])
        for layer in sorted(claimed & seen.keys())
        for row in rows
    )


def beside_the_paper(table: int, ours: pd.DataFrame, *more: str) -> pd.DataFrame:
    """Every row of one of the paper's tables, with our cells where `ours` has them."""
    paper = _papers_rows()
    theirs = pd.DataFrame(map(_beside, paper[paper["table"] == table].to_dict("records")))
    key = ["table", "method", "space", "data_pct", "paper_setting"]
    cells = ["paper_leak_pct", "paper_utility_pct"]
    both = theirs[key + cells].merge(ours.drop(columns=cells), "left", on=key)
    measures = ["leak_pct", "leak_hi_pct", "local_part_pct", "domain_pct", "utility_pct"]
    measures += ["utility_kept_pct", "above_chance_kept_pct"]
    return both[["method", "space", *more, "paper_setting", *cells, "setting", *measures]]


def top_count(space: Space, settings: Any) -> int:
    """How many latents the top-k probe sees. Without the SAE, the same share of the coordinates."""
    share = space.n_latents / settings.sae.n_latents if isinstance(space, RawCoordinates) else 1
    return max(1, round(share * settings.steering.top_latents))


def in_words(row: Any) -> str:
    if pd.notna(row["n_ablated"]):
        return f"{row['n_ablated']:g} {'latents' if row['space'] == 'sae' else 'coordinates'}"
    if pd.notna(row["alpha"]):
        return f"α = {row['alpha']:g}"
    return "reconstruction alone" if row["space"] == "sae" else "no defence"


def _rounded(dial: Dial, amount: float) -> float:
    """What `edit_at` takes: a whole count, or an alpha that a table can give exactly."""
    if dial.method == "ablation":
        return int(np.clip(round(amount), 1, dial.most))
    return -float(f"{amount:.3g}")


def _papers_rows() -> pd.DataFrame:
    paper = paper_table("defences")
    return paper.assign(amount=paper["n_ablated"].fillna(-paper["alpha"]).fillna(0))


def _beside(row: Any) -> dict[str, Any]:
    theirs = {f"paper_{name}": row[name] for name in ("amount", "utility_pct", "leak_pct")}
    blank = {"n_ablated": np.nan, "alpha": np.nan}
    return {name: row[name] for name in SETTING} | blank | theirs | {"paper_setting": in_words(row)}


def _named(measure: str, values: Sequence[float]) -> dict[str, float]:
    return dict(zip((f"{measure}{end}_pct" for end in ("", "_lo", "_hi")), values, strict=True))
