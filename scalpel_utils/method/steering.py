"""Exported from notebooks/04_steering.ipynb. Edit that, and not this."""

from functools import partial
from scalpel_utils.method.ablation import Space
from scalpel_utils.method.ablation import mean_latents
from scalpel_utils.method.ablation import space_name
from scalpel_utils.method.train_sae import Latents
from scalpel_utils.sweeps import Sweep
from scalpel_utils.tracing import Edit
from scalpel_utils.tracing import TracedModel
from scalpel_utils.tracing import read_activations
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F
import torch


def steer(a: Tensor, space: Space, vector: Tensor, alpha: float) -> Tensor:
    """Add alpha times the vector to the active latents, and decode them."""
    z = space.encode(a)
    is_active = z.values != 0
    steered = z.values + alpha * vector[z.indices] * is_active
    return space.decode(Latents(steered, z.indices))


def sequence_means(space: Space, model: TracedModel, layer: int, ids: Tensor) -> Tensor:
    """Each sequence's mean latent vector, as [sequences, n_latents]."""

    def mean_of(a: Tensor) -> Tensor:
        return mean_latents(space.encode(a[1:]), space.n_latents)  # position 0 is a sink

    (means,) = read_activations(model, ids.tolist(), [layer], keep=mean_of)
    return torch.stack(means)


def unit_probe(means: Tensor, labels: Tensor, latents: Tensor) -> Tensor:
    """The weights of a logistic probe that sees only `latents`, at unit length."""
    probe = LogisticRegression(max_iter=2000).fit(means[:, latents].numpy(), labels.numpy())
    vector = means.new_zeros(means.shape[1])
    vector[latents] = means.new_tensor(probe.coef_[0])
    return F.normalize(vector, dim=0)


def mean_difference(means: Tensor, labels: Tensor) -> Tensor:
    return means[labels == 1].mean(dim=0) - means[labels == 0].mean(dim=0)


def steering_vectors(means: Tensor, labels: Tensor, top_latents: Tensor) -> dict[str, Tensor]:
    return {
        "steer_probe": unit_probe(means, labels, torch.arange(means.shape[1])),
        "steer_topk_probe": unit_probe(means, labels, top_latents.cpu()),
        "steer_mean_diff": mean_difference(means, labels),
    }


def steering_sweep(method: str, space: Space, vector: Tensor, span: Tensor) -> Sweep:
    """Steering ever further from addresses. The amount is the size of alpha."""
    vector = vector.to(span.device)

    def edit_at(amount: float) -> Edit:
        return partial(steer, space=space, vector=vector, alpha=-float(amount))

    # The search begins where the vector is an eighth as long as a typical activation.
    first = float(span.norm(dim=1).median()) / 8 / float(vector.norm())
    return Sweep(method, space_name(space), edit_at, "α = -{:g}", first)
