"""Sharing work between processes, each of which runs the same notebook on a device of its own.

With one process, which is the default, everything here does the plain thing.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from .progress import SHARED, progress


class Processes:
    cache_key = None  # results have the same keys for any number of processes
    _state: PartialState | None = None

    def join(self, device: torch.device) -> None:
        if SHARED in os.environ and self._state is None:
            # One process may wait for hours while another finishes its share of a sweep.
            self._state = PartialState(cpu=device.type == "cpu", timeout=timedelta(days=1))

    @property
    def are_several(self) -> bool:
        return self._state is not None

    @property
    def is_first(self) -> bool:
        return self._state is None or self._state.is_main_process

    def part(self, rows: Any) -> Any:
        state = self._state
        return rows[state.process_index :: state.num_processes] if state else rows

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        return reduce(tensor, "sum") if self._state else tensor

    def gathered(self, mine: Any) -> list[Any]:
        return gather_object([mine]) if self._state else [mine]

    def wait_for_all(self) -> None:
        if self._state:
            self._state.wait_for_everyone()


PROCESSES = Processes()


def spread(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    """`function` of each item, in order. Each process works on its share, and gets them all."""
    mine = [function(item) for item in progress(PROCESSES.part(list(items)), label)]
    parts = PROCESSES.gathered(mine)
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]
