"""`scalpel run`: check the input, then execute the notebooks in order."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import filelock

from scalpel_utils import catch_up, hardware
from scalpel_utils import models as loading
from scalpel_utils.cache import FORCE, LEDGER, Store
from scalpel_utils.data import pinned, sources
from scalpel_utils.errors import InputError
from scalpel_utils.export.sae_files import read_sae
from scalpel_utils.files import write_text
from scalpel_utils.folders import (
    NOTEBOOKS,
    artifacts_folder,
    make_folder,
    profile_name,
    results_folder,
)
from scalpel_utils.neurons import has_ordinary_mlps
from scalpel_utils.own_data import read_given
from scalpel_utils.preparation import data_key, local_data
from scalpel_utils.progress import UNDER_RUNNER
from scalpel_utils.settings import Settings, as_toml
from scalpel_utils.structure import skeleton

from ..flags import settings_for
from . import budget, digests, estimate, launch, notebooks
from .record import Record

# glibc otherwise returns each large tensor to the system, and faults the next one back in.
_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "MALLOC_ARENA_MAX": "1",  # the other two do not reach a second thread's own heap
}


def run_profile(
    profile: str,
    overrides: Sequence[str] = (),
    data: Path | None = None,
    out: Path | None = None,
    artifacts: Path | None = None,
    only: Sequence[str] = (),
    force: Sequence[str] = (),
    processes: int = 1,
    anyway: bool = False,
    **own: str | None,
) -> None:
    """`own` holds --model, and the flags that set the profile's `given` keys."""
    name, settings = profile_name(profile), settings_for(profile, overrides, own)
    if settings.given.people:
        name = f"own-{name}"  # away from the published results, and from their artifacts
        read_given(settings)
    chosen, forced = _select(only) or _select_all(), _select(force)
    if skipped := sorted(set(forced) - set(chosen)):
        raise InputError(f"--force names {skipped[0].stem}, which --only leaves out.")
    out, artifacts = results_folder(name, out), artifacts_folder(artifacts)
    numbers = [path.name[:2] for path in chosen]
    if "08" in numbers and "06" not in numbers and not (out / "tables" / "defences.csv").is_file():
        raise InputError(
            "Notebook 08 needs defences.csv. Notebook 06 makes it, after 00 to 05. "
            "For a defence alone, scalpel defend is the short way."
        )
    data = data.expanduser().resolve() if data else None
    _check_data(settings, data, needed=not (artifacts / name / "data").exists())
    device, dtype = hardware.choose(settings.model)
    launch.check(processes, device, bool(forced))
    config = loading.load_config(settings.model.name)
    if not has_ordinary_mlps(skeleton(config)) and not only:
        print("Notebook 09 is left out: it rewrites an ordinary MLP, and this model has none.")
        chosen, numbers = chosen[:-1], numbers[:-1]
    loading.check_fits(settings, config)
    shape, machine = estimate.Shape.of(config), budget.Machine.here(device, artifacts / name)
    has_baselines = (artifacts / name / "handover" / "unlearning_baseline").exists()
    costs = budget.costs(settings, shape, dtype, machine, numbers, processes, has_baselines)
    if not anyway:
        budget.refuse_what_cannot_fit(costs)
    _check_given_models(settings, config)
    minutes = catch_up.measured_minutes(name, settings)

    with ExitStack() as stack:
        stack.enter_context(_lock(artifacts / name))
        local = local_data(settings, data, artifacts) if "00" in numbers else None
        make_folder(out)
        if settings.given.people:
            _hide_from_git(out, artifacts / name)
        record = Record(out / "run.json", name, settings, device, dtype, processes)
        if only:
            record.refuse_to_mix(out / "notebooks", {path.stem for path in chosen})
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_text(scratch / f"{name}.toml", as_toml(settings))
        folders = {"out_dir": out, "artifacts_dir": artifacts} | (
            {"data_dir": data} if data else {}
        )
        parameters = {key: str(path) for key, path in folders.items()}
        parameters["profile"] = str(scratch / f"{name}.toml")
        print(f"Profile {name}: {settings.model.name}, {record.machine}", flush=True)
        print(*budget.in_words(costs), catch_up.time_in_words(minutes, numbers), sep="\n")
        for number, source in enumerate(chosen):
            took = (
                f" (took {minutes[numbers[number]]:.1f} min there)"
                if numbers[number] in minutes
                else ""
            )
            print(f"[{number + 1}/{len(chosen)}] {source.stem}{took}", flush=True)
            code = digests.code_digests(source.stem)
            ledger, started = scratch / f"{source.stem}.ledger", time.perf_counter()
            env = {key: os.environ.get(key, value) for key, value in _ALLOCATOR.items()}
            env |= {UNDER_RUNNER: "1", LEDGER: str(ledger)}
            env |= {FORCE: "1"} if source in forced else {}
            saved = artifacts / name / "notebooks" / source.name
            if processes > 1 and source.name.startswith(launch.SHAREABLE):
                launch.share(source, saved, parameters, env, processes)
                del env[LEDGER]  # what the next line picks up is already in this notebook's time
            notebook = notebooks.execute(source, saved, parameters, env)
            if record.replaces_other_settings and not only and number == 0:
                _remove_additions(out)
            target = out / "notebooks" / source.name
            notebooks.publish(notebook, source, target, name, list(folders.values()))
            seconds = time.perf_counter() - started
            if numbers[number] == "00":  # the one that reads the sources
                record.sources = digests.source_digests(settings, local)
                record.revisions = _revisions(settings, local)
            studied = Store(artifacts / name).content("data", data_key(settings))
            record.add(source.stem, seconds, ledger, code | {"data": studied})
            print(f"      done in {seconds / 60:.1f} min", flush=True)
    print(f"Tables, figures and executed notebooks are in {out}")


def _revisions(settings: Settings, local: Path | None) -> dict[str, str]:
    """The hub commits that this run read. Local files have digests instead."""
    found = {"model": loading.revision(settings.model.name)}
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
        loading.load_saved(settings.model.name, "auto")
    if given.base_model:
        base = loading.load_config(given.base_model)
        if any(
            getattr(base, n) != getattr(config, n) for n in ("hidden_size", "num_hidden_layers")
        ):
            raise InputError(
                f"{given.base_model} has another shape, so it is not this model's base."
            )


def _remove_additions(out: Path) -> None:
    """Results that a run adds to or may skip, and so would leave beside its own."""
    for table in ("defences", "attacks", "worst_case", "sampling", "patching", "edit_layers"):
        (out / "tables" / f"{table}.csv").unlink(missing_ok=True)
    for figure in ("02_sae_training", "08_patching"):
        (out / "figures" / f"{figure}.png").unlink(missing_ok=True)


def _hide_from_git(out: Path, artifacts: Path) -> None:
    """Only in a folder that is ours: elsewhere, the user's other files would vanish from git."""
    if not any(out.iterdir()):
        write_text(out / ".gitignore", "*\n")
    write_text(artifacts / ".gitignore", "*\n")


def _select_all() -> list[Path]:
    found = sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    if not found:
        raise InputError("The notebooks are missing. Install the package again.")
    return found


def _select(numbers: Sequence[str]) -> list[Path]:
    known = {path.name[:2]: path for path in _select_all()}
    wanted = {part.strip().zfill(2) for number in numbers for part in number.split(",")}
    if unknown := sorted(wanted - known.keys()):
        raise InputError(f"There is no notebook {unknown[0]!r}. Give one of {', '.join(known)}.")
    return [known[number] for number in sorted(wanted)]


def _check_data(settings: Settings, data: Path | None, needed: bool) -> None:
    if data and settings.data.source == "fictional":
        raise InputError(
            "This profile generates its data and would ignore --data. Try replication."
        )
    if data:
        sources.local_files(data, settings.data.source)
    elif needed and settings.data.source in ("enron", "mails"):
        sources.check_reachable(settings.streams_the_pile)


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
