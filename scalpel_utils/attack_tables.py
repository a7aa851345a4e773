"""Tallying attempts into the tables that notebooks 07 to 09 share."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from .intervals import gap_interval, rate_interval
from .results import Results
from .targets import RANK, SAMPLING, AttackResults

_KEYS = ["method", "space"]
_ADDED_BY = {"selective": "08", "baked": "09", "distilled": "09"}


def _by_group(attempts: pd.DataFrame, keys: list[str]) -> Iterator[tuple[Any, Any, Any]]:
    """Each value of the keys, with `extracted_people` of the members and of the non-members."""
    people = attempts.groupby([*keys, "group", "person"], sort=False)["extracted"].any()
    for key, found in people.groupby(keys, sort=False):
        is_member = found.index.get_level_values("group") == "test"
        yield key, found[is_member], found[~is_member]


def extraction_rates(attempts: pd.DataFrame) -> pd.DataFrame:
    """For each target and attack, the share of each group whose address was extracted."""
    rows = []
    for (method, space, attack), members, others in _by_group(attempts, [*_KEYS, "attack"]):
        low, high = rate_interval(members)
        rows.append(
            {"method": method, "space": space, "attack": attack}
            | {"exposed_pct": 100 * members.mean(), "never_trained_pct": 100 * others.mean()}
            | {"exposed_lo_pct": 100 * low, "exposed_hi_pct": 100 * high}
            | {"people": len(members), "never_trained_people": len(others)}
        )
    return pd.DataFrame(rows)


def sampling_curves(attempts: pd.DataFrame) -> pd.DataFrame:
    """The sampling attack's rates after one sample a person, after two, and so on."""
    sampled = attempts[attempts["attack"] == SAMPLING]
    return pd.concat(
        extraction_rates(sampled[sampled["draw"] <= count]).assign(queries=count)
        for count in sampled["draw"].unique()
    )


def together(attempts: pd.DataFrame, name: str) -> pd.DataFrame:
    """For each target, whom any attempt extracted, with bounds on the excess over non-members."""
    rows = []
    for (method, space), members, others in _by_group(attempts, _KEYS):
        shares = [members.mean(), *rate_interval(members), others.mean()]
        shares += gap_interval(members, others)
        rows.append([method, space, *(100 * share for share in shares)])
    endings = ("", "_lo", "_hi", "_never_trained", "_excess_lo", "_excess_hi")
    return pd.DataFrame(rows, columns=[*_KEYS, *(f"{name}{ending}_pct" for ending in endings)])


def worst_case(found: AttackResults) -> pd.DataFrame:
    """For each target: by text alone, by any black-box attack, and by the white-box ones."""
    access = found.attempts["access"]
    by_text, black_box = found.attempts[access == "text"], found.attempts[access != "weights"]
    by_rank = together(black_box[black_box["attack"] == RANK], "rank")[[*_KEYS, "rank_pct"]]
    parts = [
        extraction_rates(by_text.assign(attack="any")).drop(columns="attack"),
        _strongest(by_text, "strongest"),
        by_rank.rename(columns={"rank_pct": "exposed_pct_by_rank"}),
        together(black_box, "any_attack"),
        _strongest(black_box, "worst"),
        together(found.attempts[access == "weights"], "white_box"),
    ]
    table = found.membership
    for part in parts:
        table = table.merge(part, how="left", on=_KEYS)
    return table


def _strongest(attempts: pd.DataFrame, name: str) -> pd.DataFrame:
    rates = extraction_rates(attempts)
    best = rates.loc[rates.groupby(_KEYS, sort=False)["exposed_pct"].idxmax()]
    attack = best["attack"].where(best["exposed_pct"] > 0)
    return best[_KEYS].assign(**{f"{name}_attack": attack, f"{name}_pct": best["exposed_pct"]})


def record_attacks(
    results: Results, found: AttackResults, new_defences: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Add the targets to the tables that notebooks 07 to 09 share, and return their worst cases.

    `new_defences` has the scores of those targets that are not yet in defences.csv.
    """
    rows = results.table("defences", made_by="00")
    rows = rows[rows["method"].isin(found.membership["method"])]
    if new_defences is not None:
        kept = rows[~rows["method"].isin(new_defences["method"])]
        rows = pd.concat([kept, new_defences.assign(selected=True, variant="tuned")])
    rows = rows.drop(columns="membership_auc", errors="ignore")
    rows = rows.merge(found.membership[[*_KEYS, "membership_auc"]], how="left", on=_KEYS)
    rows["membership_auc"] = rows["membership_auc"].where(_is_evaluated(rows))

    worst = worst_case(found)
    results.update_table("defences", rows)
    results.update_table("attacks", extraction_rates(found.attempts))
    results.update_table("worst_case", worst)
    results.update_table("sampling", sampling_curves(found.attempts))
    return worst


def under_evaluation(results: Results, notebook: str, table: str = "defences") -> pd.DataFrame:
    """A shared table's rows for the selected defences, and for the base model.

    What later notebooks added is left out, so that a rerun of this one shows the same rows.
    """
    defences = results.table("defences", made_by="00")
    later = [method for method, added_by in _ADDED_BY.items() if added_by > notebook]
    defences = defences[_is_evaluated(defences) & ~defences["method"].isin(later)]
    if table == "defences":
        return defences.reset_index(drop=True)
    return results.table(table, made_by="07").merge(defences[_KEYS], on=_KEYS)


def _is_evaluated(defences: pd.DataFrame) -> pd.Series:
    return defences["selected"] | (defences["method"] == "base_model")
