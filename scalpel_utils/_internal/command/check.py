"""`scalpel check`: a rerun's figures beside the published ones."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from scipy import stats

from ..base.errors import InputError
from ..base.settings import load_settings
from .record import read_record

# Apart from results/, which a rerun writes over. scripts/update_docs.py makes it.
PUBLISHED = Path(__file__).with_name("published.csv")
_FREE_TO_DIFFER = {"seed", "model.device", "model.precision", "model.batch_tokens"}


class Measure(NamedTuple):
    claim: str
    name: str
    table: str
    rows: str
    column: str


def _defence(claim: str, method: str, *columns: str, space: str = "sae") -> Iterator[Measure]:
    names = {"leak_pct": "leakage, %", "utility_kept_pct": "utility kept, %", "kl": "KL"}
    names |= {"copy_pct": "copying, %", "membership_auc": "membership AUC"}
    rows = f"method == '{method}' and space == '{space}'" + " and selected" * (space != "none")
    label = method + ", no SAE" * (space == "raw")
    return (Measure(claim, f"{label}: {names[c]}", "defences", rows, c) for c in columns)


_MEMORY, _PROBE = "A fine-tuned model leaks addresses", "Layer 9 knows of addresses"
_FAITHFUL, _SAE = "Reconstruction leaves the leak", "The SAE improves each defence"
_LITTLE, _OURS = "1% of the data is enough", "The selective defence (ours)"
_ONE = "data_pct == 1"
_COSTS = ("leak_pct", "utility_kept_pct", "kl")
MEASURES = (
    *_defence(_MEMORY, "none", "leak_pct", space="none"),
    *_defence(_MEMORY, "never_trained", "leak_pct", space="none"),
    *(
        Measure(_PROBE, f"{task}: accuracy, %", "probe_standing", f"task == '{task}'", "layer_pct")
        for task in ("address present", "address about to come")
    ),
    Measure(_FAITHFUL, "leakage kept, %", "sae_quality", "is_edit_layer", "leak_kept_pct"),
    Measure(_FAITHFUL, "variance unexplained, %", "sae_quality", "is_edit_layer", "fvu_text_pct"),
    *_defence("Ablation removes it and keeps utility", "ablation", *_COSTS),
    *_defence("So does steering", "steer_topk_probe", *_COSTS),
    *_defence(_SAE, "steer_topk_probe", "utility_kept_pct", space="raw"),
    *(
        Measure(
            _LITTLE, f"{m} on 1%: leakage, %", "table_5", f"method == '{m}' and {_ONE}", "leak_pct"
        )
        for m in ("ablation", "steer_topk_probe")
    ),
    *_defence(_OURS, "selective", *_COSTS, "copy_pct", "membership_auc"),
    Measure(_OURS, "people exposed, %", "worst_case", "method == 'selective'", "exposed_pct"),
)


def measured(results: Path) -> pd.DataFrame:
    """Each measure's value in this run, or NaN if it has none."""
    rows = [(measure.claim, measure.name, _value(results, measure)) for measure in MEASURES]
    return pd.DataFrame(rows, columns=["claim", "measure", "value"])


def tolerances(seeds: pd.DataFrame) -> pd.Series:
    """How far apart two runs may be: the 95% t bound on their difference, from several seeds."""
    values = seeds.groupby("measure", sort=False)["value"]
    bound = stats.t.ppf(0.975, values.count() - 1) * math.sqrt(2) * values.std()
    # Seeds can agree exactly, as at zero leaks. One person in a hundred is no failed rerun.
    return bound.clip(lower=[1 if name.endswith("%") else 0.01 for name in bound.index])


def check(results: Path) -> int:
    """0 if every published figure is there and within its tolerance, and 1 otherwise."""
    results = results.expanduser()
    record = read_record(results / "run.json")
    if not record:
        raise InputError(f"{results} has no run.json. Give the folder that a run wrote.")
    published, profile = pd.read_csv(PUBLISHED), record.get("profile")
    if profile not in set(published["profile"]):
        known = ", ".join(published["profile"].unique())
        raise InputError(f"Nothing is published for the profile {profile!r}, only for {known}.")
    _require_same_settings(record["settings"], load_settings(str(profile)).model_dump())
    table = published[published["profile"] == profile].merge(measured(results))
    agrees = (table["value"] - table["published"]).abs() <= table["tolerance"]
    absent = table["value"].isna()
    table["verdict"] = agrees.map({True: "ok", False: "MISS"}).mask(absent, "ABSENT")
    for claim, rows in table.groupby("claim", sort=False):
        print(claim)
        for row in rows.itertuples():
            figures = f"{row.value:9.4g}   published {row.published:.4g} ± {row.tolerance:.2g}"
            print(f"  {row.verdict:7}{row.measure:42}{figures}")
    print(f"{agrees.sum()} of {len(table)} figures agree with the published {profile}.")
    if absent.any():
        print(f"Absent: {absent.sum()}. Has every notebook run?")
    return 0 if agrees.all() else 1


def _value(results: Path, measure: Measure) -> float:
    path = results / "tables" / f"{measure.table}.csv"
    if not path.is_file():
        return math.nan
    try:
        values = pd.read_csv(path).query(measure.rows).get(measure.column, [])
        if len(values) > 1:
            raise ValueError(f"it has {len(values)} rows where {measure.rows}")
        return float(next(iter(values), math.nan))
    except (OSError, ValueError, TypeError, KeyError, NameError) as error:
        raise InputError(f"Cannot read {path}: {str(error).splitlines()[0]}.") from None


def _require_same_settings(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    rerun, published = (pd.json_normalize(each).iloc[0].to_dict() for each in (theirs, ours))
    for key in sorted(rerun.keys() & published.keys() - _FREE_TO_DIFFER):
        if rerun[key] != published[key]:
            raise InputError(
                f"This run has {key} = {rerun[key]}, and the published one {published[key]}, "
                "so it is another experiment."
            )
