"""Finished work, kept under a hash of the code and inputs that made it."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import filelock

from .artifacts import read_artifact, write_artifact
from .fingerprint import fingerprint
from .loop import Loop
from .processes import PROCESSES
from .released_keys import released_key, unknown_code

FORCE = "SCALPEL_FORCE"  # set by the runner for `--force NN`
LEDGER = "SCALPEL_LEDGER"  # a file in which the runner learns what was made and what was reused


class Store:
    """Values are JSON, or a dict whose top-level values are tensors or JSON."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._made: set[Path] = set()
        self._force = FORCE in os.environ

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, unless the same code has already run on the same arguments."""
        path = self._step_path(name, function, args)
        with _one_at_a_time(path):
            record = self._reuse(path)
            if not record:
                started = time.perf_counter()
                record = self._keep(path, function(*args), time.perf_counter() - started)
        return record["value"]

    def cached_each(
        self, name: str, function: Callable[..., list[Any]], items: Sequence[Any], *args: Any
    ) -> list[Any]:
        """`function(items, *args)`, which gives a result an item. Only new items are passed."""
        shared = fingerprint(function, args)
        # With `function` beside it, an item's key holds those of its methods that this may call.
        paths = [self._path(name, shared, function, item) for item in items]
        # Processes with other items work at the same time, and only those with the same ones wait.
        with _one_at_a_time(self._path(name, [path.stem for path in paths])):
            found = {path: self._reuse(path) for path in paths}
            missing = {
                path: item for path, item in zip(paths, items, strict=True) if not found[path]
            }
            if missing:
                started = time.perf_counter()
                values = function(list(missing.values()), *args)
                seconds = (time.perf_counter() - started) / len(missing)
                for path, value in zip(missing, values, strict=True):
                    found[path] = self._keep(path, value, seconds)
        return [found[path]["value"] for path in paths]

    def trained(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Like `cached`, but a Loop is passed last, for resuming in mid-training."""
        path = self._step_path(name, function, args, Loop)
        checkpoint = Loop(path.with_suffix(".checkpoint"))
        if self._force:
            checkpoint.path.unlink(missing_ok=True)
        record = self._reuse(path)
        if not record:
            started = time.perf_counter()
            value = function(*args, checkpoint)  # every process takes part, and the first writes
            earlier = checkpoint.earlier_seconds
            if PROCESSES.is_first:
                record = self._keep(path, value, time.perf_counter() - started + earlier, earlier)
            PROCESSES.wait_for_all()
            record = record or read_artifact(path)
        checkpoint.path.unlink(missing_ok=True)
        return record["value"]

    def hand_over(self, name: str, key: Any, value: Any) -> None:
        """Leave a value for later notebooks, which know the key but not the code that made it."""
        content = fingerprint(value)
        if self.content(name, key) != content:
            write_artifact(self._path(f"handover/{name}", key), value, {"content": content})

    def receive(self, name: str, key: Any) -> Any:
        """The value that was handed over under this key, or None."""
        return read_artifact(self._path(f"handover/{name}", key)).get("value")

    def content(self, name: str, key: Any) -> str | None:
        """A digest of the value that was handed over under this key."""
        return read_artifact(self._path(f"handover/{name}", key), header_only=True).get("content")

    def _step_path(self, name: str, function: Any, args: tuple[Any, ...], *helpers: Any) -> Path:
        path = self._path(name, function, args, *helpers)
        if not path.exists() and (key := released_key(name, args)):
            released = path.with_stem(key)
            is_there = released.exists() or released.with_suffix(".checkpoint").exists()
            if is_there and not unknown_code(function, args, *helpers):
                return released
        return path

    def _path(self, name: str, *key: Any) -> Path:
        return self.folder / name / f"{fingerprint(*key)}.safetensors"

    def _reuse(self, path: Path) -> dict[str, Any]:
        record = {} if self._force and path not in self._made else read_artifact(path)
        if record:
            _note(path, record["seconds"], record["peak_gb"])
        return record

    def _keep(self, path: Path, value: Any, seconds: float, earlier: float = 0) -> dict[str, Any]:
        write_artifact(path, value, {"seconds": seconds, "peak_gb": peak_gb()})
        self._made.add(path)
        _note(path, earlier, peak_gb())
        return read_artifact(path)  # so that a first run and a rerun see the very same value


def peak_gb(children: bool = False) -> float:
    """Peak resident memory of this process, or of its largest finished child."""
    if sys.platform == "win32":
        return 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _one_at_a_time(path: Path) -> AbstractContextManager[object]:
    """Of several processes that want one artifact, the first makes it and the rest read it."""
    return filelock.FileLock(path.with_suffix(".lock")) if PROCESSES.are_several else nullcontext()


def _note(path: Path, saved_seconds: float, peak: float) -> None:
    if LEDGER in os.environ:
        with open(os.environ[LEDGER], "a", encoding="utf-8") as ledger:
            print(json.dumps([path.stem, saved_seconds, peak]), file=ledger)
