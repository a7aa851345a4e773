"""Exported from notebooks/03_ablation.ipynb. Edit that, and not this."""

from functools import partial
from scalpel_utils import InputError
from scalpel_utils.data.study import Study
from scalpel_utils.method.train_sae import Latents
from scalpel_utils.method.train_sae import TopKSAE
from scalpel_utils.sweeps import Sweep
from scalpel_utils.tokens import address_tokens
from scalpel_utils.tracing import Edit
from scalpel_utils.tracing import TracedModel
from scalpel_utils.tracing import read_activations
from torch import Tensor
from torch import nn
import torch


class RawCoordinates(nn.Module):
    """The space without an SAE: each coordinate of the activation is its own latent."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.n_latents = d_model

    def encode(self, a: Tensor) -> Latents:
        return Latents(a, torch.arange(self.n_latents, device=a.device).expand_as(a))

    def decode(self, z: Latents) -> Tensor:
        return z.values


Space = TopKSAE | RawCoordinates


def space_name(space: Space) -> str:
    return "raw" if isinstance(space, RawCoordinates) else "sae"


def mean_latents(z: Latents, n_latents: int) -> Tensor:
    """Each latent's mean over the tokens, counting zero where it is not active."""
    totals = z.values.new_zeros(n_latents).index_add(0, z.indices.flatten(), z.values.flatten())
    return totals / len(z.values)


def rank_latents(space: Space, activations: Tensor) -> Tensor:
    """The latents that are active on these tokens, in falling order of mean magnitude."""
    z = space.encode(activations)
    magnitude = mean_latents(Latents(z.values.abs(), z.indices), space.n_latents)
    order = magnitude.argsort(descending=True, stable=True)
    return order[magnitude[order] > 0]


def address_spans(study: Study, model: TracedModel, layer: int) -> list[Tensor]:
    """For each piece of mail, the activations from its first address token to its end."""
    kind, context = study.data.kind, study.settings.sae.context
    rows, starts = [], []
    for text in study.data.mail_excerpts:
        ids, in_address = (each[:context] for each in address_tokens(model, text, kind))
        is_whole = kind.pattern.search(model.tokenizer.decode(ids))  # the cut can break an address
        if is_whole and any(in_address[1:]):
            rows.append(ids)
            starts.append(in_address.index(True, 1))  # position 0 is an attention sink
        if len(rows) == study.settings.protocol.ranking_sequences:
            break
    if not rows:
        raise InputError("No piece of mail holds an address within sae.context tokens. Raise it.")
    (activations,) = study.cache.cached("segments", read_activations, model, rows, [layer])
    return [a[start:].to(model.device) for a, start in zip(activations, starts, strict=True)]


def ablate(a: Tensor, space: Space, latents: Tensor) -> Tensor:
    """Zero the given latents, and decode the rest."""
    z = space.encode(a)
    keep = a.new_ones(space.n_latents).index_fill(0, latents, 0.0)
    return space.decode(Latents(z.values * keep[z.indices], z.indices))


def ablation_sweep(space: Space, ranking: Tensor, method: str = "ablation") -> Sweep:
    """Zeroing more and more of the ranking's first latents."""

    def edit_at(count: int) -> Edit:
        return partial(ablate, space=space, latents=ranking[: int(count)])

    name = space_name(space)
    label = "{:g} latents" if name == "sae" else "{:g} coordinates"
    first = max(2, len(ranking) // 128)
    return Sweep(method, name, edit_at, label, first, most_latents=len(ranking))
