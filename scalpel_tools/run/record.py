"""run.json: what was run, on what, and what it cost."""

import json
import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from scalpel_utils import devices
from scalpel_utils.cache import peak_gb
from scalpel_utils.folders import IS_CHECKOUT, ROOT, results_folder
from scalpel_utils.records import FORMAT, Identity, read_record
from scalpel_utils.settings import shipped_profiles

_LIBRARIES = ("torch", "transformers", "nnsight", "datasets", "papermill", "scikit-learn", "numpy")


class Record:
    """`minutes` is the cost from nothing: this run's time, plus what reused work once took."""

    def __init__(
        self, identity: Identity, device: torch.device, dtype: torch.dtype, processes: int = 1
    ) -> None:
        self._name = identity.name
        self._counted: set[str] = set()  # cached steps, each of which one notebook pays for
        self.machine = devices.in_words(device, dtype)
        if processes > 1:
            self.machine += f", in {processes} processes"
        settings = identity.settings
        self.facts: dict[str, Any] = {
            "hardware": {
                "device": device.type,
                "name": devices.describe(device),
                "cores": os.cpu_count(),
                "native_bf16": devices.native_bf16(device.type),
                "precision": str(dtype).removeprefix("torch."),
                "system": f"{platform.system()} {platform.machine()}",
            },
            "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
            "seeds": {
                "run": settings.seed,
                "data_efficiency": [settings.seed + n for n in range(settings.efficiency.seeds)],
            },
            "inputs": identity.inputs,
            "settings": settings.model_dump(),
        }

    def entry(self, seconds: float, ledger: Path, commit: str | None) -> dict[str, Any]:
        """What one notebook cost. Its kernel has listed the cached steps in `ledger`."""
        reused, peak = 0.0, peak_gb(children=True)
        for line in ledger.read_text().splitlines() if ledger.exists() else []:
            step, saved_seconds, steps_peak = json.loads(line)
            if step not in self._counted:
                self._counted.add(step)
                reused += saved_seconds
                peak = max(peak, steps_peak)
        return {
            "minutes": round((seconds + reused) / 60, 2),
            "reused_minutes": round(reused / 60, 2),
            "peak_gb": round(peak, 2),
            "commit": commit,
            "machine": self.machine,
        }

    def as_json(self, earlier: dict[str, Any], notebook: str, entry: dict[str, Any]) -> str:
        """The `earlier` record of the same settings, with this notebook's entry in it."""
        entries = {}
        for name, each in sorted((earlier.get("notebooks", {}) | {notebook: entry}).items()):
            entries[name] = {key: each[key] for key in entry if key in each}
        record = {
            "format": FORMAT,
            "profile": self._name,
            "minutes": round(sum(each["minutes"] for each in entries.values()), 1),
            "reused_minutes": round(sum(each["reused_minutes"] for each in entries.values()), 1),
            "peak_gb": max(earlier.get("peak_gb", 0), entry["peak_gb"]),
            "notebooks": entries,
            "sources": earlier.get("sources", {}),
            "revisions": earlier.get("revisions", {}),
            "commit": entry["commit"],
        }
        return json.dumps(record | self.facts, indent=2) + "\n"


def published_records() -> dict[Path, dict[str, Any]]:
    """The run.json of each shipped profile that has results in this checkout."""
    names = [name for name in shipped_profiles() if name != "smoke"]
    paths = [results_folder(name) / "run.json" for name in names]
    return {path: read_record(path) for path in paths if path.is_file()}


def current_commit() -> str | None:
    """The checkout's commit, marked if the code that makes the numbers differs from it."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(ROOT), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if not IS_CHECKOUT:
        return None
    try:
        changed = git("status", "--porcelain", "--", "notebooks", "scalpel_utils")
        return git("rev-parse", "HEAD") + ("+changes" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None
