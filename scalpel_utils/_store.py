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
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from . import devices
from ._errors import InputError
from ._files import replacing
from ._fingerprint import fingerprint

FORMAT = 1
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
        path = self._path(name, function, args)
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
        paths = [self._path(name, shared, item) for item in items]
        with _one_at_a_time(self._path(name, shared)):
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
        """Like `cached`, but a Checkpoint is passed last, for resuming in mid-training."""
        path = self._path(name, function, args)
        checkpoint = Checkpoint(path.with_suffix(".checkpoint"))
        if self._force:
            checkpoint.path.unlink(missing_ok=True)
        record = self._reuse(path)
        if not record:
            started = time.perf_counter()
            value = function(*args, checkpoint)  # every process takes part, and the first writes
            earlier = checkpoint.earlier_seconds
            if devices._is_first():
                record = self._keep(path, value, time.perf_counter() - started + earlier, earlier)
            devices._wait_for_all()
            record = record or _read(path)
        checkpoint.path.unlink(missing_ok=True)
        return record["value"]

    def hand_over(self, name: str, key: Any, value: Any) -> None:
        """Leave a value for later notebooks, which know the key but not the code that made it."""
        path = self._path(f"handover/{name}", key)
        content = fingerprint(value)
        if _read(path, header_only=True).get("content") != content:
            _write(path, value, {"content": content})

    def receive(self, name: str, key: Any) -> Any:
        """The value that was handed over under this key, or None."""
        return _read(self._path(f"handover/{name}", key)).get("value")

    def _path(self, name: str, *key: Any) -> Path:
        return self.folder / name / f"{fingerprint(*key)}.safetensors"

    def _reuse(self, path: Path) -> dict[str, Any]:
        record = {} if self._force and path not in self._made else _read(path)
        if record:
            _note(path, record["seconds"], record["peak_gb"])
        return record

    def _keep(self, path: Path, value: Any, seconds: float, earlier: float = 0) -> dict[str, Any]:
        _write(path, value, {"seconds": seconds, "peak_gb": peak_gb()})
        self._made.add(path)
        _note(path, earlier, peak_gb())
        return _read(path)  # so that a first run and a rerun see the very same value


class Checkpoint:
    """A training loop's state, saved every few minutes."""

    interval_seconds = 180.0

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier_seconds = 0.0
        self._started = self._saved = time.perf_counter()

    def restore(self, tensors: dict[str, torch.Tensor], optimizer: Any) -> list[Any]:
        """Load saved state in place, and return the log: one entry for each finished step."""
        record = _read(self.path)
        if not record:
            return []
        saved, self.earlier_seconds = record["value"], record["seconds"]
        for name, tensor in tensors.items():
            tensor.detach().copy_(saved[f"tensor/{name}"])
        state = optimizer.state_dict()
        for key in (key for key in saved if key.startswith("optimizer/")):
            _, index, name = key.split("/")
            state["state"].setdefault(int(index), {})[name] = saved[key]
        optimizer.load_state_dict(state)
        return list(saved["log"])

    def save(self, tensors: dict[str, torch.Tensor], optimizer: Any, log: list[Any]) -> None:
        """Call after every step. It writes only when the interval has passed."""
        if time.perf_counter() - self._saved < self.interval_seconds or not devices._is_first():
            return
        state: dict[str, Any] = {f"tensor/{name}": tensor for name, tensor in tensors.items()}
        for index, moments in optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{index}/{name}": moment for name, moment in moments.items()}
        seconds = self.earlier_seconds + time.perf_counter() - self._started
        _write(self.path, {**state, "log": log}, {"seconds": seconds})
        self._saved = time.perf_counter()


def peak_gb(children: bool = False) -> float:
    """Peak resident memory of this process, or of its largest finished child."""
    if sys.platform == "win32":
        return 0.0
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def _one_at_a_time(path: Path) -> AbstractContextManager[object]:
    """Of several processes that want one artifact, the first makes it and the rest read it."""
    return filelock.FileLock(path.with_suffix(".lock")) if devices._is_shared() else nullcontext()


def _note(path: Path, saved_seconds: float, peak: float) -> None:
    if LEDGER in os.environ:
        with open(os.environ[LEDGER], "a", encoding="utf-8") as ledger:
            print(json.dumps([path.stem, saved_seconds, peak]), file=ledger)


def _write(path: Path, value: Any, header: dict[str, Any]) -> None:
    tensors = {}
    if isinstance(value, dict):
        tensors = {key: item for key, item in value.items() if isinstance(item, torch.Tensor)}
        value = {key: item for key, item in value.items() if key not in tensors}
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    # As bytes beside the tensors: a safetensors header is too small for a corpus.
    tensors["__json__"] = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"scalpel": json.dumps({"format": FORMAT, **header})})
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write to {path.parent}: {error}. Finished work is kept."
        ) from None


def _read(path: Path, header_only: bool = False) -> dict[str, Any]:
    """The header and value, or {} if the file is absent or damaged."""
    if not path.exists():
        return {}
    try:
        with safe_open(path, "pt") as file:
            record: dict[str, Any] = json.loads((file.metadata() or {})["scalpel"])
            if record["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer version. Update this one.")
            if header_only:
                return record
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        value = json.loads(tensors.pop("__json__").numpy().tobytes())
    except (SafetensorError, KeyError, ValueError):
        print(f"The artifact {path.parent.name}/{path.name} is damaged, and is not used.")
        return {}
    return {**record, "value": {**value, **tensors} if tensors else value}
