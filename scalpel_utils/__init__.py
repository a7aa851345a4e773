"""Helpers for the PrivacyScalpel notebooks. The method itself is in the notebooks."""

from ._errors import InputError
from ._progress import progress
from ._run import Run, start

__all__ = ["InputError", "Run", "progress", "start"]
