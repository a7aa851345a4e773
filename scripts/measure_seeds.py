"""Rerun the demo on other seeds, and record how far each figure of `scalpel check` moves."""

import pandas as pd

from scalpel_utils._internal.base.folders import ROOT, artifacts_folder, results_folder
from scalpel_utils._internal.command.check import measured
from scalpel_utils._internal.command.runner import run_profile

OTHER_SEEDS = (1, 2)
NOTEBOOKS = "00,01,02,03,04,05,06,08"  # no checked figure comes from 07


def main() -> None:
    runs = {0: results_folder("demo")}
    for seed in OTHER_SEEDS:
        folder = artifacts_folder() / f"seed-{seed}"
        runs[seed] = folder / "results"
        run_profile("demo", [f"seed={seed}"], out=runs[seed], artifacts=folder, only=[NOTEBOOKS])
    table = pd.concat(measured(results).assign(seed=seed) for seed, results in runs.items())
    table.to_csv(ROOT / "results" / "seeds.csv", index=False, lineterminator="\n")


if __name__ == "__main__":
    main()
