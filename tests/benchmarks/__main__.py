"""Run the benchmarks: `python tests/benchmarks [TASK ...] [--data DIR]`. See docs/speed.md."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from scalpel_utils import InputError

HERE = Path(__file__).resolve().parent
PEERS = {
    "sae_step": ["sparsify", "sae_lens"],
    "utility_sweep": ["lm_eval"],
    "defended_generation": [],
    "leak_sweep": [],
    "busy_neighbour": [],
    "audit": [],
    "defend": [],
    "demo_paper_notebooks": [],
    "first_edit": [],
    "ten_times": [],
    "paper_sae": [],
}
LONG = ("audit", "defend", "demo_paper_notebooks", "first_edit")  # run only when they are named


def median_run(runs):
    """Each row from the run with its median ratio, beside the lowest and the highest."""
    rows = []
    for same in zip(*runs, strict=True):
        ranked = sorted(same, key=lambda row: row["ratio"])
        spread = {"ratio_lo": ranked[0]["ratio"], "ratio_hi": ranked[-1]["ratio"]}
        rows.append(ranked[(len(runs) - 1) // 2] | spread | {"runs": len(runs)})
    return rows


def measured(table):
    return table["task"] + " in " + table["machine"].str.split().str[0]


def save(rows, path):
    """Replace these tasks' rows in this precision, and keep the others."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()
    table = pd.DataFrame(rows).assign(commit=commit)
    print(table.to_string(index=False, float_format="{:.4g}".format), flush=True)
    if path.exists():
        earlier = pd.read_csv(path, dtype={"commit": str})
        table = pd.concat([earlier[~measured(earlier).isin(measured(table))], table])
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.sort_values(["task", "machine"], kind="stable")
    table.to_csv(path, index=False, float_format="%.5g", lineterminator="\n")


def main():
    parser = argparse.ArgumentParser(prog="python tests/benchmarks", allow_abbrev=False)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(PEERS))
    parser.add_argument("--data", type=Path, metavar="DIR", help="local copies of the data sets")
    parser.add_argument("--out", type=Path, metavar="DIR", default=HERE.parents[1] / "results")
    parser.add_argument("--runs", type=int, metavar="N", default=3, help="of each task (3)")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be 1 or more.")
    tasks = args.tasks or [task for task in PEERS if task not in LONG]
    for task in tasks:
        if task not in PEERS:
            parser.error(f"There is no task {task!r}. Give any of {', '.join(PEERS)}.")
        if missing := [peer for peer in PEERS[task] if not importlib.util.find_spec(peer)]:
            parser.error(f"{task} needs {missing[0]}: pip install -r {HERE / 'requirements.txt'}")
    sys.path.append(str(HERE.parent))
    from bench import PRECISION, in_new_process

    os.environ[PRECISION] = args.precision
    for task in tasks:
        module = importlib.import_module(task)
        try:
            runs = [in_new_process(module.measure, args.data) for _ in range(args.runs)]
            save(median_run(runs), args.out / module.TABLE)
        except InputError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
