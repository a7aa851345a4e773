"""Where notebooks, results and artifacts live."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
IS_CHECKOUT = not (_PACKAGE / "notebooks").is_dir()  # a wheel carries them inside the package
ROOT = _PACKAGE.parent if IS_CHECKOUT else Path.cwd()
NOTEBOOKS = (ROOT if IS_CHECKOUT else _PACKAGE) / "notebooks"
PROFILES = Path(__file__).parent / "profiles"


def profile_name(profile: str) -> str:
    return Path(profile).stem


def results_folder(name: str, given: str | Path | None = None) -> Path:
    return Path(given or ROOT / "results" / name).expanduser().resolve()


def artifacts_folder(given: str | Path | None = None) -> Path:
    folder = given or os.environ.get("SCALPEL_ARTIFACTS") or ROOT / "artifacts"
    return Path(folder).expanduser().resolve()
