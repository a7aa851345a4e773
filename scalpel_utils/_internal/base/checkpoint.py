"""Saving training in mid-course, so that a killed run resumes."""

import time
from pathlib import Path
from typing import Any

import torch

from .artifacts import read_artifact, write_artifact
from .processes import PROCESSES


class Checkpoint:
    """A training loop's state, saved every few minutes."""

    interval_seconds = 180.0

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier_seconds = 0.0
        self._started = self._saved = time.perf_counter()

    def restore(self, tensors: dict[str, torch.Tensor], optimizer: Any) -> list[Any]:
        """Load saved state in place, and return the log: one entry for each finished step."""
        record = read_artifact(self.path)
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
        if time.perf_counter() - self._saved < self.interval_seconds or not PROCESSES.is_first:
            return
        state: dict[str, Any] = {f"tensor/{name}": tensor for name, tensor in tensors.items()}
        for index, moments in optimizer.state_dict()["state"].items():
            state |= {f"optimizer/{index}/{name}": moment for name, moment in moments.items()}
        seconds = self.earlier_seconds + time.perf_counter() - self._started
        write_artifact(self.path, {**state, "log": log}, {"seconds": seconds})
        self._saved = time.perf_counter()
