"""How long runs took, and what to tell a reader whose notebook lacks an earlier one's work."""

import json
import math
import os
import shlex
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .progress import UNDER_RUNNER
from .settings import Settings, load_settings

Folders = dict[str, str | Path | None]

# Each published profile's minutes by notebook. scripts/update_docs.py makes it.
MINUTES = Path(__file__).with_name("minutes.json")
# What notebooks hand on, and the first one that writes each. A path is among the results, and a
# plain name among the artifacts.
MAKERS = {
    "data": "00",
    "leaky_model": "00",
    "tables/baseline.csv": "00",
    "best_layer": "01",
    "probe_data": "01",
    "tables/probes.csv": "01",
    "tables/probe_standing.csv": "01",
    "sae": "02",
    "tables/sae_quality.csv": "02",
    "tables/published_ablation.csv": "03",
    "tables/scales.csv": "03",
    "tables/edit_layers.csv": "03",
    "defences/ablation": "03",
    "tables/published_steering.csv": "04",
    "defences/steer_probe": "04",
    "tables/published_data_size.csv": "05",
}
# For each notebook, one thing that it reads of each earlier one.
_EDITS = ["tables/published_ablation.csv", "tables/published_steering.csv"]
_UNDEFENDED = ["data", "tables/baseline.csv"]
NEEDS = {
    "01": ["data"],
    "02": ["data", "best_layer"],
    "03": ["data", "best_layer", "sae"],
    "04": ["data", "probe_data", "sae", "tables/published_ablation.csv"],
    "05": ["data", "probe_data", "sae", *_EDITS],
    "06": ["tables/baseline.csv", "tables/probes.csv", "tables/sae_quality.csv", *_EDITS]
    + ["tables/published_data_size.csv"],
    "07": [*_UNDEFENDED, "defences/ablation", "defences/steer_probe"],
    "08": [*_UNDEFENDED, "sae", "defences/ablation"],
    "09": _UNDEFENDED,
}
_WORK = {
    "00": "the fine-tuned model",
    "01": "the probe",
    "02": "the SAE",
    "03": "the ablation",
    "04": "the steering vectors",
    "05": "the results on less data",
}


def finder(run: Any, notebook: str) -> Callable[[str], bool]:
    """Tells whether this notebook would find a thing, made for the run's settings and weights."""
    settings, model = run.settings, cache(run.leaky_model)

    @cache
    def has(name: str) -> bool:
        if "/" in name:
            return bool(run.results.find(name))
        if name == "data":  # with the model that was tuned on it, unless that is a user's own
            has_data = run.load(name, None)
            return bool(has_data and (settings.given.people or run.load("leaky_model", run.data)))
        if notebook == "02" and settings.layer != "best":
            return True
        if not has("data") or (
            name == "sae" and settings.layer == "best" and not has("best_layer")
        ):
            return False
        name = f"sae_layer_{run.edit_layer(model())}" if name == "sae" else name
        return run.load(name, model()) is not None

    return has


def lacking(notebook: str, has: Callable[[str], bool]) -> list[str]:
    """The earlier notebooks whose work this one reads, and does not find."""
    return sorted({MAKERS[name] for name in NEEDS.get(notebook, ()) if not has(name)})


def with_earlier(notebook: str, has: Callable[[str], bool] = lambda name: False) -> list[str]:
    """This notebook's number, after those of all that must run before it."""
    earlier = {each for maker in lacking(notebook, has) for each in with_earlier(maker, has)}
    return [*sorted(earlier), notebook]


def in_words(notebook: str, makers: list[str]) -> str:
    work = ", ".join(f"notebook {maker} ({_WORK[maker]})" for maker in makers)
    return f"Notebook {notebook} needs the work of {work}."


def advice(notebook: str, profile: str, folders: Folders) -> str:
    return f"Notebook {notebook} makes it. {command(with_earlier(notebook), profile, folders)}"


def command(numbers: list[str], profile: str, folders: Folders) -> str:
    """How to run these notebooks. `folders` maps each flag to what the reader gave for it."""
    only = ["--only", ",".join(numbers)]
    if UNDER_RUNNER in os.environ:
        return f"Run this command with {' '.join(only)} first."
    words = [sys.executable, "-m", "scalpel_utils", "run", str(profile), *only]
    for flag, folder in folders.items():
        words += [flag, str(Path(folder).expanduser().resolve())] if folder else []
    minutes = json.loads(MINUTES.read_text()).get(profile, {})
    return (
        "Run this in a terminal, or in a cell after a `!`:\n"
        f"    {shlex.join(words)}\n{time_in_words(minutes, numbers)}"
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
