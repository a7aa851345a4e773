"""A linear layer and TopK in one, whose backward pass touches only the k winners."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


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


def _topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest lie in the k groups with the largest maxima, so two short searches will do."""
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


class _TopKLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, centre: Tensor | None, k: int
    ) -> tuple[Tensor, Tensor]:
        x = x if centre is None else x - centre
        rows = max(1, 2**24 // len(weight))  # never hold all of tokens x latents
        tops = [_topk(F.linear(part, weight, bias), k) for part in x.split(rows)]
        values, indices = (torch.cat(parts) for parts in zip(*tops, strict=True))
        ctx.save_for_backward(x, weight, indices)
        ctx.mark_non_differentiable(indices)
        return values.to(weight.dtype), indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, indices = ctx.saved_tensors
        grad, winners = grads[0].contiguous(), indices.flatten()
        # Sorted by latent, each row of the weight's gradient is one weighted bag of tokens.
        order = winners.int().argsort(stable=True)
        counts = torch.bincount(winners, minlength=len(weight))
        grad_weight = F.embedding_bag(
            order // indices.shape[1],
            x,
            offsets=counts.cumsum(0) - counts,
            per_sample_weights=grad.flatten()[order],
            mode="sum",
        )
        grad_bias = grad.new_zeros(len(weight)).index_add_(0, winners, grad.flatten())
        grad_x = grad_centre = None
        if ctx.needs_input_grad[0]:
            grad_x = F.embedding_bag(indices, weight, per_sample_weights=grad, mode="sum")
        if ctx.needs_input_grad[3]:
            grad_centre = -grad_bias @ weight  # the sum of -grad_x over the tokens
        return grad_x, grad_weight, grad_bias, grad_centre, None
