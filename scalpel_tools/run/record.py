"""run.json: what was run, on what, and what it cost."""

import json
import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from scalpel_utils import hardware
from scalpel_utils.cache import peak_gb
from scalpel_utils.errors import InputError
from scalpel_utils.files import write_text
from scalpel_utils.folders import IS_CHECKOUT, PROFILES, ROOT, results_folder
from scalpel_utils.settings import Settings

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "nnsight", "datasets", "papermill", "scikit-learn", "numpy")


class Record:
    """`minutes` is the cost from nothing: this run's time, plus what reused work once took."""

    def __init__(
        self,
        path: Path,
        profile: str,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
        processes: int = 1,
    ) -> None:
        self._path, self._counted = path, set[str]()
        earlier = read_record(path)
        self._notebooks, self._peak, self.sources = {}, 0.0, dict[str, str]()
        self.revisions: dict[str, str] = {}
        if earlier and _agree(earlier["settings"], settings):
            self._notebooks, self._peak = earlier["notebooks"], earlier["peak_gb"]
            self.sources = earlier.get("sources", {})
            self.revisions = earlier.get("revisions", {})
        self.replaces_other_settings = bool(earlier) and not self._notebooks
        precision = str(dtype).removeprefix("torch.")
        self.machine = f"{precision} on {hardware.describe(device)}"
        self.machine += f", in {processes} processes" if processes > 1 else ""
        self._facts = {
            "commit": _commit(),
            "hardware": {
                "device": device.type,
                "name": hardware.describe(device),
                "cores": os.cpu_count(),
                "native_bf16": hardware.native_bf16(device.type),
                "precision": precision,
                "system": f"{platform.system()} {platform.machine()}",
            },
            "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
            "seeds": {
                "run": settings.seed,
                "data_efficiency": [settings.seed + n for n in range(settings.efficiency.seeds)],
            },
            "settings": settings.model_dump(),
        }
        self._header = {"format": FORMAT, "profile": profile}

    def refuse_to_mix(self, published: Path, chosen: set[str]) -> None:
        """Stop a partial run that would leave its results beside those of other settings."""
        stale = {path.stem for path in published.glob("*.ipynb")} - self._notebooks.keys() - chosen
        if stale:
            raise InputError(
                f"{published.parent} holds results of other settings ({min(stale)}), and --only "
                "would mix the two. Pass --out DIR, or run every notebook."
            )

    def add(self, notebook: str, seconds: float, ledger: Path, digests: dict[str, Any]) -> None:
        reused, peak = 0.0, peak_gb(children=True)
        for line in ledger.read_text().splitlines() if ledger.exists() else []:
            artifact, saved_seconds, artifact_peak = json.loads(line)
            if artifact not in self._counted:
                self._counted.add(artifact)
                reused, peak = reused + saved_seconds, max(peak, artifact_peak)
        self._facts["commit"] = _commit()  # each notebook reads the code afresh
        self._notebooks[notebook] = {
            "minutes": round((seconds + reused) / 60, 2),
            "reused_minutes": round(reused / 60, 2),
            "commit": self._facts["commit"],
            "machine": self.machine,
            "digests": digests,
        }
        self._peak = max(self._peak, round(peak, 2))
        costs = self._notebooks.values()
        totals = {
            "minutes": round(sum(cost["minutes"] for cost in costs), 1),
            "reused_minutes": round(sum(cost["reused_minutes"] for cost in costs), 1),
            "peak_gb": self._peak,
            "notebooks": dict(sorted(self._notebooks.items())),
            "sources": self.sources,
            "revisions": self.revisions,
        }
        write_text(self._path, json.dumps(self._header | totals | self._facts, indent=2) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] <= FORMAT and {"settings", "notebooks", "peak_gb"} <= record.keys():
            return record
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path} is not a run record that this version reads. Move it, or use another folder."
    )


def published_records() -> dict[Path, dict[str, Any]]:
    """The run.json of each shipped profile that has results in this checkout."""
    names = sorted(path.stem for path in PROFILES.glob("*.toml") if path.stem != "smoke")
    paths = [results_folder(name) / "run.json" for name in names]
    return {path: read_record(path) for path in paths if path.is_file()}


def _agree(recorded: dict[str, Any], settings: Settings) -> bool:
    """A record may lack the sections of notebooks that it does not list, and keys with defaults."""
    try:
        return Settings.model_validate(settings.model_dump() | recorded) == settings
    except ValidationError:
        return False


def _commit() -> str | None:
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
