"""Time notebooks 00 to 06 on finished artifacts. Any options go to `scalpel run`."""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from scalpel_tools.cli import main as scalpel
from scalpel_utils.cache import peak_gb
from scalpel_utils.folders import ROOT
from scalpel_utils.records import read_record

NOTEBOOKS = "00,01,02,03,04,05,06"


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        if code := scalpel(["run", "demo", "--only", NOTEBOOKS, "--out", out, *sys.argv[1:]]):
            sys.exit(code)
        costs = read_record(Path(out, "run.json"))["notebooks"]
    table = pd.DataFrame(
        {
            "notebook": name,
            "seconds": round(60 * (cost["minutes"] - cost["reused_minutes"])),
            "peak_gb_of_all": round(peak_gb(children=True), 1),
            "machine": cost["machine"],
        }
        for name, cost in costs.items()
    )
    table.to_csv(ROOT / "results" / "lesson.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
