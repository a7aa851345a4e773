"""Where notebooks, results and artifacts live."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ROOT / "notebooks"
PROFILES = Path(__file__).parent / "profiles"


def profile_name(profile: str) -> str:
    return Path(profile).stem


def results_folder(name: str, given: str | Path | None = None) -> Path:
    return Path(given or ROOT / "results" / name).expanduser().resolve()


def artifacts_folder(given: str | Path | None = None) -> Path:
    folder = given or os.environ.get("SCALPEL_ARTIFACTS") or ROOT / "artifacts"
    return Path(folder).expanduser().resolve()
