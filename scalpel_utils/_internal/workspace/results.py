"""A run's results folder: tables, figures and exported defences."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ...defences import Edit
from ...display import findings
from ...exposed import exposure, worst_case
from ...sweeps import Ladder
from ...tracing import TracedModel
from ..base.errors import InputError
from ..base.files import replacing
from ..export.defence import is_changed_twin, load_defence, write_defence
from . import catch_up, ladders, tables

Folder = str | Path | None


class Results:
    def __init__(self, name: str, out: Path) -> None:
        self._out = out
        self._opened_as: tuple[str, dict[str, Folder]] = name, {}

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        _write_csv(self._out / "tables" / f"{name}.csv", table)

    def update_table(self, name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Replace these methods' rows in a table that several notebooks write, and return it."""
        path = self._out / "tables" / f"{name}.csv"
        table = tables.updated(pd.read_csv(path), rows) if path.is_file() else rows
        self.save_table(name, table)
        return table

    def table(self, name: str, made_by: str) -> pd.DataFrame:
        path = self._out / "tables" / f"{name}.csv"
        if not path.is_file():
            raise self._missing(f"table {name}.csv", made_by)
        return pd.read_csv(path)

    def save_figure(self, name: str, figure: Figure | None) -> None:
        """None is the figure of a step that a user's own model or SAE leaves out."""
        if figure is not None:
            with replacing(self._out / "figures" / f"{name}.png") as scratch:
                figure.savefig(scratch, format="png", dpi=130)

    def save_defences(self, name: str, table: pd.DataFrame, climbed: Sequence[Ladder]) -> None:
        """A table of settings, and the ladders that they come from."""
        _write_csv(self._out / "ladders" / f"{name}.csv", ladders.as_table(climbed))
        self.save_table(name, table)

    def selected_defences(self) -> list[dict[str, Any]]:
        """The rows that notebooks 03 and 04 selected, for `rebuild`. The SAE's come first."""
        rows: list[dict[str, Any]] = []
        for name, made_by in {"ablation": "03", "steering": "04"}.items():
            table, path = self.table(name, made_by), self._out / "ladders" / f"{name}.csv"
            table = table.query("selected and space != 'none'")
            if path.is_file():
                table = table.merge(pd.read_csv(path), "left", on="ladder")
            rows += map(ladders.migrated, table.to_dict("records"))
        return sorted(rows, key=lambda row: row["space"] != "sae")

    def defences_so_far(self) -> pd.DataFrame:
        """defences.csv. Until there is one, notebook 00's rows, with which it will begin."""
        if (self._out / "tables" / "defences.csv").is_file():
            return self.table("defences", made_by="06")
        rows = self.table("baseline", made_by="00")
        return rows.assign(selected=rows["method"] == "none", variant="paper")

    def save_attacks(
        self,
        rows: pd.DataFrame,
        trials: pd.DataFrame,
        ranks: pd.DataFrame,
        known: pd.DataFrame,
        white_box: pd.DataFrame | None = None,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Add attacks, and `rows` for any new defences. Returns all attacks and worst cases."""
        earlier = self.defences_so_far()
        if older := set(trials["method"]) - set(rows["method"]):
            if lacking := older - set(earlier["method"]):
                raise self._missing(f"row for {min(lacking)} in defences.csv", "06")
            rows = pd.concat([earlier[earlier["method"].isin({*older, "base_model"})], rows])
        aucs = known[["method", "space", "membership_auc"]]
        aucs = aucs.assign(selected=known["method"] != "base_model")
        rows = rows.drop(columns="membership_auc", errors="ignore").merge(aucs, how="left")
        if "variant" in earlier:
            rows["variant"] = rows["variant"].fillna("tuned") if "variant" in rows else "tuned"
        self.update_table("defences", rows)
        attacks = self.update_table("attacks", exposure(pd.concat([trials, ranks, white_box])))
        worst = worst_case(trials, ranks, known, white_box)
        return attacks, self.update_table("worst_case", worst)

    def exported(self, method: str, model: TracedModel, made_by: str) -> tuple[int, Edit]:
        """The layer and the edit of a defence that an earlier notebook exported."""
        if not (folder := self._out / "defences" / method).is_dir():
            raise self._missing(f"exported defence {method}", made_by)
        defence = load_defence(folder)
        defence.check(model.hf)
        return defence.about["layer"], defence.edit(model.device)

    def earlier_gate(self, model: TracedModel) -> tuple[int, Edit | None]:
        """Notebook 08's layer and gate. If it has not run, this says so, and gives no gate."""
        if (self._out / "defences" / "selective").is_dir():
            return self.exported("selective", model, made_by="08")
        findings("**Left out:** the SAE's gate, as an example and a teacher, needs notebook 08.")
        return 0, None

    def export_defence(
        self, method: str, model: TracedModel, layer: int, recipe: partial[Edit]
    ) -> None:
        """Save the edit that `recipe()` makes, for `load_defence`."""
        if is_changed_twin(recipe):
            findings(
                f"**Not exported:** `load_defence` runs the package's `{recipe.func.__name__}`, "
                "and this notebook's differs. Make the same change in scalpel_utils/defences.py."
            )
        else:
            write_defence(self._out / "defences", method, model.hf, layer, recipe)

    def _missing(self, what: str, notebook: str) -> InputError:
        return InputError(f"There is no {what}. {catch_up.advice(notebook, *self._opened_as)}")


def _write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False, float_format=tables.DIGITS, lineterminator="\n")
