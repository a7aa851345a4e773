"""Copy prose, comments and layout into the published notebooks, which needs no rerun."""

from typing import Any

import nbformat
from scalpel_tools.run.digests import cell_digest, code_cells, stale_notebooks

from scalpel_tools.run.record import published_records
from scalpel_utils.folders import NOTEBOOKS, ROOT


def with_prose_of(source: Any, executed: Any, is_carried: bool = False) -> Any:
    """Outputs stay with the code that made them. Other code is refused, unless it is carried."""
    ran, written = code_cells(executed.cells), code_cells(source.cells)
    injected = [cell for cell in executed.cells if cell.cell_type == "code" and cell not in ran]
    is_same = list(map(cell_digest, ran)) == list(map(cell_digest, written))
    if not (is_same or (is_carried and [x.id for x in ran] == [x.id for x in written])):
        raise ValueError("it ran other code, and stays as it is until it is run again")
    cells = []
    for cell in source.cells:
        cells.append(ran.pop(0) if cell.cell_type == "code" else cell)
        if is_same:
            cells[-1].id, cells[-1].source = cell.id, cell.source
        if "parameters" in cell.metadata.get("tags", []):
            cells += injected
    return nbformat.from_dict({**executed, "cells": cells})


def main() -> None:
    targets = {ROOT / "results" / "tour" / "tour.ipynb": False}
    for path, record in published_records().items():
        stale = stale_notebooks(record)
        targets |= {x: x.stem not in stale for x in sorted(path.parent.glob("notebooks/*.ipynb"))}
    for target, is_carried in targets.items():
        source = nbformat.read(NOTEBOOKS / target.name, 4)
        try:
            nbformat.write(with_prose_of(source, nbformat.read(target, 4), is_carried), target)
        except ValueError as error:
            print(f"{target.relative_to(ROOT)}: {error}.")


if __name__ == "__main__":
    main()
