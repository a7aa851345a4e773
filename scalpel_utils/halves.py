"""A CPU spends much of its time on waking threads, so half a batch gets half the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from threading import Event
from typing import Any, TypeVar

import torch

from .devices import PROCESSES

Half = TypeVar("Half")
Result = TypeVar("Result")


def gains_from_halves(hf: Any) -> bool:
    return hf.device.type == "cpu" and torch.get_num_threads() > 1 and not PROCESSES.are_several


def second_face(module: Any) -> Any:
    """New modules around the very same weights and hooks, so a change to those shows in both."""
    face = copy(module)
    parts = module._modules.items()
    face._modules = {name: None if x is None else second_face(x) for name, x in parts}
    return face


def side_by_side(work: Callable[[Half], Result], halves: Sequence[Half], hf: Any) -> list[Result]:
    """`work` on both at once. After Ctrl-C or an error, they stop at `hf`'s next forward pass."""
    threads, stop = torch.get_num_threads(), Event()

    def check(*_: Any) -> None:
        if stop.is_set():
            raise KeyboardInterrupt

    def on_half_of_the_cores(half: Half) -> Result:
        torch.set_num_threads(threads // 2)
        return work(half)

    try:
        watching = hf.get_input_embeddings().register_forward_pre_hook(check)
        with watching, ThreadPoolExecutor(2) as pool:
            try:
                return list(pool.map(on_half_of_the_cores, halves))
            finally:
                stop.set()
    finally:
        torch.set_num_threads(threads)
