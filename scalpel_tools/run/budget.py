"""Setting a run's estimated cost against this machine, before any work."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from scalpel_utils.errors import InputError
from scalpel_utils.settings import Settings

from . import estimate
from .launch import SHAREABLE

LIBRARY_BYTES, CUDA_CONTEXT_BYTES = 1.0e9, 0.4e9
SLACK = 1.25  # allocators keep freed memory, and measured peaks pass the sum of the tensors


class Machine(NamedTuple):
    host_bytes: float
    device_bytes: float | None  # None where the model shares the host's memory
    disk_bytes: float  # what is free, and what this profile's artifacts already take

    @classmethod
    def here(cls, device: torch.device, artifacts: Path) -> "Machine":
        host, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
        if limit.is_file() and limit.read_text().strip().isdigit():  # a container's limit
            host = min(host, int(limit.read_text()))
        nearest = next(folder for folder in (artifacts, *artifacts.parents) if folder.exists())
        used = sum(path.stat().st_size for path in artifacts.glob("**/*.safetensors"))
        card = torch.cuda.get_device_properties(0).total_memory if device.type == "cuda" else None
        return cls(host, card, shutil.disk_usage(nearest).free + used)


class Cost(NamedTuple):
    what: str
    needed: float
    present: float
    cause: str

    def __str__(self) -> str:
        return f"{self.needed / 1e9:.1f} GB of {self.what} ({self.present / 1e9:.1f} GB here)"


def costs(
    settings: Settings,
    shape: estimate.Shape,
    dtype: torch.dtype,
    machine: Machine,
    notebooks: Collection[str],
    processes: int = 1,
    has_baselines: bool = False,
) -> list[Cost]:
    """Each step's memory, in the order of the run, and then the disk.

    `has_baselines` says that an earlier run of notebook 07 has left its models.
    """
    found = []
    for need in estimate.memory(settings, shape, dtype, has_baselines or "07" in notebooks):
        if set(need.notebooks) & set(notebooks):
            cause, host = f"for {need.step}. {need.advice}", LIBRARY_BYTES + SLACK * need.on_host
            if machine.device_bytes is None:
                host += SLACK * need.on_device
            else:
                card = 2 * CUDA_CONTEXT_BYTES + SLACK * need.on_device  # the runner has one too
                found.append(Cost("GPU memory", card, machine.device_bytes, cause))
                passing = max(need.in_transit, dtype.itemsize * shape.weights)
                host = max(host, LIBRARY_BYTES + passing)
            copies = processes if need.notebooks[0] in SHAREABLE else 1
            found.append(Cost("memory", copies * host, machine.host_bytes, cause))
    if found:
        disk = estimate.disk(settings, shape)
        if machine.device_bytes is None:
            disk["Lower data.test_people"] = estimate.kept_prompts(settings, shape, dtype)
            disk["Lower baking.examples"] = estimate.kept_examples(settings, shape, dtype)
        cause = f"for its artifacts. {max(disk, key=disk.__getitem__)}, or move --artifacts"
        found.append(Cost("disk", sum(disk.values()), machine.disk_bytes, cause))
    return found


def refuse_what_cannot_fit(costs: list[Cost]) -> None:
    for cost in costs:
        if cost.needed > cost.present:
            raise InputError(f"This needs about {cost} {cost.cause}. --anyway tries regardless.")


def in_words(costs: list[Cost]) -> list[str]:
    largest = {cost.what: cost for cost in sorted(costs, key=lambda cost: cost.needed)}
    parts = [str(largest[what]) for what in sorted(largest, reverse=True)]
    return [f"Estimate: {', '.join(parts)}."] if parts else []
