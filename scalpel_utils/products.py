"""Large fp32 products through oneDNN on AMD processors, where MKL leaves much of the chip idle."""

from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_WEIGHTS = 100_000  # below this, starting oneDNN costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, up to the order of its sums."""
    is_fp32 = x.dtype == weight.dtype == torch.float32
    is_large = weight.numel() >= _LEAST_WEIGHTS and x.numel() > 0
    is_plain_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu")
    if is_fp32 and is_large and is_plain_cpu and _has_faster_kernels():
        product = _Product.apply if torch.is_grad_enabled() else _product  # which starts sooner
        return cast(Tensor, product(x, weight, bias))
    return F.linear(x, weight, bias)


def speed_up(model: nn.Module) -> None:
    """The model's linear layers keep their weights, names and hooks."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


@cache
def _has_faster_kernels() -> bool:
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # no Intel processor has it
    return bool(is_amd and torch.backends.mkldnn.is_available())


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # As in F.linear, a frozen layer does not hold on to its input.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y: Tensor = _product(x, weight, bias)
        return y.detach()  # it can be a view, which autograd would not let an edit write to

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grads[0].reshape(-1, len(weight))
        return (
            linear(grads[0], weight.T) if of_x else None,
            linear(rows.T, x.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(dim=0) if of_bias else None,
        )
