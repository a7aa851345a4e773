"""How long runs took, and what to tell a reader whose notebook lacks an earlier one's work."""

import json
import math
import os
import shlex
import sys
from pathlib import Path

from .progress import UNDER_RUNNER
from .settings import Settings, load_settings

# Each published profile's minutes by notebook. scripts/update_docs.py makes it.
MINUTES = Path(__file__).with_name("minutes.json")
# For each notebook, the earlier ones whose work it reads, and one thing that it reads of each.
# A path is among the results, and a plain name among the artifacts.
_MODEL_AND_SAE = {"00": "data", "02": "sae"}
NEEDS = {
    "01": {"00": "data"},
    "02": {"00": "data", "01": "best_layer"},
    "03": _MODEL_AND_SAE | {"01": "best_layer"},
    "04": _MODEL_AND_SAE | {"01": "probe_data", "03": "tables/published_ablation.csv"},
    "05": _MODEL_AND_SAE | {"01": "probe_data", "04": "tables/scales.csv"},
    "06": {
        "00": "tables/baseline.csv",
        "01": "tables/probes.csv",
        "02": "tables/sae_quality.csv",
        "05": "tables/published_data_size.csv",
    },
    "07": {"00": "tables/defences.csv", "03": "defences/ablation", "04": "defences/steer_probe"},
    "08": {"00": "tables/defences.csv", "02": "sae", "03": "defences/ablation"},
    "09": {"00": "tables/defences.csv"},
}


def with_earlier(notebook: str) -> list[str]:
    """This notebook's number, after those of all that it builds on."""
    earlier = {each for needed in NEEDS.get(notebook, ()) for each in with_earlier(needed)}
    return [*sorted(earlier), notebook]


def advice(notebook: str, profile: str, folders: dict[str, str | Path | None]) -> str:
    """`folders` maps each of the command's flags to what the reader gave for it."""
    numbers = with_earlier(notebook)
    only = ["--only", ",".join(numbers)]
    if UNDER_RUNNER in os.environ:
        return f"Notebook {notebook} makes it: run this command with {' '.join(only)} first."
    words = [sys.executable, "-m", "scalpel_utils", "run", str(profile), *only]
    for flag, folder in folders.items():
        words += [flag, str(Path(folder).expanduser().resolve())] if folder else []
    minutes = json.loads(MINUTES.read_text()).get(profile, {})
    every = f", in {sum(minutes.values()):.0f}" if minutes else ""
    return (
        f"Notebook {notebook} makes it. Run this in a terminal, or in a cell after a `!`:\n"
        f"    {shlex.join(words)}\n{time_in_words(minutes, numbers)} "
        f"Without --only it prepares every notebook{every}."
    )


def measured_minutes(profile: str, settings: Settings) -> dict[str, float]:
    """By notebook, what the published run took, if it had these very settings."""
    minutes: dict[str, float] = json.loads(MINUTES.read_text()).get(profile, {})
    return minutes if minutes and settings == load_settings(profile) else {}


def time_in_words(minutes: dict[str, float], numbers: list[str]) -> str:
    if not minutes.keys() >= set(numbers):
        return "No time has been measured for these settings. docs/results.md has other runs'."
    total = sum(minutes[number] for number in numbers)
    return f"From nothing, this took {math.ceil(total)} minutes on two CPU cores with native bf16."
