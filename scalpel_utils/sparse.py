"""The SAE's two products, with backward passes that touch only the k winners."""

import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from .products import linear

warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")


def topk_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    k: int,
    centre: Tensor | None = None,
    bf16: bool = False,
) -> tuple[Tensor, Tensor]:
    """The values and gradients of `F.linear(x - centre, weight, bias).topk(k)`, in no fixed order.

    With `bf16`, the forward product is rounded. The results and the gradients keep their type.
    """
    with torch.autocast(x.device.type, torch.bfloat16) if bf16 else nullcontext():
        values, indices = _TopKLinear.apply(x, weight, bias, centre, k)
    return values, indices


def sum_of_rows(weight: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """For each token, the sum of `values[j] * weight[indices[j]]`. Its indices must differ."""
    if weight.is_cpu and weight.requires_grad:  # torch's own backward pass is slow there
        return cast(Tensor, _SumOfRows.apply(weight, indices, values))
    return F.embedding_bag(indices, weight, per_sample_weights=values, mode="sum")


def _topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest lie in the k groups with the largest maxima, so two short searches will do."""
    if scores.is_cpu and scores.dtype == torch.bfloat16:
        # Positive floats sort as their bits do, and integers compare faster.
        bits, indices = _topk(scores.view(torch.int16), k)
        if (bits >= 0).all():
            return bits.view(torch.bfloat16), indices
    width = scores.shape[1]
    size = 8 if width >= 64 * k else 4
    if width < 16 * k or width % size:
        values, indices = scores.topk(k, sorted=False)
        return values, indices
    groups = scores.unflatten(1, (size, -1)).amax(dim=1).topk(k, sorted=False).indices
    starts = torch.arange(0, width, width // size, device=scores.device)
    candidates = (starts[:, None] + groups[:, None]).flatten(1)
    values, places = scores.gather(1, candidates).topk(k, sorted=False)
    return values, candidates.gather(1, places)


class _ByLatent(NamedTuple):
    """The winners sorted by latent, so that a row of a weight's gradient is one bag of tokens."""

    order: Tensor
    tokens: Tensor
    bounds: Tensor

    @classmethod
    def of(cls, indices: Tensor, n_latents: int) -> "_ByLatent":
        latents, order = indices.flatten().int().sort(stable=True)
        each = torch.arange(n_latents + 1, dtype=latents.dtype, device=latents.device)
        return cls(order, order // indices.shape[1], torch.searchsorted(latents, each))

    def sum(self, x: Tensor, amounts: Tensor) -> Tensor:
        weights = amounts.flatten()[self.order]
        return F.embedding_bag(
            self.tokens, x, self.bounds[:-1], per_sample_weights=weights, mode="sum"
        )


class _TopKLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, centre: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        x = x if centre is None else x - centre
        rows = max(1, 2**24 // len(weight))  # never hold all of tokens x latents
        tops = [_topk(linear(part, weight, bias), k) for part in x.split(rows)]
        values, indices = (torch.cat(parts) for parts in zip(*tops, strict=True))
        ctx.save_for_backward(x, weight, indices)
        ctx.mark_non_differentiable(indices)
        return values.to(weight.dtype), indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, indices = ctx.saved_tensors
        grad, winners = grads[0].contiguous(), indices.flatten()
        grad_weight = _ByLatent.of(indices, len(weight)).sum(x, grad)
        grad_bias = grad.new_zeros(len(weight)).index_add_(0, winners, grad.flatten())
        grad_x = grad_centre = None
        if ctx.needs_input_grad[0]:
            grad_x = F.embedding_bag(indices, weight, per_sample_weights=grad, mode="sum")
        if ctx.needs_input_grad[3]:
            grad_centre = -weight.T.mv(grad_bias)  # the sum of -grad_x over the tokens
        return grad_x, grad_weight, grad_bias, grad_centre, None


class _SumOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weight, indices, values)
        return sum_of_rows(weight.detach(), indices, values.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, indices, values = ctx.saved_tensors
        grad, winners = grads[0].contiguous(), _ByLatent.of(indices, len(weight))
        zeros, shape = values.new_zeros(values.numel()), (len(weight), len(grad))
        wanted = torch.sparse_csr_tensor(winners.bounds, winners.tokens, zeros, shape)
        products = torch.sparse.sampled_addmm(wanted, weight, grad.T, beta=0.0).values()
        grad_values = zeros.scatter(0, winners.order, products).view_as(values)
        return winners.sum(grad, values), None, grad_values
