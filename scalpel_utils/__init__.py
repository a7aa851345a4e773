"""Helpers for the PrivacyScalpel notebooks. The method itself is in the notebooks."""

from typing import TYPE_CHECKING, Any

from ._internal.base.errors import InputError
from ._internal.base.progress import progress

if TYPE_CHECKING:
    from ._internal.export.defence import load_defence
    from ._internal.readers.people import read_people
    from ._internal.workspace.run import Run, start

__all__ = ["InputError", "Run", "load_defence", "progress", "read_people", "start"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `scalpel --help` does not wait for torch and nnsight.
    if name in ("Run", "start"):
        from ._internal.workspace import run

        return getattr(run, name)
    if name == "load_defence":
        from ._internal.export.defence import load_defence

        return load_defence
    if name == "read_people":
        from ._internal.readers.people import read_people

        return read_people
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
