"""`scalpel run`: check the input, then execute the notebooks in order."""

import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from scalpel_utils import catch_up, devices, migration, models
from scalpel_utils.cache import FORCE, LEDGER
from scalpel_utils.data import pinned, sources
from scalpel_utils.errors import InputError
from scalpel_utils.export.sae_files import read_sae
from scalpel_utils.files import write_text
from scalpel_utils.folders import NOTEBOOKS, artifacts_folder, make_folder
from scalpel_utils.neurons import has_ordinary_mlps
from scalpel_utils.own_data import read_given
from scalpel_utils.preparation import local_data
from scalpel_utils.progress import UNDER_RUNNER
from scalpel_utils.records import Identity, keep_old_results, read_record
from scalpel_utils.results import STAGING
from scalpel_utils.settings import Settings, as_toml
from scalpel_utils.structure import skeleton

from ..replacing import move_in
from . import budget, estimate, launch, notebooks
from .record import Record, current_commit

# glibc otherwise returns each large tensor to the system, and faults the next one back in.
_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "MALLOC_ARENA_MAX": "1",  # the other two do not reach a second thread's own heap
}


def run_profile(
    profile: str,
    settings: Settings,
    data: Path | None = None,
    out: Path | None = None,
    artifacts: Path | None = None,
    only: Sequence[str] = (),
    force: Sequence[str] = (),
    processes: int = 1,
    anyway: bool = False,
) -> None:
    if settings.given.people:
        read_given(settings)
    chosen, forced = _select(only) or _all_notebooks(), _select(force)
    if skipped := sorted(forced.keys() - chosen.keys()):
        raise InputError(f"--force names {forced[skipped[0]].stem}, which --only leaves out.")
    data = data.expanduser().resolve() if data else None
    identity = Identity(profile, settings, _checksums(settings, data))
    out, working = identity.folder(out), artifacts_folder(artifacts) / identity.name
    if out == working:
        raise InputError(f"{out} is where this run keeps its artifacts. Give another --out.")
    _require_earlier_work(list(chosen), settings, out, working)
    is_read_from_hub = not data and settings.data.source in ("enron", "mails")
    if is_read_from_hub and "00" in chosen and not (working / "cache" / "data").exists():
        sources.check_reachable(settings.streams_the_pile)

    device, dtype = devices.choose(settings.model)
    launch.check(processes, device, bool(forced))
    config = models.load_config(settings.model.name)
    if not has_ordinary_mlps(skeleton(config)) and not only:
        print("Notebook 09 is left out: it rewrites an ordinary MLP, and this model has none.")
        del chosen["09"]
    models.check_fits(settings, config)
    shape, machine = estimate.Shape.of(config), budget.Machine.here(device, working)
    has_baselines = _has_artifact(working, "unlearned_model")
    costs = budget.costs(settings, shape, dtype, machine, chosen, processes, has_baselines)
    if not anyway:
        budget.refuse_what_cannot_fit(costs)
    _check_given_models(settings, config)

    with _lock(working), tempfile.TemporaryDirectory() as scratch:
        record = Record(identity, device, dtype, processes)
        if "00" in chosen:  # the one notebook that reads the data sets
            local = local_data(settings, data, working.parent)
            record.facts["sources"] = identity.sources if data else _checksums(settings, local)
            record.facts["revisions"] = _revisions(settings, local)
        make_folder(out)
        if settings.given.people:
            _hide_from_git(out, working)
        # The kernel finds the artifacts by this file's name.
        resolved = Path(scratch, f"{Path(profile).stem}.toml")
        write_text(resolved, as_toml(settings))
        job = _Job(identity, record, resolved, data, out, working, processes)

        minutes = catch_up.measured_minutes(identity.name, settings)
        print(f"Profile {identity.name}: {settings.model.name}, {record.machine}")
        print(f"Results go to {out}")
        print(*budget.in_words(costs), catch_up.time_in_words(minutes, list(chosen)), sep="\n")
        for place, (number, source) in enumerate(chosen.items(), start=1):
            took = f" (took {minutes[number]:.1f} min there)" if number in minutes else ""
            print(f"[{place}/{len(chosen)}] {source.stem}{took}", flush=True)
            seconds = job.run(source, is_forced=number in forced)
            print(f"      done in {seconds / 60:.1f} min", flush=True)
    print(f"Tables, figures and executed notebooks are in {out}")


@dataclass
class _Job:
    identity: Identity
    record: Record
    profile: Path
    data: Path | None
    out: Path
    working: Path  # this profile's artifacts
    processes: int

    def run(self, source: Path, is_forced: bool) -> float:
        """Execute a notebook, and return its seconds. The results change only if it finishes."""
        unfinished = self.working / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        staged, ledger = unfinished / "results", unfinished / "ledger"
        make_folder(staged)
        folders = {"out_dir": self.out, "artifacts_dir": self.working.parent}
        if self.data:
            folders["data_dir"] = self.data
        parameters = {key: str(path) for key, path in (folders | {"profile": self.profile}).items()}
        env = {key: os.environ.get(key, value) for key, value in _ALLOCATOR.items()}
        env |= {UNDER_RUNNER: "1", LEDGER: str(ledger)}
        if is_forced:
            env[FORCE] = "1"

        commit, started = current_commit(), time.perf_counter()
        saved = self.working / "notebooks" / source.name
        if self.processes > 1 and source.name.startswith(launch.SHAREABLE):
            discarded = {STAGING: str(unfinished / "processes")}
            launch.share(source, saved, parameters, env | discarded, self.processes)
            del env[LEDGER]  # what the next line picks up is already in this notebook's time
        notebook = notebooks.execute(source, saved, parameters, env | {STAGING: str(staged)})
        target = staged / "notebooks" / source.name
        notebooks.publish(notebook, source, target, self.identity.name, list(folders.values()))
        seconds = time.perf_counter() - started

        self.identity.folder(self.out)  # refuses, if other settings have taken it meanwhile
        earlier = read_record(self.out / "run.json")
        entry = self.record.entry(seconds, ledger, commit)
        write_text(staged / "run.json", self.record.as_json(earlier, source.stem, entry))
        keep_old_results(self.out)
        move_in(staged, self.out)
        shutil.rmtree(unfinished)
        return seconds


def _require_earlier_work(numbers: list[str], settings: Settings, out: Path, working: Path) -> None:
    """Stop before any work. Whether what is there fits the settings is for the notebook to say."""

    def has(name: str) -> bool:
        is_there = (out / name).exists() if "/" in name else _has_artifact(working, name)
        is_unread = name == "best_layer" and max(numbers) == "02" and settings.layer != "best"
        return is_there or is_unread or catch_up.MAKERS[name] in numbers

    for number in numbers:
        if makers := catch_up.lacking(number, has):
            first = {each for later in numbers for each in catch_up.with_earlier(later, has)}
            only = ",".join(sorted(first.union(numbers)))
            raise InputError(
                f"{catch_up.in_words(number, makers)} Run this command with --only {only}."
            )


def _has_artifact(working: Path, name: str) -> bool:
    return any(working.glob(f"{name}*.safetensors")) or migration.has_stored(working, name)


def _checksums(settings: Settings, data: Path | None) -> dict[str, str]:
    if data and settings.data.source == "fictional":
        raise InputError(
            "This profile generates its data and would ignore --data. Try replication."
        )
    return sources.identify(data, settings.data.source) if data else {}


def _revisions(settings: Settings, local: Path | None) -> dict[str, str]:
    """The hub commits that this run read. Local files have checksums instead."""
    found = {"model": models.revision(settings.model.name)}
    if local:
        found |= pinned.revisions(local)
    elif settings.data.source != "fictional":
        found |= sources.KNOWN_REVISIONS
    return {name: commit for name, commit in found.items() if commit}


def _check_given_models(settings: Settings, config: Any) -> None:
    given, layer = settings.given, None if settings.layer == "best" else settings.layer
    if given.sae:
        read_sae(Path(given.sae).expanduser(), config.hidden_size, layer)
    if given.people:  # so that a damaged model shows now, and not in a notebook
        models.load_saved(settings.model.name, "auto")
    if given.base_model:
        base = models.load_config(given.base_model)
        if any(
            getattr(base, n) != getattr(config, n) for n in ("hidden_size", "num_hidden_layers")
        ):
            raise InputError(
                f"{given.base_model} has another shape, so it is not this model's base."
            )


def _hide_from_git(out: Path, artifacts: Path) -> None:
    """Only in a folder that is ours: elsewhere, the user's other files would vanish from git."""
    if not any(out.iterdir()):
        write_text(out / ".gitignore", "*\n")
    write_text(artifacts / ".gitignore", "*\n")


def _all_notebooks() -> dict[str, Path]:
    """By number. A copy such as Jupyter's "03_ablation-Copy1" is not one of them."""
    paths = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    if not paths:
        raise InputError("The notebooks are missing. Install the package again.")
    return {path.name[:2]: path for path in paths if path.stem[3:].isidentifier()}


def _select(numbers: Sequence[str]) -> dict[str, Path]:
    known = _all_notebooks()
    wanted = {part.strip().zfill(2) for number in numbers for part in number.split(",")}
    if unknown := sorted(wanted - known.keys()):
        raise InputError(f"There is no notebook {unknown[0]!r}. Give one of {', '.join(known)}.")
    return {number: known[number] for number in sorted(wanted)}


def _lock(folder: Path) -> AbstractContextManager[object]:
    make_folder(folder)
    try:
        held = filelock.FileLock(folder / "run.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {folder}. Wait for it, or pass --artifacts DIR."
        ) from None
    for leftover in folder.rglob(".*.part"):  # from a run that was killed while it wrote
        leftover.unlink()
    return held
