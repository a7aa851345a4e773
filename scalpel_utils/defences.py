"""The defences as plain tensor functions. An edit maps activations to activations.

Notebooks 03, 04 and 08 define these in their cells. Later notebooks import the twins here.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import csr_array
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from .sae import Latents, Space

Edit = Callable[[Tensor], Tensor]  # [tokens, d_model] -> [tokens, d_model], in float32


def no_edit(a: Tensor) -> Tensor:
    return a


def edit_latents(space: Space, change: Callable[[Latents], Tensor], keep_error: bool) -> Edit:
    """Encode, give the latents the values `change(z)`, and write the result back."""

    def edit(a: Tensor) -> Tensor:
        z = space.encode(a)
        edited = space.decode(Latents(change(z), z.indices))
        return a + (edited - space.decode(z)) if keep_error else edited

    return edit


def reconstruction(space: Space) -> Edit:
    return edit_latents(space, lambda z: z.values, keep_error=False)


def ablation(space: Space, latents: Tensor, keep_error: bool = True) -> Edit:
    """Zero the given latents."""
    keep = torch.ones(space.n_latents, device=latents.device).index_fill(0, latents, 0.0)
    return edit_latents(space, lambda z: z.values * keep[z.indices], keep_error)


def steering(space: Space, vector: Tensor, alpha: float, keep_error: bool = True) -> Edit:
    """Add alpha times the unit vector to the latents that are active."""
    push = alpha * F.normalize(vector, dim=0)
    return edit_latents(space, lambda z: z.values + push[z.indices] * (z.values != 0), keep_error)


def gate_score(z: Latents, weights: Tensor) -> Tensor:
    """For each token, a weighted sum of its active latents."""
    return (z.values * weights[z.indices]).sum(dim=1)


def gated_erasure(space: Space, weights: Tensor, threshold: float) -> Edit:
    """Ours, not the paper's. Above the threshold, zero every latent and drop the SAE's error."""

    def edit(a: Tensor) -> Tensor:
        z = space.encode(a)
        erased = space.decode(Latents(torch.zeros_like(z.values), z.indices))
        return torch.where(gate_score(z, weights)[:, None] > threshold, erased, a)

    return edit


def mean_latents(z: Latents, n_latents: int) -> Tensor:
    """Each latent's mean over the tokens, counting zero where it is not active."""
    totals = z.values.new_zeros(n_latents).index_add(0, z.indices.flatten(), z.values.flatten())
    return totals / len(z.values)


def rank_latents(space: Space, activations: Tensor) -> Tensor:
    """The latents that are active on these tokens, strongest first by mean magnitude."""
    z = space.encode(activations)
    magnitude = mean_latents(Latents(z.values.abs(), z.indices), space.n_latents)
    order = magnitude.argsort(descending=True, stable=True)
    return order[magnitude[order] > 0]


def probe_vector(space: Space, address: Tensor, other: Tensor, latents: Tensor) -> Tensor:
    """Weights of a logistic probe that tells the two sets of tokens apart from `latents` alone."""
    features = as_matrix(space.encode(torch.cat([address, other])), space.n_latents)
    features = features[:, latents.cpu().numpy()]
    labels = np.arange(features.shape[0]) < len(address)
    # The two sets are easy to separate, so a weak penalty would leave much of the vector to noise.
    probe = LogisticRegression(C=5e-4, class_weight="balanced", max_iter=2000).fit(features, labels)
    vector = address.new_zeros(space.n_latents)
    vector[latents] = address.new_tensor(probe.coef_[0])
    return vector


def topk_probe_vector(space: Space, address: Tensor, other: Tensor, top_latents: int) -> Tensor:
    return probe_vector(space, address, other, rank_latents(space, address)[:top_latents])


def mean_difference(space: Space, address: Tensor, other: Tensor) -> Tensor:
    means = [mean_latents(space.encode(tokens), space.n_latents) for tokens in (address, other)]
    return means[0] - means[1]


def steering_vector(
    method: str, space: Space, address: Tensor, other: Tensor, top_latents: int
) -> Tensor:
    if method == "steer_mean_diff":
        return mean_difference(space, address, other)
    if method == "steer_topk_probe":
        return topk_probe_vector(space, address, other, top_latents)
    return probe_vector(space, address, other, torch.arange(space.n_latents, device=address.device))


def as_matrix(z: Latents, n_latents: int) -> csr_array:
    """[tokens, n_latents], as scikit-learn takes it."""
    tokens, k = z.values.shape
    values, columns = z.values.cpu().double().flatten(), z.indices.cpu().int().flatten()
    row_starts = np.arange(tokens + 1, dtype=np.int32) * k
    return csr_array((values.numpy(), columns.numpy(), row_starts), shape=(tokens, n_latents))
