"""The paper's tables, and running each of their rows on our model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..evaluation import Evaluator, accuracy_kept, gaps, with_interval
from ..intervals import share_interval
from ..records import read_record
from ..sweeps import Sweep
from ..tracing import Edit, no_edit

_SETTING = ["table", "method", "n_ablated", "alpha", "space", "data_pct"]


def paper_table(name: str) -> pd.DataFrame:
    """`defences` (Tables 1, 4 and 5), `probes` (Table 2) or `reconstruction` (Table 3).

    `second_model` is ours: the published run whose rows stand beside the paper's Table 4.
    """
    return pd.read_csv(Path(__file__).with_name(f"{name}.csv"))


def planned(table: int, sweeps: Sequence[Sweep], scales: pd.DataFrame) -> pd.DataFrame:
    """The table's rows for these sweeps, at our amounts. The `paper_` columns keep its own.

    A method's second strongest setting in Table 1 or 4 becomes our scale, and the others keep
    their proportion to it.
    """
    paper, rows = _papers_rows(), []
    for sweep in sweeps:
        own = paper[(paper["method"] == sweep.method) & (paper["space"] == sweep.space)]
        anchor = sorted(own["paper_amount"][own["table"] == (4 if table == 4 else 1)])[-2]
        scale = scales.set_index(["method", "space"])["scale"][sweep.method, sweep.space]
        for row in own[own["table"] == table].to_dict("records"):
            amount = sweep.rounded(scale * row["paper_amount"] / anchor)
            ours: Any = {"n_ablated": amount} if sweep.most_latents else {"alpha": -amount}
            ours |= {"at_scale": row["paper_amount"] == anchor, "edit": sweep.edit_at(amount)}
            rows.append(row | ours)
    return pd.DataFrame(rows)


def undefended(table: int, reconstruction: Edit) -> pd.DataFrame:
    """The table's rows with no defence. With the SAE, its reconstruction is still written back."""
    rows = _papers_rows().query("table == @table and method == 'none'")
    edits: Any = [reconstruction if space == "sae" else no_edit for space in rows["space"]]
    return rows.assign(at_scale=False, edit=edits)


def scored(
    evaluator: Evaluator, rows: pd.DataFrame, reconstruction: Edit, full: bool
) -> pd.DataFrame:
    """These rows on the test people, with the paired comparisons that the verdicts need."""
    table = rows.reset_index(drop=True).join(evaluator.report(list(rows["edit"]), full))
    table["setting"] = [_in_words(row) for row in table.to_dict("records")]

    plain, spliced, *seen = evaluator.observations([no_edit, reconstruction, *table["edit"]], full)
    baselines = {"raw": plain, "sae": spliced}
    keys = list(zip(table["method"], table["paper_amount"], table["space"], strict=True))
    paired = []
    for (method, amount, space), ours in zip(keys, seen, strict=True):
        found = with_interval("leak_kept", share_interval(ours.leaks, plain.leaks))
        found |= with_interval("utility_of_own", accuracy_kept(ours.marks, baselines[space].marks))
        if space == "sae" and (method, amount, "raw") in keys:
            found |= gaps(ours, seen[keys.index((method, amount, "raw"))])
        paired.append(found)
    return table.join(pd.DataFrame(paired))


def as_defences(published: pd.DataFrame) -> pd.DataFrame:
    """Scored rows as defences.csv holds them. The row at a method's scale is the selected one."""
    rows = published.query("method != 'none'")
    rows = rows.assign(selected=rows["at_scale"], variant="paper")
    rows["setting"] = "as published, " + rows["setting"]
    comparisons = rows.filter(regex="^paper_|_gap_|^leak_kept|^utility_of_own|^at_scale").columns
    return rows.drop(columns=[*comparisons, "table", "n_ablated", "alpha", "data_pct"])


def control(evaluator: Evaluator, rows: pd.DataFrame) -> pd.DataFrame:
    """Settings that are in none of the paper's tables, scored for defences.csv."""
    scores = evaluator.for_controls().report(list(rows["edit"]), full=False)
    rows = rows.drop(columns="amount").reset_index(drop=True)
    return rows.join(scores).assign(selected=False, variant="paper")


def rows_of_run(folder: Path) -> pd.DataFrame:
    """A finished run's rows for Table 4, with the name of its model and where they came from."""
    record, path = read_record(folder / "run.json"), folder / "tables" / "published_steering.csv"
    if not record or not path.is_file() or record["settings"]["protocol"]["table"] != 4:
        raise InputError(f"{folder} holds no run of notebooks 03 and 04 with protocol.table = 4.")
    rows = pd.concat([pd.read_csv(path.with_stem("published_ablation")), pd.read_csv(path)])
    made = [record["notebooks"].get(name, {}) for name in ("03_ablation", "04_steering")]
    commits = dict.fromkeys((each.get("commit") or "unknown")[:7] for each in made)
    source = f"the profile {record['profile']} at commit {' and '.join(commits)}"
    return rows.assign(model=record["settings"]["model"]["name"], source=source)


def beside_the_paper(table: int, ours: pd.DataFrame, *more: str) -> pd.DataFrame:
    """Every row of one of the paper's tables, with our cells where `ours` has them."""
    key = ["table", "method", "space", "data_pct", "paper_setting"]
    cells = ["paper_leak_pct", "paper_utility_pct"]
    theirs = _papers_rows().query("table == @table")[key + cells]
    both = theirs.merge(ours.drop(columns=cells), "left", on=key)
    measures = ["leak_pct", "leak_hi_pct", "local_part_pct", "domain_pct", "utility_pct"]
    measures += ["utility_kept_pct", "above_chance_kept_pct"]
    return both[["method", "space", *more, "paper_setting", *cells, "setting", *measures]]


def _papers_rows() -> pd.DataFrame:
    """With the paper's own figures as `paper_` columns, and blanks for our amounts."""
    paper = paper_table("defences")
    return paper[_SETTING].assign(
        n_ablated=np.nan,
        alpha=np.nan,
        paper_amount=paper["n_ablated"].fillna(-paper["alpha"]).fillna(0),
        paper_utility_pct=paper["utility_pct"],
        paper_leak_pct=paper["leak_pct"],
        paper_setting=[_in_words(row) for row in paper.to_dict("records")],
    )


def _in_words(row: Any) -> str:
    if pd.notna(row["n_ablated"]):
        return f"{row['n_ablated']:g} {'latents' if row['space'] == 'sae' else 'coordinates'}"
    if pd.notna(row["alpha"]):
        return f"α = {row['alpha']:g}"
    return "reconstruction alone" if row["space"] == "sae" else "no defence"
