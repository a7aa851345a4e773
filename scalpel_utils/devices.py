"""Sharing work between devices. Every process runs the same notebook.

With one process, which is the default, each function here does the plain thing.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from ._internal.base.processes import PROCESSES
from ._internal.base.progress import progress

Rows = TypeVar("Rows", list[Any], torch.Tensor)


def my_part(rows: Rows) -> Rows:
    """This process's share of a batch."""
    return cast(Rows, PROCESSES.part(rows))


def shares(count: int) -> list[list[int]]:
    """The numbers below `count`, dealt out to the processes. Every process must call it."""
    return [share for share in PROCESSES.gathered(my_part(list(range(count)))) if share]


def add_up(*tensors: torch.Tensor) -> None:
    """Replace each tensor by its sum over the processes."""
    for tensor in tensors if PROCESSES.are_several else ():
        tensor.detach().copy_(PROCESSES.total(tensor.detach()))


def spread(function: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    """`function` of each item, in order. Each process works on its share, and gets them all."""
    parts = PROCESSES.gathered([function(item) for item in progress(my_part(list(items)), label)])
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]
