"""Time notebooks 00 to 06 as a class runs them: each by hand, with no artifacts, in fp32."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import papermill
import torch

from scalpel_tools.run.record import current_commit
from scalpel_utils import devices
from scalpel_utils.cache import peak_gb
from scalpel_utils.folders import ROOT

PROFILE = 'extends = "demo"\n[model]\ndevice = "cpu"\nprecision = "fp32"\n'


def timed(notebook: Path, folder: Path) -> dict[str, Any]:
    (folder / "lesson.toml").write_text(PROFILE, encoding="utf-8")
    names = {"profile": "lesson.toml", "out_dir": "out", "artifacts_dir": "artifacts"}
    parameters = {key: os.fspath(folder / name) for key, name in names.items()}
    started = time.perf_counter()
    papermill.execute_notebook(notebook, folder / notebook.name, parameters)
    return {"notebook": notebook.stem, "seconds": round(time.perf_counter() - started)}


def main() -> None:
    rows, commit = [], current_commit()
    for notebook in sorted(ROOT.glob("notebooks/0[0-6]_*.ipynb")):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(timed(notebook, Path(folder)))
    table = pd.DataFrame(rows).assign(
        peak_gb_of_all=round(peak_gb(children=True), 1),
        machine=devices.in_words(torch.device("cpu"), torch.float32),
        commit=(commit or "")[:7],
    )
    table.to_csv(ROOT / "results" / "lesson.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
