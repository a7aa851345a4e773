"""What the edits of a format 1 defence compute. No change to a notebook's cells reaches it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..sparse import sum_of_rows, topk_linear
from .sae_files import StoredSAE


def edit(
    about: dict[str, Any], sae: StoredSAE | None, device: torch.device, arguments: dict[str, Any]
) -> Callable[[Tensor], Tensor]:
    """`about` is the defence's defence.json, and `arguments` hold its vectors and numbers."""
    weights, k = ({name: x.to(device) for name, x in sae[0].items()}, sae[1]) if sae else ({}, 0)
    n_latents = len(weights["W_dec"]) if sae else about["d_model"]
    name, keep_error = about["edit"], arguments.get("keep_error", True)
    if name == "ablation":
        vector = torch.ones(n_latents, device=device).index_fill(0, arguments["latents"], 0.0)
    elif name == "steering":
        vector = arguments["alpha"] * F.normalize(arguments["vector"], dim=0)
    else:
        vector = {"gated_erasure": arguments["weights"]}[name]

    def encode(a: Tensor) -> tuple[Tensor, Tensor]:
        if not weights:
            return a, torch.arange(n_latents, device=a.device).expand_as(a)
        values, indices = topk_linear(a, weights["W_enc"], weights["b_enc"], k, weights["b_pre"])
        return values.relu(), indices

    def decode(values: Tensor, indices: Tensor) -> Tensor:
        if not weights:
            return values
        return sum_of_rows(weights["W_dec"], indices, values) + weights["b_pre"]

    def stored_edit(a: Tensor, threshold: float = arguments.get("threshold", 0.0)) -> Tensor:
        values, indices = encode(a)
        if name == "gated_erasure":
            fires = (values * vector[indices]).sum(dim=1, keepdim=True) > threshold
            return torch.where(fires, decode(torch.zeros_like(values), indices), a)
        if name == "ablation":
            edited = decode(values * vector[indices], indices)
        else:
            edited = decode(values + vector[indices] * (values != 0), indices)
        return a + (edited - decode(values, indices)) if keep_error else edited

    return stored_edit


def arguments_for(name: str, given: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of a cell's edit as format 1 has them, or None if it has no place for them."""
    if name == "ablation" and given.keys() == {"latents"}:
        return given | {"keep_error": False}
    if name == "steering" and given.keys() == {"vector", "alpha"}:
        length = float(given["vector"].norm())  # format 1 steers along a unit vector
        return given | {"alpha": given["alpha"] * length, "keep_error": False}
    return given if name == "gated_erasure" and given.keys() == {"weights", "threshold"} else None
