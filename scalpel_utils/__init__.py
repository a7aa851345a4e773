"""Helpers for the PrivacyScalpel notebooks. The method itself is in the notebooks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError
from .progress import progress

if TYPE_CHECKING:
    from .export.defence import load_defence
    from .readers.people import read_people
    from .run import Run, start

__all__ = ["InputError", "Run", "load_defence", "progress", "read_people", "start"]

# These are imported on first use, so that `scalpel --help` does not wait for torch and nnsight.
_HOMES = {
    "Run": ".run",
    "start": ".run",
    "load_defence": ".export.defence",
    "read_people": ".readers.people",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
