"""A table that several notebooks write, each its own methods' rows."""

import pandas as pd

DIGITS = "%.6g"


def updated(earlier: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """`earlier`, with `rows` in the place of the same methods' rows."""
    rows = rows.reset_index(drop=True)
    if later := [column for column in earlier if column not in rows]:
        # What a later notebook added to a row holds for as long as the row is unchanged.
        key = [
            c for c in ("method", "space", "setting", "leaks", "kl") if c in rows and c in earlier
        ]
        added = earlier[later].set_axis(_as_saved(earlier[key]))
        added = added[~added.index.duplicated()].reindex(_as_saved(rows[key]))
        rows = pd.concat([rows, added.reset_index(drop=True)], axis=1)
    kept = earlier[~earlier["method"].isin(rows["method"])]
    order = list(dict.fromkeys([*earlier["method"], *rows["method"]]))
    table = pd.concat([kept, rows] if len(kept) else [rows], ignore_index=True)
    return table.sort_values("method", key=lambda names: names.map(order.index), kind="stable")


def _as_saved(table: pd.DataFrame) -> list[str]:
    rows = table.itertuples(index=False)
    return [repr([x if isinstance(x, str) else DIGITS % x for x in row]) for row in rows]
