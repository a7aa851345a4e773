"""Which device and precision a run uses, and how several devices share its work."""

import os
import platform
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from .errors import InputError
from .progress import SHARED, progress
from .settings import ModelSettings

# MKL picks its kernels for cos, exp and the like on first use. If two threads get there together,
# one can get a coarse kernel (PyTorch issue 188792). One element is computed on one thread.
torch.ones(1).cos()


def choose(settings: ModelSettings) -> tuple[torch.device, torch.dtype]:
    present = {
        "cpu": True,
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
    }
    kind = settings.device
    if kind == "auto":
        kind = "cuda" if present["cuda"] else "cpu"
    if not present[kind]:
        raise InputError(f'model.device is "{kind}", but torch finds no such device here.')
    if kind == "cuda":  # cuDNN plans each shape anew, and has given wrong tokens (PyTorch 193893)
        torch.backends.cuda.enable_cudnn_sdp(False)
    bf16 = settings.precision == "bf16" or (settings.precision == "auto" and native_bf16(kind))
    return torch.device(kind), torch.bfloat16 if bf16 else torch.float32


def native_bf16(kind: str) -> bool:
    """Emulated bf16 is slower than fp32. A T4 gets fp32 too, since fp16 can overflow."""
    if kind == "cuda":
        return torch.cuda.get_device_capability()[0] >= 8
    return kind == "cpu" and bool({"avx512_bf16", "amx_bf16"} & set(_cpu_info("flags").split()))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = _cpu_info("model name") or platform.machine()
    return "Apple GPU" if device.type == "mps" else f"{name}, {torch.get_num_threads()} threads"


def in_words(device: torch.device, dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')} on {describe(device)}"


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


class Processes:
    """Each runs the same notebook on its own device. With one, all of this does nothing."""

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
