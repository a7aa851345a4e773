"""Where notebooks, results and artifacts live."""

import os
import sys
import tempfile
from pathlib import Path

from .errors import InputError

PACKAGE = Path(__file__).resolve().parent
IS_CHECKOUT = not (PACKAGE / "notebooks").is_dir()  # a wheel carries them inside the package
ROOT = PACKAGE.parent if IS_CHECKOUT else Path.cwd()
NOTEBOOKS = (ROOT if IS_CHECKOUT else PACKAGE) / "notebooks"
PROFILES = PACKAGE / "profiles"
_DRIVE = Path("/content/drive")


def results_folder(name: str, given: str | Path | None = None) -> Path:
    return _mounted(given or ROOT / "results" / name)


def artifacts_folder(given: str | Path | None = None) -> Path:
    return _mounted(given or os.environ.get("SCALPEL_ARTIFACTS") or ROOT / "artifacts")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def require_model_folder(name: str) -> None:
    """A name that can only be a path must lead to a folder. Any other may be on the hub."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists()):
        raise InputError(f"There is no model folder {name}.")


def _mounted(folder: str | Path) -> Path:
    """On Colab, a folder made where Drive should be is local, and is lost with the machine."""
    folder = Path(folder).expanduser().resolve()
    if folder.is_relative_to(_DRIVE) and not (_DRIVE / "MyDrive").is_dir():
        if "google.colab" not in sys.modules:  # only Colab's own kernel can ask for access
            raise InputError(f"Drive is not mounted. Mount it at {_DRIVE} to use {folder}.")
        sys.modules["google.colab"].drive.mount(str(_DRIVE))
    return folder
