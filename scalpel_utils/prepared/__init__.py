"""Prepared work: what the published run of `demo` handed on, so that a reader can start anywhere.

It lies in this folder, where scripts/update_prepared.py puts it.
"""

import os
from pathlib import Path
from typing import Any

from ..artifacts import Artifacts, content_digest, read_file
from ..catch_up import MAKERS
from ..progress import UNDER_RUNNER
from ..records import read_record, settings_used
from ..settings import Settings

FOLDER = Path(__file__).parent
_HOW_IT_IS_RUN = {"model": {"device", "precision", "batch_tokens"}}


class Prepared:
    """It stands in for whatever the reader has not made. The command uses none of it."""

    def __init__(self, settings: Settings, own: Artifacts) -> None:
        self._own, self._files = own, Artifacts(FOLDER)
        self._record = {} if UNDER_RUNNER in os.environ else read_record(FOLDER / "run.json")
        self.fits = bool(self._record) and _is_same_experiment(settings, self._record)
        self._lent: dict[str, dict[str, Any]] = {}
        self._announced: set[str] = set()

    def value(self, name: str, made_with: dict[str, Any], own: Any) -> Any:
        """The reader's `own` value if they have one, or else the prepared one, or else None."""
        content = self._files.content(name, made_with) if self.fits else None
        if not content or (own is not None and content_digest(own) != content):
            return own
        self._announce(MAKERS[name.partition("_layer_")[0]])
        if own is None:
            self._lent[name] = made_with
            return self._files.load(name, made_with)
        return own

    def keep_what_was_lent(self) -> None:
        """A reader's own work rests on it, and must still open when a release prepares other."""
        for name, made_with in self._lent.items():
            if not self._own.content(name, made_with):
                self._own.save(name, self._files.load(name, made_with), made_with)
        self._lent.clear()

    def table(self, path: str, made_by: str) -> Path | None:
        """A prepared table, unless the reader's own weights would have given another."""
        if not (self.fits and (FOLDER / path).is_file()):
            return None
        for file in FOLDER.glob("*.safetensors"):
            theirs = read_file(file, header_only=True)
            is_earlier = MAKERS[file.stem.partition("_layer_")[0]] <= made_by
            own = self._own.content(file.stem, theirs["made_with"])
            if is_earlier and own not in (None, theirs["content"]):
                return None
        self._announce(made_by)
        return FOLDER / path

    def is_published(self, folder: Path, made_by: str) -> bool:
        """Whether that notebook's results in this folder are the published run's, as in a clone."""
        theirs = read_record(folder / "run.json").get("notebooks", {})
        entries = self._record.get("notebooks", {}).items()
        return any(name[:2] == made_by and theirs.get(name) == entry for name, entry in entries)

    def _announce(self, notebook: str) -> None:
        if notebook not in self._announced:
            print(f"Using prepared work: what notebook {notebook} made in the published run.")
            self._announced.add(notebook)


def _is_same_experiment(settings: Settings, record: dict[str, Any]) -> bool:
    theirs = Settings.model_validate(settings.model_dump() | settings_used(record))
    return theirs.model_dump(exclude=_HOW_IT_IS_RUN) == settings.model_dump(exclude=_HOW_IT_IS_RUN)
