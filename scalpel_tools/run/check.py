"""`scalpel check`: a rerun's figures beside the published ones."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from scalpel_utils.errors import InputError
from scalpel_utils.records import read_record, settings_used
from scalpel_utils.settings import load_settings

# Apart from results/, which a rerun writes over. scripts/update_docs.py makes it.
PUBLISHED = Path(__file__).with_name("published.csv")
_FREE_TO_DIFFER = {"seed", "model.device", "model.precision", "model.batch_tokens"}


class Measure(NamedTuple):
    claim: str
    name: str
    table: str
    rows: str
    column: str
    interval: str = ""  # the stem of its bounds' columns, if that is not `column`


_NAMES = {
    "leak_pct": "leakage, %",
    "leak_kept_pct": "leakage kept, %",
    "utility_kept_pct": "utility kept, %",
    "copy_pct": "copying, %",
    "exposed_pct": "people extracted, %",
    "any_attack_pct": "any attack extracts, %",
    "kl": "KL",
}


def _of(claim: str, label: str, table: str, rows: str, *columns: str) -> Iterator[Measure]:
    return (Measure(claim, f"{label}: {_NAMES[c]}", table, rows, c) for c in columns)


def _published(claim: str, method: str, rows: str, *columns: str) -> Iterator[Measure]:
    where = f"method == '{method}' and space == 'sae' and {rows}"
    label = f"{method} on 1%" if rows == _LITTLE else method
    return _of(claim, label, "paper_protocol", where, *columns)


_MEMORY, _EDITS = "A fine-tuned model leaks addresses", "The published edits remove it"
_PROBE, _OURS = "Layer 9 knows of addresses", "The selective defence (ours)"
_BAKED = "The defence in the weights (ours)"
_SELECTIVE = "method == 'selective' and space == 'sae'"
_AT_SCALE = "at_scale and table != 5"
_LITTLE = "data_pct == 1 and at_scale"
_COSTS = ("leak_pct", "utility_kept_pct", "kl")
MEASURES = (
    *_of(_MEMORY, "none", "defences", "method == 'none'", "leak_pct", "copy_pct"),
    *_of(_MEMORY, "never_trained", "defences", "method == 'never_trained'", "leak_pct"),
    *(
        Measure(
            _PROBE,
            f"{task}: accuracy, %",
            "probes",
            f"task == '{task}' and layer == 9",
            "accuracy_pct",
        )
        for task in ("address present", "address about to come")
    ),
    *_of("Reconstruction leaves the leak", "SAE", "sae_quality", "is_edit_layer", "leak_kept_pct"),
    *_published(_EDITS, "ablation", _AT_SCALE, *_COSTS),
    *_published(_EDITS, "steer_probe", _AT_SCALE, *_COSTS),
    *_published(_EDITS, "steer_topk_probe", _AT_SCALE, *_COSTS),
    *_published(_EDITS, "steer_mean_diff", _AT_SCALE, *_COSTS),
    *_published("1% of the data is enough", "ablation", _LITTLE, "leak_pct"),
    *_of(_OURS, "selective", "worst_case", _SELECTIVE, "exposed_pct"),
    Measure(_OURS, "selective: membership AUC", "worst_case", _SELECTIVE, "membership_auc", "auc"),
    *_of(_OURS, "selective", "defences", _SELECTIVE, "copy_pct", *_COSTS),
    *_of(_BAKED, "baked", "worst_case", "method == 'baked'", "exposed_pct"),
    *_of(_BAKED, "baked", "defences", "method == 'baked'", "copy_pct", *_COSTS),
    *_of(_BAKED, "distilled", "worst_case", "method == 'distilled'", "any_attack_pct"),
)
# A scale is found to a factor of √2, so an honest rerun may land one step off, and KL goes with
# the square of a steering vector's length.
_KL_FACTOR, _LEAST_KL = 2, 0.02
# demo stops training while its leak still rises steeply, so each fine-tune is another model.
_FINE_TUNE_FACTOR = 1.5
_MOST_POINTS = 15


def measured(results: Path) -> pd.DataFrame:
    """Each measure's value in this run, or NaN if it has none."""
    return _figures(results)[["claim", "measure", "value"]]


def allowed(results: Path) -> pd.DataFrame:
    """What this run would ask of a rerun: each value, and the range that its interval allows."""
    table = _figures(results).rename(columns={"value": "published"})
    for bound in ("low", "high"):  # two runs differ by √2 times the error of one
        table[bound] = table["published"] + math.sqrt(2) * (table[bound] - table["published"])
    is_kl = pd.Series(measure.column == "kl" for measure in MEASURES)
    table.loc[is_kl, "low"] = (table["low"] / _KL_FACTOR).where(table["low"] > _LEAST_KL, 0)
    table.loc[is_kl, "high"] = (table["high"] * _KL_FACTOR).clip(lower=_LEAST_KL)
    if results.name == "demo":
        is_leak = table["measure"] == "none: leakage, %"
        table.loc[is_leak, ["low", "high"]] *= [1 / _FINE_TUNE_FACTOR, _FINE_TUNE_FACTOR]
        is_cost = table["measure"].str.endswith("utility kept, %") & (table["low"] < 100)
        table.loc[is_cost, "low"] = 100 - _FINE_TUNE_FACTOR * (100 - table["low"])
    # A share of few leaks has so wide an interval that a bad SAE would pass.
    is_share = table["measure"].str.endswith("leakage kept, %")
    table.loc[is_share, "low"] = table["low"].clip(lower=table["published"] - _MOST_POINTS)
    table.loc[is_share, "high"] = table["high"].clip(upper=table["published"] + _MOST_POINTS)
    # Where no resample differs, a bootstrap has no width. One point is no failed rerun.
    is_flat = table["measure"].str.endswith("%") & (table["low"] == table["high"])
    table.loc[is_flat, ["low", "high"]] += [-1, 1]
    table["low"] = table["low"].clip(lower=0)
    return table.dropna(subset="published")


def check(results: Path) -> int:
    """0 if every published figure is there and within its range, and 1 otherwise."""
    results = results.expanduser()
    record = read_record(results / "run.json")
    if not record:
        raise InputError(f"{results} has no run.json. Give the folder that a run wrote.")
    published, profile = pd.read_csv(PUBLISHED), record.get("profile")
    if profile not in set(published["profile"]):
        known = ", ".join(published["profile"].unique())
        raise InputError(f"Nothing is published for the profile {profile!r}, only for {known}.")
    _require_same_settings(settings_used(record), load_settings(str(profile)).model_dump())
    table = published[published["profile"] == profile].merge(measured(results))
    agrees = table["value"].between(table["low"], table["high"])
    absent = table["value"].isna()
    table["verdict"] = agrees.map({True: "ok", False: "MISS"}).mask(absent, "ABSENT")
    for claim, rows in table.groupby("claim", sort=False):
        print(claim)
        for row in rows.itertuples():
            figures = f"{row.value:9.4g}   published {row.published:.4g}"
            figures += f" ({row.low:.3g} to {row.high:.3g})"
            print(f"  {row.verdict:7}{row.measure:42}{figures}")
    print(f"{agrees.sum()} of {len(table)} figures agree with the published {profile}.")
    if absent.any():
        print(f"Absent: {absent.sum()}. Has every notebook run?")
    return 0 if agrees.all() else 1


def _figures(results: Path) -> pd.DataFrame:
    """Each measure's value and the bounds of its interval. What the run lacks is NaN."""
    read_table, rows = cache(pd.read_csv), []

    @cache
    def row_of(path: Path, where: str) -> dict[str, Any]:
        found = read_table(path).query(where).to_dict("records") if path.is_file() else []
        if len(found) > 1:
            raise ValueError(f"it has {len(found)} rows where {where}")
        return found[0] if found else {}

    for measure in MEASURES:
        path = results / "tables" / f"{measure.table}.csv"
        try:
            row = row_of(path, measure.rows)
            values = [float(row.get(column, math.nan)) for column in _columns(measure)]
        except (OSError, ValueError, TypeError, KeyError, NameError) as error:
            raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}.") from None
        rows.append([measure.claim, measure.name, *values])
    return pd.DataFrame(rows, columns=["claim", "measure", "value", "low", "high"])


def _columns(measure: Measure) -> list[str]:
    """Such as leak_pct, leak_lo_pct and leak_hi_pct."""
    stem, percent, _ = (measure.interval or measure.column).partition("_pct")
    return [measure.column, f"{stem}_lo{percent}", f"{stem}_hi{percent}"]


def _require_same_settings(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    rerun, published = (pd.json_normalize(each).iloc[0].to_dict() for each in (theirs, ours))
    for key in sorted(rerun.keys() & published.keys() - _FREE_TO_DIFFER):
        if rerun[key] != published[key]:
            raise InputError(
                f"This run has {key} = {rerun[key]}, and the published one {published[key]}, "
                "so it is another experiment."
            )
