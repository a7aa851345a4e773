"""SAEs on disk: written in sparsify's format, and read from sparsify's or SAELens's."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ...sae import TopKSAE
from ...sae_training import variance
from ..base.errors import InputError
from ..base.files import replacing, write_text

MOST_UNEXPLAINED = 0.5  # on SmolLM2, a layer's own SAE leaves about 0.2, and its MLP's over 0.7
_SPARSIFY = {"encoder.weight": "W_enc", "encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_pre"}
# Options that would make the SAE compute something else, with the values that do not.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "activation": ("topk",),
    "architecture": ("topk",),
    "signed": (False,),
    "transcode": (False,),
    "skip_connection": (False,),
    "normalize_activations": ("none", None, False),
    "reshape_activations": ("none",),
    "center_writing_weights": (False,),
}


def write_sae(sae: TopKSAE, folder: Path, layer: int) -> None:
    weights = sae.state_dict()
    with replacing(folder / "sae.safetensors") as scratch:
        save_file({theirs: weights[ours].cpu() for theirs, ours in _SPARSIFY.items()}, scratch)
    config = {"activation": "topk", "k": sae.k, "num_latents": sae.n_latents, "d_in": sae.d_model}
    write_text(folder / "cfg.json", json.dumps(config | {"layer": layer}, indent=2) + "\n")


def read_sae(folder: Path, d_model: int | None = None, layer: int | None = None) -> TopKSAE:
    """Refuses an SAE of another width, or one that says that it is for another layer."""
    try:
        config = json.loads((folder / "cfg.json").read_text(encoding="utf-8-sig"))
        config |= config.get("metadata") or {}
        config |= config.get("model_from_pretrained_kwargs") or {}
        for key, allowed in _PLAIN.items():
            if config.get(key, allowed[0]) not in allowed:
                raise InputError(f"{folder} is not a plain TopK SAE: {key} is {config[key]!r}.")
        weights = _saelens(folder, config) if "d_sae" in config else _sparsify(folder)
        n_latents, width = weights["W_dec"].shape
        sae = TopKSAE(width, n_latents, int(config["k"]))
        sae.load_state_dict(weights)
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        raise InputError(f"{folder} holds no sparsify or SAELens TopK SAE ({cause}).") from None
    if d_model not in (None, width):
        raise InputError(f"The SAE in {folder} has width {width}, and the model has {d_model}.")
    if layer is not None and (own := _layer(folder, config)) not in (None, layer):
        raise InputError(f"The SAE in {folder} is for layer {own}, not {layer}. Set layer={own}.")
    return sae.requires_grad_(False)


def require_fit(sae: TopKSAE, a: torch.Tensor, name: str, layer: int) -> None:
    """An SAE's files need not say what it reads, so this tries it on the layer's activations."""
    unexplained = float((a - sae.decode(sae.encode(a))).square().sum() / variance(a))
    if not unexplained <= MOST_UNEXPLAINED:
        raise InputError(
            f"The SAE in {name} leaves {unexplained:.0%} of layer {layer}'s variance unexplained, "
            f"and the limit is {MOST_UNEXPLAINED:.0%}. It may be for another model or layer, or "
            "for an MLP's output."
        )


def _sparsify(folder: Path) -> dict[str, torch.Tensor]:
    weights = load_file(folder / "sae.safetensors")
    return {ours: weights[theirs].float() for theirs, ours in _SPARSIFY.items()}


def _saelens(folder: Path, config: dict[str, Any]) -> dict[str, torch.Tensor]:
    saved = load_file(folder / "sae_weights.safetensors")
    encoder, bias, decoder, centre = (
        saved[n].float() for n in ("W_enc", "b_enc", "W_dec", "b_dec")
    )
    if not config.get("apply_b_dec_to_input", True):
        bias = bias + centre @ encoder  # cancels our subtraction
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * lengths, bias * lengths, decoder / lengths[:, None]
    return {"W_enc": encoder.T, "b_enc": bias, "W_dec": decoder, "b_pre": centre}


def _layer(folder: Path, config: dict[str, Any]) -> int | None:
    if "layer" in config:
        return int(config["layer"])
    place = config.get("hook_name") or folder.resolve().name  # sparsify names the folder
    match = re.search(r"(?:^|\.)(?:blocks|layers|h)\.(\d+)(\..*)?$", place)
    if match and match[2] not in (None, ".hook_resid_post", ".hook_resid_pre"):
        raise InputError(f"The SAE in {folder} reads {place}, not a block's output.")
    return int(match[1]) - (match[2] == ".hook_resid_pre") if match else None
