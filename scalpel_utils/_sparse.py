"""A linear layer and TopK in one, whose backward pass touches only the k winners."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def topk_linear(
    x: Tensor, weight: Tensor, bias: Tensor, k: int, bf16: bool = False
) -> tuple[Tensor, Tensor]:
    """Same values and gradients as `F.linear(x, weight, bias).topk(k)`, in no fixed order.

    With `bf16`, the forward product is rounded. The results and the gradients keep their type.
    """
    with torch.autocast(x.device.type, torch.bfloat16) if bf16 else nullcontext():
        values, indices = _TopKLinear.apply(x, weight, bias, k)
    return values, indices


class _TopKLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> tuple[Tensor, Tensor]:
        rows = max(1, 2**24 // len(weight))  # never hold all of tokens x latents
        tops = [F.linear(part, weight, bias).topk(k, sorted=False) for part in x.split(rows)]
        values = torch.cat([top.values for top in tops]).to(weight.dtype)
        indices = torch.cat([top.indices for top in tops])
        ctx.save_for_backward(x, weight, indices)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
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
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = F.embedding_bag(indices, weight, per_sample_weights=grad, mode="sum")
        return grad_x, grad_weight, grad_bias, None
