"""Sharing work between devices with Accelerate. Every process runs the same notebook.

With one process, which is the default, each function here does the plain thing.
"""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from ._progress import SHARED, progress

Rows = TypeVar("Rows", list[Any], torch.Tensor)

_state: PartialState | None = None


def my_part(rows: Rows) -> Rows:
    """This process's share of a batch."""
    return rows[_state.process_index :: _state.num_processes] if _state else rows


def add_up(*tensors: torch.Tensor) -> None:
    """Replace each tensor by its sum over the processes."""
    for tensor in tensors if _state else ():
        tensor.detach().copy_(reduce(tensor.detach(), "sum"))


def spread(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    """`function` of each item, in order. Each process works on its share, and gets them all."""
    mine = [function(item) for item in progress(my_part(list(items)), label)]
    parts = gather_object([mine]) if _state else [mine]
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]


def _join(device: torch.device) -> None:
    global _state
    if SHARED in os.environ and _state is None:
        # One process may wait for hours while another finishes its share of a sweep.
        _state = PartialState(cpu=device.type == "cpu", timeout=timedelta(days=1))


def _is_shared() -> bool:
    return _state is not None


def _is_first() -> bool:
    return _state is None or _state.is_main_process


def _wait_for_all() -> None:
    if _state:
        _state.wait_for_everyone()
