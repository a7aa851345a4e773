"""Helpers for the PrivacyScalpel notebooks. The method itself is in the notebooks."""

from typing import TYPE_CHECKING, Any

from ._errors import InputError
from ._progress import progress

if TYPE_CHECKING:
    from ._run import Run, start

__all__ = ["InputError", "Run", "progress", "start"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `scalpel --help` does not wait for torch and nnsight.
    if name in ("Run", "start"):
        from . import _run

        return getattr(_run, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
