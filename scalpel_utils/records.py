"""Which run a results folder belongs to, and so where another run may write."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .errors import InputError
from .files import sha256, write_text
from .folders import artifacts_folder, results_folder
from .migration import FORMER_DEMO, began_in_format_1, without_retired_keys
from .settings import Settings, load_settings, shipped_profiles

FORMAT = 1
_RESULTS = ("tables/*.csv", "figures/[0-9][0-9]_*", "notebooks/[0-9][0-9]_*", "defences/*/*.json")
# The sections of a profile that no notebook reads before this one.
_FIRST_READ_BY = dict(attacks="07", unlearning="07", selective="07", trial="07", baking="09")
_OLD_RELEASES_FOLDERS = ("tables", "figures", "notebooks", "defences", "explorer", "ladders")


def open_profile(profile: str, overrides: Sequence[str], artifacts: str | Path | None) -> Settings:
    """Its settings. A model that an earlier release stored keeps the recipe that made it."""
    settings = load_settings(profile, overrides)
    folder = artifacts_folder(artifacts) / _name_of(profile, settings)
    former = load_settings(profile, overrides, FORMER_DEMO)
    if former == settings or not began_in_format_1(folder):
        return settings
    changed = [f"{key} = {x}" for key, x in former.flat().items() if x != settings.flat()[key]]
    print(
        f"An earlier release stored its work in {folder}, so this run keeps that recipe: "
        f"{', '.join(changed)}. For today's, use another artifacts folder."
    )
    return former


def _name_of(profile: str, settings: Settings) -> str:
    return ("own-" if settings.given.people else "") + Path(profile).stem


def read_record(path: Path) -> dict[str, Any]:
    """A run.json, or {} if there is none."""
    if not path.exists():
        return {}
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] <= FORMAT and {"settings", "notebooks", "peak_gb"} <= record.keys():
            return record | {"settings": without_retired_keys(record["settings"])[0]}
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path} is not a run record that this version reads. Move it, or use another folder."
    )


def settings_used(record: dict[str, Any]) -> dict[str, Any]:
    """Its settings, without the sections of the notebooks that it has not reached."""
    last = max(record["notebooks"], default="09")  # notebooks that were run by hand are not listed
    sections = record["settings"].items()
    return {name: values for name, values in sections if _FIRST_READ_BY.get(name, "00") <= last}


def keep_old_results(folder: Path) -> None:
    """Copy the results of a release that tuned its defences, since no notebook makes those now."""
    record = folder / "run.json"
    if not read_record(record):
        return
    _, retired = without_retired_keys(json.loads(record.read_bytes())["settings"])
    copy = folder / f"before-upgrade-{sha256(record)[:6]}"
    if not retired or (copy / "run.json").exists():
        return
    try:
        write_text(copy / ".gitignore", "*\n")
        for name in _OLD_RELEASES_FOLDERS:
            if (folder / name).is_dir():
                shutil.copytree(folder / name, copy / name, dirs_exist_ok=True)
        shutil.copyfile(record, copy / "run.json")  # last, as the sign that the copy is whole
    except OSError as error:
        raise InputError(f"Cannot keep a copy of the earlier results in {copy}: {error}") from None
    print(f"An earlier release made these results. A copy of them is kept in {copy}")


def own_inputs(settings: Settings) -> dict[str, str]:
    """Digests of a user's own model and data, which can change while their paths do not."""
    given = settings.given
    if not given.people:
        return {}
    inputs = [
        ("the model's files", settings.model.name, "*.safetensors"),
        ("the list of people", given.people, "**/*"),
        ("the list of non-members", given.never_trained, "**/*"),
        ("the corpus", given.corpus, "**/*"),
    ]
    found = {}
    for name, path, pattern in inputs:
        if path:
            place = Path(path).expanduser()
            files = sorted(place.glob(pattern)) if place.is_dir() else [place]
            digests = "".join(sha256(file) for file in files if file.is_file())
            found[name] = hashlib.sha256(digests.encode()).hexdigest()[:20]
    return found


class Identity:
    """What makes two runs the same experiment: their settings, and a user's own files."""

    def __init__(
        self, profile: str, settings: Settings, sources: dict[str, str] | None = None
    ) -> None:
        """`sources` are the checksums of the files in `--data`."""
        self.sources = sources or {}
        self.settings, self.inputs = settings, own_inputs(settings)
        self.name = _name_of(profile, settings)
        self._is_shipped = self.name == profile and profile in shipped_profiles()

    def difference(self, folder: Path) -> str:
        """How the run that wrote this folder differs. Empty if it does not, or there is none."""
        if not (record := read_record(folder / "run.json")):
            found = next((path for pattern in _RESULTS for path in folder.glob(pattern)), None)
            return f"no run.json says what made {found.relative_to(folder)}" if found else ""
        # A record may lack whole sections, and keys that have defaults.
        completed = self.settings.model_dump() | settings_used(record)
        try:
            theirs = Settings.model_validate(completed).flat()
        except ValidationError:
            return "settings that this version does not know"
        for key, value in self.settings.flat().items():
            if theirs[key] != value:
                return f"{key} = {theirs[key]}, not {value}"
        their_files = record.get("inputs", {}) | record.get("sources", {})
        for name, digest in (self.inputs | self.sources).items():
            if their_files.get(name, digest) != digest:
                return f"another version of {name}"
        return ""

    def folder(self, given: str | Path | None = None, suffix: str = "") -> Path:
        """Where this run's results go. It is never a folder that holds another run's.

        A shipped profile's name is kept for that profile, as it is shipped.
        """
        if given:
            folder = results_folder(self.name, given)
            if difference := self.difference(folder):
                raise InputError(
                    f"{folder} holds the results of other settings ({difference}). "
                    "Choose another folder, or delete that one."
                )
            return folder
        folder = results_folder(self.name + suffix)
        is_reserved = folder.name.casefold() in (*shipped_profiles(), "tour")
        is_its_owner = self._is_shipped and self.settings == load_settings(self.name)
        if (is_reserved and not is_its_owner) or self.difference(folder):
            everything = json.dumps([self.settings.flat(), self.inputs, self.sources]).encode()
            return self.folder(f"{folder}-{hashlib.sha256(everything).hexdigest()[:6]}")
        return folder

    def claim(self, folder: Path) -> None:
        """Leave a record with no notebooks in it yet, so that other settings keep out."""
        keep_old_results(folder)
        if not (folder / "run.json").exists():
            record = {"format": FORMAT, "profile": self.name, "peak_gb": 0, "notebooks": {}}
            record |= {"settings": self.settings.model_dump(), "inputs": self.inputs}
            write_text(folder / "run.json", json.dumps(record, indent=2) + "\n")
