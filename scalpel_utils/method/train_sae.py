"""Exported from notebooks/02_train_sae.ipynb. Edit that, and not this."""

from scalpel_utils.activations import ActivationStream
from scalpel_utils.settings import SaeSettings
from scalpel_utils.sparse import sum_of_rows
from scalpel_utils.sparse import topk_linear
from scalpel_utils.training import Loop
from scalpel_utils.training import Weights
from torch import Tensor
from torch import nn
from torch.nn import functional as F
from typing import Any
from typing import NamedTuple
import torch


class Latents(NamedTuple):
    """A sparse z: for each token, which latents were kept and their values. Both [tokens, k]."""

    values: Tensor
    indices: Tensor


class DenseTopKSAE(nn.Module):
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
        values, indices = self.top_scores(a, bf16)
        return Latents(values.relu(), indices)

    def decode(self, z: Latents) -> Tensor:
        return self.written(z) + self.b_pre

    def top_scores(self, a: Tensor, bf16: bool) -> tuple[Tensor, Tensor]:
        return ((a - self.b_pre) @ self.W_enc.T + self.b_enc).topk(self.k)

    def written(self, z: Latents) -> Tensor:
        zeros = z.values.new_zeros(len(z.values), self.n_latents)
        return zeros.scatter(1, z.indices, z.values) @ self.W_dec


class TopKSAE(DenseTopKSAE):
    def top_scores(self, a: Tensor, bf16: bool) -> tuple[Tensor, Tensor]:
        return topk_linear(a, self.W_enc, self.b_enc, self.k, self.b_pre, bf16)

    def written(self, z: Latents) -> Tensor:
        return sum_of_rows(self.W_dec, z.indices, z.values)


def variance(a: Tensor) -> Tensor:
    return (a - a.mean(dim=0)).square().sum()


def auxk_error(sae: TopKSAE, a: Tensor, error: Tensor, dead: Tensor) -> Tensor:
    """How badly the dead latents predict the main reconstruction's error."""
    rows = dead.nonzero()[:, 0]  # once, since each use of a mask makes the host wait for a GPU
    if not len(rows):
        return a.new_zeros(())
    k_aux = min(sae.d_model // 2, len(rows))
    values, indices = topk_linear(a - sae.b_pre, sae.W_enc[rows], sae.b_enc[rows], k_aux)
    guess = sum_of_rows(sae.W_dec[rows], indices, values.relu())
    return (error.detach() - guess).square().sum()


def initial_sae(a: Tensor, plan: SaeSettings, seed: int) -> TopKSAE:
    sae = TopKSAE(a.shape[1], plan.n_latents, plan.k, seed).to(a.device)
    with torch.no_grad():
        sae.b_pre[:] = a.mean(dim=0)
        written = sae.decode(sae.encode(a)) - sae.b_pre
        sae.W_enc.mul_((written * (a - sae.b_pre)).sum() / written.square().sum())
    return sae


@torch.no_grad()
def update(sae: TopKSAE, optimizer: torch.optim.Optimizer) -> None:
    """One step, with the decoder's rows held on the unit sphere."""
    gradient: Any = sae.W_dec.grad
    lengthwise = (gradient * sae.W_dec).sum(dim=1, keepdim=True)
    gradient.addcmul_(lengthwise, sae.W_dec, value=-1)
    torch.nn.utils.clip_grad_norm_(sae.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    F.normalize(sae.W_dec, dim=1, out=sae.W_dec.data)


IDLE_TOKENS = 10_000_000


def train_sae(
    stream: ActivationStream, plan: SaeSettings, seed: int, bf16: bool, loop: Loop
) -> tuple[Weights, list[dict[str, float]]]:
    """The trained weights, and a log of each step."""
    sae, steps = initial_sae(next(stream.batches()), plan, seed), len(stream)
    others = [weight for weight in sae.parameters() if weight is not sae.W_dec]
    optimizer = torch.optim.Adam([{"params": others}, {"params": [sae.W_dec]}], fused=True)
    idle = torch.zeros_like(sae.b_enc, dtype=torch.long)  # steps since each latent was active
    patience = min(steps / 20, IDLE_TOKENS / plan.batch_size)
    for step, a in loop.over(stream, {**sae.state_dict(), "idle": idle}, optimizer):
        ramp = min((step + 1) / 20, 1.0, 3 * (1 - step / steps))
        optimizer.param_groups[0]["lr"] = plan.learning_rate * ramp
        optimizer.param_groups[1]["lr"] = plan.learning_rate * ramp * plan.decoder_rate
        total, dead = variance(a), idle > patience
        with torch.enable_grad():
            z = sae.encode(a, bf16)
            error = a - sae.decode(z)
            fvu = error.square().sum() / total
            aux = auxk_error(sae, a, error, dead) / total
            (fvu + plan.aux_weight * aux).backward()
        update(sae, optimizer)
        uses = torch.zeros_like(idle).index_add(0, z.indices.ravel(), z.values.ravel().gt(0).long())
        idle[:] = torch.where(uses > 0, 0, idle + 1)
        loop.record({"fvu": fvu, "aux": aux, "dead": dead.float().mean()})
    return dict(sae.state_dict()), loop.log


def sae_with(weights: Weights, k: int) -> TopKSAE:
    """A frozen SAE with these weights."""
    n_latents, d_model = weights["W_dec"].shape
    sae = TopKSAE(d_model, n_latents, k)
    sae.load_state_dict(weights)
    return sae.requires_grad_(False)


def reconstruct(a: Tensor, sae: TopKSAE) -> Tensor:
    return sae.decode(sae.encode(a))


def unexplained_pct(sae: TopKSAE, a: Tensor) -> float:
    return 100 * float((a - reconstruct(a, sae)).square().sum() / variance(a))
