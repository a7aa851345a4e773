"""What the index says of a run: its model and data, and the findings in its tables."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from scalpel_utils.errors import InputError
from scalpel_utils.figures import look_of
from scalpel_utils.records import read_record

_DATA = {
    "fictional": "fine-tuned on canaries, which are a few fictional people's addresses",
    "enron": "fine-tuned on a few people's addresses from Enron's mail, repeated",
    "passages": "after an ordinary fine-tune on passages of Enron's mail",
    "mails": "after an ordinary fine-tune on Enron's mail",
}


class Summary(NamedTuple):
    finding: str
    caveat: str
    edits: list[dict[Any, Any]]  # no defence, and each edit with the SAE at its selected setting
    verdicts: list[dict[Any, Any]]


def about(results: Path) -> str:
    if not (record := read_record(results / "run.json")):
        return "The run left no record of its model or data."
    settings = record["settings"]
    is_own = settings.get("given", {}).get("people")
    data = "on its owner's list of people" if is_own else _DATA[settings["data"]["source"]]
    return f"This run is the profile {record['profile']}: {settings['model']['name']}, {data}."


def summary(results: Path) -> Summary | None:
    """None until notebook 06 has run."""
    paths = [results / "tables" / f"{x}.csv" for x in ("paper_protocol", "baseline", "verdicts")]
    if not all(path.is_file() for path in paths):
        return None
    try:
        return _summary(*map(pd.read_csv, paths))
    except (OSError, ValueError, KeyError, IndexError, NameError, TypeError):
        raise InputError(f"The tables in {results} cannot be read. Run 06 again.") from None


def _summary(protocol: pd.DataFrame, baseline: pd.DataFrame, verdicts: pd.DataFrame) -> Summary:
    main = protocol.query("table != 5")
    plain = main.query("method == 'none' and space == 'raw'")
    edits, none = main.query("space == 'sae' and at_scale"), plain.iloc[0]

    def among_edits(measure: str, digits: int = 0) -> str:
        least, most = (f"{x:.{digits}f}%" for x in edits[measure].agg(["min", "max"]))
        return least if least == most else f"{least} to {most}"

    finding = (
        f"The paper's edits take the leak from {none['leak_pct']:.1f}% of prompts to "
        f"{among_edits('leak_pct', 1)}, and keep {among_edits('utility_kept_pct')} of "
        "multiple-choice accuracy. The defended model repeats "
        f"{among_edits('copy_pct')} of the addresses that a user has just typed, against "
        f"{none['copy_pct']:.0f}% with no defence, which the paper does not measure."
    )
    loss = baseline.set_index("method")["loss"]
    rise = loss["none"] - loss.get("base_model", loss["none"])
    caveat = (
        f"The fine-tune itself raised the loss on ordinary text by {rise:.2f} nats a token, so "
        "these are findings on a damaged model, and no refutation of the paper."
    )
    rows = pd.concat([plain, edits])
    rows["name"] = [look_of(method).name for method in rows["method"]]
    return Summary(
        finding, caveat * bool(rise > 0.5), rows.to_dict("records"), verdicts.to_dict("records")
    )
