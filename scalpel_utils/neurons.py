"""A few neurons of an MLP, gated or plain, as a small MLP of their own."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .errors import InputError
from .structure import blocks_of


def mlp_of(block: nn.Module) -> nn.Module:
    """Refused unless it is one or two products into its neurons, and one out of them."""
    mlp = getattr(block, "mlp", nn.Identity())
    parts = [part for part in mlp.children() if [*part.parameters()]]
    if len(parts) not in (2, 3) or not all(isinstance(x, nn.Linear | Conv1D) for x in parts):
        raise InputError(f"A {type(block).__name__} has no ordinary MLP to hold the defence.")
    return mlp


def has_ordinary_mlps(hf: Any) -> bool:
    """False for a mixture of experts, say."""
    try:
        return all(mlp_of(block) is not None for block in blocks_of(hf))
    except InputError:
        return False


def products(mlp: nn.Module) -> tuple[list[Any], Any]:
    """Those into the neurons, and the one out of them, which alone ends at the model's width."""
    parts = [part for part in mlp.children() if isinstance(part, nn.Linear | Conv1D)]
    out = min(reversed(parts), key=lambda part: len(rows_of(part)))
    return [part for part in parts if part is not out], out


def rows_of(product: Any) -> Tensor:
    """A view of its weight as [outputs, inputs]. GPT-2 keeps the transpose."""
    weight: Tensor = product.weight
    return weight.T if isinstance(product, Conv1D) else weight


def cut_out(mlp: nn.Module, neurons: Tensor, outputs: int) -> nn.Module:
    """A float32 copy with these neurons alone, which feed `outputs` numbers that start at zero."""
    small = deepcopy(mlp)
    (ins, out), names = products(small), {part: name for name, part in small.named_children()}
    for part in ins:
        rows, has_bias = _places(part, out, neurons), part.bias is not None
        new = nn.Linear(rows_of(part).shape[1], len(rows), has_bias)
        new.weight.data[:] = rows_of(part)[rows]
        if has_bias:
            new.bias.data[:] = part.bias[rows]
        setattr(small, names[part], new)
    setattr(small, names[out], nn.Linear(len(neurons), outputs, bias=False))
    getattr(small, names[out]).weight.data.zero_()
    return small.to(neurons.device)


@torch.no_grad()
def put_back(mlp: nn.Module, neurons: Tensor, small: nn.Module, writes: Tensor) -> None:
    """Move these neurons to the front, and make them `small`'s, whose output i adds `writes[i]`."""
    neurons, small, writes = move_to_front(mlp, neurons.cpu()), deepcopy(small).cpu(), writes.cpu()
    (ins, out), names = products(mlp), {part: name for name, part in mlp.named_children()}
    for part in ins:
        new, rows = getattr(small, names[part]), _places(part, out, neurons)
        rows_of(part)[rows] = new.weight.to(part.weight)
        if part.bias is not None:
            part.bias[rows] = new.bias.to(part.bias)
    rows_of(out)[:, neurons] = (writes.T @ getattr(small, names[out]).weight).to(out.weight)


@torch.no_grad()
def set_neurons(mlp: nn.Module, neurons: Tensor, reads: Tensor, writes: Tensor) -> None:
    """Give each neuron one row to read, as its gate and as its value alike, and one to write."""
    ins, out = products(mlp)
    for part in ins:
        rows = _places(part, out, neurons)
        rows_of(part)[rows] = reads.repeat(len(rows) // len(reads), 1).to(part.weight)
        if part.bias is not None:
            part.bias[rows] = 0
    rows_of(out)[:, neurons] = writes.T.to(out.weight)


@torch.no_grad()
def move_to_front(mlp: nn.Module, neurons: Tensor) -> Tensor:
    """Swap them with the first ones, which changes no output. Their new places are returned.

    Neighbours share a scale when weights are rounded, so a few large ones coarsen all around them.
    """
    ins, out = products(mlp)
    front, order = torch.arange(len(neurons)), torch.arange(rows_of(out).shape[1])
    order[neurons[neurons >= len(front)]] = front[~torch.isin(front, neurons)]
    order[front] = neurons
    for part in ins:
        rows = _places(part, out, order)
        rows_of(part)[:] = rows_of(part)[rows]
        if part.bias is not None:
            part.bias[:] = part.bias[rows]
    rows_of(out)[:] = rows_of(out)[:, order]
    return front


def _places(part: Any, out: Any, neurons: Tensor) -> Tensor:
    """Some models keep the gate's rows and the value's in one matrix."""
    starts = range(0, len(rows_of(part)), rows_of(out).shape[1])
    return torch.cat([start + neurons for start in starts])
