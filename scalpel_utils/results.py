"""A run's results: tables, figures and exported defences."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure

from .catch_up import MAKERS
from .errors import InputError
from .export.defence import load_defence, write_defence
from .files import replacing, write_text
from .kinds import KINDS, Person
from .prepared import Prepared
from .tracing import Edit, TracedModel, read_activations

STAGING = "SCALPEL_STAGING"  # the runner's folder for what a notebook writes, until it finishes
_DIGITS = "%.6g"
_ROW_KEY = ("method", "space", "setting", "leaks", "kl")


class Results:
    """It writes to `folder`. It reads from there, or else from `earlier` or the prepared work."""

    def __init__(
        self,
        folder: Path,
        earlier: Path | None,
        advice: Callable[[str], str],
        prepared: Prepared | None = None,
    ) -> None:
        self.folder, self._earlier, self._advice = folder, earlier, advice
        self._prepared = prepared  # given only for a notebook that is opened by hand

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        table = table.drop(columns="edit", errors="ignore")
        with replacing(self.folder / "tables" / f"{name}.csv") as scratch:
            table.to_csv(scratch, index=False, float_format=_DIGITS, lineterminator="\n")

    def update_table(self, name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Replace these methods' rows in a table that several notebooks write, and return it."""
        table = rows.drop(columns="edit", errors="ignore")
        if path := self.find(f"tables/{name}.csv"):
            table = _updated(pd.read_csv(path), table)
        self.save_table(name, table)
        return table

    def table(self, name: str, made_by: str) -> pd.DataFrame:
        return pd.read_csv(self._required(f"tables/{name}.csv", made_by))

    def save_figure(self, name: str, figure: Figure) -> None:
        with replacing(self.folder / "figures" / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=130)

    def save_json(self, path: str, content: Any) -> None:
        write_text(self.folder / path, json.dumps(content, separators=(",", ":")) + "\n")

    def save_defence(self, method: str, model: TracedModel, layer: int, edit: Edit) -> None:
        """For later notebooks and `load_defence`. With no SAE, its name ends in `_raw`."""
        # The saved form is tried on fictional text, since these activations may be stored with it.
        people = [Person("Ida Fenwold", kind.examples[0]) for kind in KINDS.values()]
        rows = model.tokenizer([text for p in people for text in p.answered_prompts()]).input_ids
        (by_row,) = read_activations(model, rows, [layer])
        a = torch.cat([row[1:] for row in by_row]).to(model.device)
        write_defence(self.folder / "defences", method, model.hf, layer, edit, a)

    def defence(self, name: str, model: TracedModel, made_by: str) -> tuple[int, Edit]:
        """The layer and the edit of a defence that an earlier notebook saved."""
        defence = load_defence(self._required(f"defences/{name}", made_by))
        defence.check(model.hf)
        return defence.about["layer"], defence.edit(model.device)

    def find(self, path: str) -> Path | None:
        """Where a result such as "tables/probes.csv" is, if it has been made."""
        if (self.folder / path).exists():
            return self.folder / path
        earlier, prepared, maker = self._earlier, self._prepared, MAKERS.get(path, "00")
        # A clone has the published results there, and they fit only the prepared weights.
        is_published = earlier and prepared and prepared.is_published(earlier, maker)
        if earlier and (earlier / path).exists() and not is_published:
            if prepared:
                print(f"Reading {path} from {earlier}, a run with the same settings.")
            return earlier / path
        return prepared.table(path, maker) if prepared else None

    def _required(self, path: str, made_by: str) -> Path:
        if found := self.find(path):
            return found
        raise InputError(f"There is no {path} among the results. {self._advice(made_by)}")


def _updated(earlier: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """`earlier`, with `rows` in the place of the same methods' rows."""
    rows = rows.reset_index(drop=True)
    if later := [column for column in earlier if column not in rows]:
        # What a later notebook added to a row holds for as long as the row is unchanged.
        key = [column for column in _ROW_KEY if column in rows and column in earlier]
        added = earlier[later].set_axis(_as_saved(earlier[key]))
        added = added[~added.index.duplicated()].reindex(_as_saved(rows[key]))
        rows = pd.concat([rows, added.reset_index(drop=True)], axis=1)
    kept = earlier[~earlier["method"].isin(rows["method"])]
    order = list(dict.fromkeys([*earlier["method"], *rows["method"]]))
    table = pd.concat([kept, rows] if len(kept) else [rows], ignore_index=True)
    return table.sort_values("method", key=lambda names: names.map(order.index), kind="stable")


def _as_saved(table: pd.DataFrame) -> list[str]:
    rows = table.itertuples(index=False)
    return [repr([x if isinstance(x, str) else _DIGITS % x for x in row]) for row in rows]
