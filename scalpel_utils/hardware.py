"""Which device and precision a run uses."""

import platform
from pathlib import Path

import torch

from .errors import InputError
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


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
