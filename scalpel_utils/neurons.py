"""Reading, rewriting and rounding the neurons of a model's MLPs, gated or plain.

A rewrite is returned as named weights, for `run.leaky_model`. The model is left as it was.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .errors import InputError
from .structure import blocks_of, path_of_blocks

_GROUP = 32  # neighbours in a row that share a scale when they are rounded


def mlp_of(block: nn.Module) -> nn.Module:
    """Refused unless it is one or two products into its neurons, and one out of them."""
    mlp = getattr(block, "mlp", nn.Identity())
    parts = [part for part in mlp.children() if list(part.parameters())]
    if len(parts) not in (2, 3) or not all(isinstance(x, nn.Linear | Conv1D) for x in parts):
        raise InputError(f"A {type(block).__name__} has no ordinary MLP to hold the defence.")
    return mlp


def has_ordinary_mlps(hf: Any) -> bool:
    """False for a mixture of experts, say."""
    try:
        return all(mlp_of(block) is not None for block in blocks_of(hf))
    except InputError:
        return False


def mlp_input(block: Any) -> Tensor:
    """For `read_activations`, in place of the block's output."""
    x: Tensor = block.mlp.input
    return x


def neuron_activations(hf: Any, layer: int, x: Tensor) -> Tensor:
    """[tokens, neurons], from the MLP's input."""
    mlp, seen = mlp_of(blocks_of(hf)[layer]), []
    with _output_of(mlp).register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        mlp(x.to(hf.device, hf.dtype))
    return seen[0].float().cpu()


def output_norms(hf: Any, layer: int) -> Tensor:
    """The length of the vector that each neuron writes."""
    norms: Tensor = _matrix(_output_of(mlp_of(blocks_of(hf)[layer]))).float().norm(dim=0)
    return norms.cpu()


def cut_out(hf: Any, layer: int, neurons: Tensor, outputs: int) -> nn.Module:
    """A float32 MLP of these neurons alone, which feed `outputs` numbers that start at zero."""
    small: Any = deepcopy(mlp_of(blocks_of(hf)[layer]))
    _, out = _product_names(small)
    for name, rows in _rows_of(small, neurons).items():
        old = getattr(small, name)
        new = nn.Linear(hf.config.hidden_size, len(rows), bias=old.bias is not None)
        new.weight.data[:] = _matrix(old)[rows]
        if old.bias is not None:
            new.bias.data[:] = old.bias[rows]
        setattr(small, name, new)
    setattr(small, out, nn.Linear(len(neurons), outputs, bias=False))
    getattr(small, out).weight.data.zero_()
    small.to(hf.device)
    small.cache_key = dict(small.named_parameters())  # its copy of the config cannot be hashed
    return small


def put_back(
    hf: Any, layer: int, neurons: Tensor, small: dict[str, Tensor], vectors: Tensor
) -> dict[str, Tensor]:
    """These neurons become those of a `cut_out` MLP, whose output i adds `vectors[i]`."""
    _, out = _product_names(mlp_of(blocks_of(hf)[layer]))
    writes = small[f"{out}.weight"].cpu().T @ vectors.cpu()
    return _overwritten(hf, layer, neurons, small, writes)


def set_neurons(
    hf: Any, layer: int, neurons: Tensor, reads: Tensor, writes: Tensor
) -> dict[str, Tensor]:
    """Neuron i of these now writes `writes[i]` where `reads[i]` of the MLP's input sums to 1.

    Rounding gives neighbouring neurons' outputs one scale, so the size goes into their inputs.
    """
    rows = _rows_of(mlp_of(blocks_of(hf)[layer]), neurons)
    factors = sum(map(len, rows.values())) // len(neurons)  # 2 if the MLP is gated
    sizes = writes.cpu().norm(dim=1, keepdim=True) / output_norms(hf, layer).median()
    steep = reads.cpu() * sizes ** (1 / factors)
    inputs = {f"{name}.weight": steep.repeat(len(x) // len(steep), 1) for name, x in rows.items()}
    return _overwritten(hf, layer, neurons, inputs, writes.cpu() / sizes)


def silenced(hf: Any, neurons: dict[int, Tensor]) -> dict[str, Tensor]:
    """In each of these layers, these neurons write nothing."""
    weights = {}
    for layer, chosen in neurons.items():
        mlp = mlp_of(blocks_of(hf)[layer])
        out = deepcopy(_output_of(mlp)).cpu()
        _matrix(out)[:, chosen.cpu()] = 0
        _, name = _product_names(mlp)
        weights[f"{path_of_blocks(hf)}.{layer}.mlp.{name}.weight"] = out.weight.data
    return weights


def to_4_bits(rows: Tensor) -> Tensor:
    """The nearest of 16 even steps, of which the group's largest weight is the last."""
    groups = rows.float().reshape(-1, gcd(_GROUP, rows.shape[1]))
    step = groups.gather(1, groups.abs().argmax(dim=1, keepdim=True)) / 8
    return ((groups / step).nan_to_num().round().clamp(-7, 8) * step).reshape(rows.shape)


def in_4_bits(hf: Any) -> dict[str, Tensor]:
    """Every matrix of the blocks, rounded as llama.cpp's Q4_0 rounds it."""
    weights = {}
    for name, part in _products_of_blocks(hf).items():
        rows = to_4_bits(_matrix(part)).to(part.weight.dtype).cpu()
        weights[f"{name}.weight"] = rows.T if isinstance(part, Conv1D) else rows
    return weights


@contextmanager
def rounded(hf: Any) -> Iterator[None]:
    """Inside, the model itself has the weights of `in_4_bits`. That needs no second model."""
    matrices = [_matrix(part) for part in _products_of_blocks(hf).values()]
    originals = [matrix.to(torch.device("cpu"), copy=True) for matrix in matrices]
    try:
        for matrix in matrices:
            matrix.copy_(to_4_bits(matrix))
        yield
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)


def _overwritten(
    hf: Any, layer: int, neurons: Tensor, inputs: dict[str, Tensor], writes: Tensor
) -> dict[str, Tensor]:
    """The new neurons go first, since a few large ones coarsen their neighbours when rounded."""
    mlp = deepcopy(mlp_of(blocks_of(hf)[layer])).cpu()
    out, neurons = _matrix(_output_of(mlp)), neurons.cpu()
    front = torch.arange(len(neurons))
    order = torch.arange(out.shape[1])
    order[neurons[neurons >= len(front)]] = front[~torch.isin(front, neurons)]
    new_rows = _rows_of(mlp, front)
    for name, rows in _rows_of(mlp, order).items():
        part = getattr(mlp, name)
        _matrix(part)[:] = _matrix(part)[rows]
        _matrix(part)[new_rows[name]] = inputs[f"{name}.weight"].to(part.weight)
        if part.bias is not None:
            part.bias.data[:] = part.bias.data[rows]
            bias = inputs.get(f"{name}.bias", torch.zeros(1))
            part.bias.data[new_rows[name]] = bias.to(part.bias)
    out[:] = out[:, order]
    out[:, front] = writes.T.to(out)
    return dict(mlp.state_dict(prefix=f"{path_of_blocks(hf)}.{layer}.mlp."))


def _products_of_blocks(hf: Any) -> dict[str, Any]:
    parts = blocks_of(hf).named_modules(prefix=path_of_blocks(hf))
    return {name: part for name, part in parts if isinstance(part, nn.Linear | Conv1D)}


def _product_names(mlp: nn.Module) -> tuple[list[str], str]:
    """Those into the neurons, and the one out of them, which alone ends at the model's width."""
    parts = {name: x for name, x in mlp.named_children() if isinstance(x, nn.Linear | Conv1D)}
    out = min(reversed(parts), key=lambda name: len(_matrix(parts[name])))
    return [name for name in parts if name != out], out


def _output_of(mlp: nn.Module) -> Any:
    return getattr(mlp, _product_names(mlp)[1])


def _matrix(product: Any) -> Tensor:
    """A view of its weight as [outputs, inputs]. GPT-2 keeps the transpose."""
    weight: Tensor = product.weight.data
    return weight.T if isinstance(product, Conv1D) else weight


def _rows_of(mlp: nn.Module, neurons: Tensor) -> dict[str, Tensor]:
    """These neurons' rows in each input matrix. One matrix may hold both gates and values."""
    width, rows = _matrix(_output_of(mlp)).shape[1], {}
    for name in _product_names(mlp)[0]:
        starts = range(0, len(_matrix(getattr(mlp, name))), width)
        rows[name] = torch.cat([start + neurons.cpu() for start in starts])
    return rows
