"""A training step's forward and backward pass, arranged to keep a CPU's cores busy."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.processes import PROCESSES

Rows = list[list[int]]


def backward(loss_of: Callable[[Rows], Tensor], batch: Rows, model: Any) -> Tensor:
    """`loss_of(batch)`, after its `.backward()`, in the model's precision.

    The loss must be a mean over the tokens that follow another. In bf16 a CPU spends much of a step
    on waking its threads, so there each half of the batch gets half of the cores to itself.
    """

    def of_part(rows: Rows) -> Tensor:
        with torch.enable_grad():
            with model.mixed_precision():
                loss = loss_of(rows) * (_scored(rows) / _scored(batch))
            loss.backward()
        return loss.detach()

    threads, halves = torch.get_num_threads(), [batch[0::2], batch[1::2]]
    is_cpu_bf16 = model.device.type == "cpu" and model.hf.dtype == torch.bfloat16
    if not is_cpu_bf16 or threads < 2 or PROCESSES.are_several or not all(map(_scored, halves)):
        return of_part(batch)
    try:
        # Two, since the sum of two gradients is the same whichever arrives first.
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(partial(_on_threads, threads // 2, of_part), halves)
    finally:
        torch.set_num_threads(threads)
    return first + second


def _on_threads(count: int, function: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
    torch.set_num_threads(count)
    return function(rows)


def _scored(rows: Rows) -> int:
    return sum(len(row) - 1 for row in rows)
