"""The k-sparse autoencoder, and the raw coordinates that stand in for it in controls.

Notebook 02 defines the autoencoder in its cells. Later notebooks import the twin here.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._internal.base.sparse import sum_of_rows, topk_linear


class Latents(NamedTuple):
    """A sparse z: for each token, which latents were kept and their values. Both [tokens, k]."""

    values: Tensor
    indices: Tensor


class TopKSAE(nn.Module):
    """Row i of W_enc detects latent i; row i of W_dec is the direction that it writes."""

    def __init__(self, d_model: int, n_latents: int, k: int, seed: int = 0) -> None:
        super().__init__()
        self.d_model, self.n_latents, self.k = d_model, n_latents, k
        noise = torch.randn(n_latents, d_model, generator=torch.Generator().manual_seed(seed))
        self.W_dec = nn.Parameter(F.normalize(noise, dim=1))
        self.W_enc = nn.Parameter(self.W_dec.detach().clone())  # a tied start
        self.b_enc = nn.Parameter(torch.zeros(n_latents))
        self.b_pre = nn.Parameter(torch.zeros(d_model))

    def encode(self, a: Tensor, bf16: bool = False) -> Latents:
        """z = ReLU(TopK(W_enc (a - b_pre) + b_enc)), for a of shape [tokens, d_model]."""
        values, indices = topk_linear(a, self.W_enc, self.b_enc, self.k, self.b_pre, bf16)
        return Latents(values.relu(), indices)

    def decode(self, z: Latents) -> Tensor:
        """W_dec z + b_pre, summing only the k rows that are in use."""
        return sum_of_rows(self.W_dec, z.indices, z.values) + self.b_pre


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
