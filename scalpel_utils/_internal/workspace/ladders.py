"""The columns from which a later notebook builds a ladder's edits again."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...sweeps import Ladder


def as_table(ladders: Sequence[Ladder]) -> pd.DataFrame:
    rows = [(ladder.label, ladder.span, ladder.keep_error) for ladder in ladders]
    return pd.DataFrame(rows, columns=["ladder", "span", "keep_error"])


def migrated(row: Any) -> dict[str, Any]:
    """A row with those columns. Release 5abd0e3 stored them in the ladder's label alone."""
    is_whole = row["method"] == "ablation" and "address span" not in row["ladder"]
    return {
        "span": "whole sequences" if is_whole else "address span",
        "keep_error": "reconstruction" not in row["ladder"],
    } | {column: value for column, value in dict(row).items() if pd.notna(value)}
