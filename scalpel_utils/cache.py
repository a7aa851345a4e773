"""Finished steps, kept under a hash of the code and inputs that made them. It only saves time."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock

from .artifacts import read_file, write_file
from .devices import PROCESSES
from .fingerprint import fingerprint

FORCE = "SCALPEL_FORCE"  # set by the runner for `--force NN`
LEDGER = "SCALPEL_LEDGER"  # a file in which the runner learns what was made and what was reused


class Cache:
    """Results come back as JSON would give them, with their tensors on the CPU."""

    cache_key = None  # where results are kept changes none of them

    def __init__(self, folder: Path) -> None:
        self.folder, self.is_forced = folder, FORCE in os.environ
        self._made: set[Path] = set()

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, unless the same code has already run on the same arguments."""
        path = self.path(name, function, args)
        with _one_at_a_time(path):
            record = self.reuse(path)
            if not record:
                started = time.perf_counter()
                record = self.keep(path, function(*args), time.perf_counter() - started)
        return record["value"]

    def cached_each(
        self, name: str, function: Callable[..., list[Any]], items: Sequence[Any], *args: Any
    ) -> list[Any]:
        """`function(items, *args)`, which gives a result an item. Only new items are passed."""
        shared = fingerprint(function, args)
        paths = [self.path(name, shared, item) for item in items]
        # Processes with other items work at the same time, and only those with the same ones wait.
        with _one_at_a_time(self.path(name, [path.stem for path in paths])):
            found = {path: self.reuse(path) for path in paths}
            new = {path: item for path, item in zip(paths, items, strict=True) if not found[path]}
            if new:
                started = time.perf_counter()
                values = function(list(new.values()), *args)
                seconds = (time.perf_counter() - started) / len(new)
                for path, value in zip(new, values, strict=True):
                    found[path] = self.keep(path, value, seconds)
        return [found[path]["value"] for path in paths]

    def path(self, name: str, *key: Any) -> Path:
        return self.folder / name / f"{fingerprint(*key)}.safetensors"

    def reuse(self, path: Path) -> dict[str, Any]:
        record = {} if self.is_forced and path not in self._made else read_file(path)
        if record:
            _tell_the_runner(path, record["seconds"], record["peak_gb"])
        return record

    def keep(self, path: Path, value: Any, seconds: float, earlier: float = 0) -> dict[str, Any]:
        """`earlier` is the part of `seconds` that a killed run spent."""
        write_file(path, value, {"seconds": seconds, "peak_gb": peak_gb()})
        self._made.add(path)
        _tell_the_runner(path, earlier, peak_gb())
        return read_file(path)  # so that a first run and a rerun see the very same value


def peak_gb(children: bool = False) -> float:
    """Peak resident memory of this process, or of its largest finished child."""
    if sys.platform == "win32":
        return 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _one_at_a_time(path: Path) -> AbstractContextManager[object]:
    """Of several processes that want one result, the first makes it and the rest read it."""
    return filelock.FileLock(path.with_suffix(".lock")) if PROCESSES.are_several else nullcontext()


def _tell_the_runner(path: Path, saved_seconds: float, peak: float) -> None:
    if LEDGER in os.environ:
        with open(os.environ[LEDGER], "a", encoding="utf-8") as ledger:
            print(json.dumps([path.stem, saved_seconds, peak]), file=ledger)
