"""demo's notebooks 00 to 06 in fp32 from empty artifacts, through a tree's own command."""

import json
import os
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

from bench import TUNING, release_in

from scalpel_utils import InputError

RELEASE = "049ca32"
FP32 = ["--set=model.precision=fp32", "--set=model.device=cpu"]


def untuned(tree):
    """The environment of a user, since each side makes its own settings."""
    env = {name: x for name, x in os.environ.items() if not name.startswith(TUNING)}
    return env | {"PYTHONPATH": str(tree)}


def first_edit_at(folder):
    """When notebook 03 showed a defended answer, or None. papermill saves after each cell."""
    for path in folder.glob("**/03_*.ipynb"):
        try:
            cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        except (OSError, ValueError):  # it is being written
            continue
        for cell in (cell for cell in cells if '"defended": ' in "".join(cell["source"])):
            if ended := cell["metadata"].get("papermill", {}).get("end_time"):
                return datetime.fromisoformat(ended).timestamp()
    return None


def cold_run(tree, folder, **variables):
    """Minutes in all, minutes to the first defended answer, and peak memory."""
    command = [sys.executable, "-P", "-m", "scalpel_utils", "run", "demo", *FP32]
    command += ["--only=00,01,02,03,04,05,06"]
    command += ["--out", folder / "out", "--artifacts", folder / "artifacts"]
    started, edited = time.time(), None
    process = subprocess.Popen(command, cwd=tree, env=untuned(tree) | variables)
    while process.poll() is None:
        edited = edited or first_edit_at(folder)
        time.sleep(1)
    if process.returncode or not edited:
        raise InputError(f"demo failed in {tree}.")
    record = json.loads((folder / "out" / "run.json").read_text(encoding="utf-8"))
    return {
        "minutes": (time.time() - started) / 60,
        "first_edit": (edited - started) / 60,
        "peak_gb": record["peak_gb"],
    }


def release_figures(bench):
    """The release is slow, so $BASELINE may name a folder that keeps its run for other tasks."""
    bench.run = bench.start("model.precision=fp32")  # for the rows' `machine`
    bench.run.base_model()  # so that neither side pays for the download
    folder = Path(os.environ.get("BASELINE") or bench.folder / "baseline").resolve()
    kept = folder / "figures.json"
    if not kept.exists():
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds no finished run. Name an empty folder.")
        figures = cold_run(release_in(folder / "release", RELEASE), folder)
        kept.write_text(json.dumps(figures | {"machine": bench.machine}), encoding="utf-8")
    figures = json.loads(kept.read_text(encoding="utf-8"))
    if figures["machine"] != bench.machine:
        raise InputError(f"{kept} was measured in {figures['machine']}, not in {bench.machine}.")
    return figures
