"""Helpers for the PrivacyScalpel notebooks. The method itself is in the notebooks."""

from typing import TYPE_CHECKING, Any

from ._errors import InputError
from ._people import read_people
from ._progress import progress

if TYPE_CHECKING:
    from ._exported import load_defence
    from ._run import Run, start

__all__ = ["InputError", "Run", "load_defence", "progress", "read_people", "start"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `scalpel --help` does not wait for torch and nnsight.
    if name in ("Run", "start"):
        from . import _run

        return getattr(_run, name)
    if name == "load_defence":
        from ._exported import load_defence

        return load_defence
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
