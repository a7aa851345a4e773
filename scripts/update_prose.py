"""Copy the notebooks' prose into the published ones, so that mending a sentence needs no rerun."""

import sys
from pathlib import Path
from typing import Any

import nbformat

ROOT = Path(__file__).resolve().parents[1]
PROFILES = ("demo", "enron")


def with_prose_of(source: Any, executed: Any) -> Any:
    """Outputs stay with the code that made them, so any change of code is refused."""
    ran = [cell for cell in executed.cells if cell.cell_type == "code"]
    injected = [cell for cell in ran if "injected-parameters" in cell.metadata.get("tags", [])]
    ran = [cell for cell in ran if cell not in injected]
    if [c.source for c in ran] != [c.source for c in source.cells if c.cell_type == "code"]:
        raise ValueError("its code has changed, so it has to be run again")
    cells = []
    for cell in source.cells:
        cells.append(ran.pop(0) if cell.cell_type == "code" else cell)
        cells[-1].id = cell.id
        if "parameters" in cell.metadata.get("tags", []):
            cells += injected
    return nbformat.from_dict({**executed, "cells": cells})


def main() -> None:
    for source in sorted((ROOT / "notebooks").glob("*.ipynb")):
        for profile in PROFILES:
            target = ROOT / "results" / profile / "notebooks" / source.name
            try:
                updated = with_prose_of(nbformat.read(source, 4), nbformat.read(target, 4))
            except ValueError as error:
                sys.exit(f"{target.relative_to(ROOT)}: {error}.")
            nbformat.write(updated, target)


if __name__ == "__main__":
    main()
