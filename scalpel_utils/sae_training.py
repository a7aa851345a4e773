"""Training the SAE. Notebook 02 defines this in its cells; notebook 08 imports the twin here."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._internal.base.sparse import sum_of_rows, topk_linear
from .sae import TopKSAE

IDLE_TOKENS = 10_000_000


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


def initial_sae(a: Tensor, plan: Any, seed: int) -> TopKSAE:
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


def train_sae(stream: Any, plan: Any, seed: int, bf16: bool, loop: Any) -> dict[str, Any]:
    sae, steps = initial_sae(next(stream.batches()), plan, seed), len(stream)
    optimizer = torch.optim.Adam(sae.parameters(), fused=True)
    idle = torch.zeros_like(sae.b_enc, dtype=torch.long)  # steps since each latent was active
    patience = min(steps / 20, IDLE_TOKENS / plan.batch_size)
    for step, a in loop.over(stream, {**sae.state_dict(), "idle": idle}, optimizer):
        ramp = min((step + 1) / 20, 1.0, 3 * (1 - step / steps))
        optimizer.param_groups[0]["lr"] = plan.learning_rate * ramp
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
    return {"log": loop.log, **sae.state_dict()}
