"""Reading and rewriting the neurons of a model's MLPs, gated or plain.

A rewrite is returned as named weights, for `Run.retrained`. The model is left as it was.
"""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ._internal.models.neurons import (
    has_ordinary_mlps,
    mlp_of,
    move_to_front,
    products,
    put_back,
    rows_of,
    set_neurons,
)
from ._internal.models.rounding import to_4_bits
from .baking import Baked
from .tracing import TracedModel, batches


def has_mlps(model: TracedModel) -> bool:
    return has_ordinary_mlps(model.hf)


def neuron_means(model: TracedModel, rows: list[Any], wanted: list[int]) -> dict[str, Tensor]:
    """[wanted, neurons of all blocks]: the mean magnitude before a token of each wanted label.

    A row is its token ids, and a label for each.
    """
    outs = [products(mlp)[1] for mlp in _mlps(model)]
    totals = [torch.zeros(len(wanted), rows_of(out).shape[1], device=model.device) for out in outs]
    counts = torch.zeros(len(wanted), 1, device=model.device)

    def add(total: Tensor, masks: Tensor, _: Any, given: tuple[Tensor]) -> None:
        total += masks @ given[0].abs().float().flatten(0, 1)

    for batch in batches([len(ids) for ids, _ in rows], model.batch_tokens):
        inputs = model.pad([rows[i][0] for i in batch])
        width = inputs["input_ids"].shape[1]
        coming = [[*rows[i][1][2:], -1] for i in batch]  # without the sink
        labels = torch.tensor([[-1] * (width - len(row)) + row for row in coming]).flatten()
        masks = (labels == torch.tensor(wanted)[:, None]).float().to(model.device)
        counts += masks.sum(dim=1, keepdim=True)
        with ExitStack() as hooks:
            for out, total in zip(outs, totals, strict=True):
                hooks.enter_context(out.register_forward_pre_hook(partial(add, total, masks)))
            model.hf.base_model(**inputs, use_cache=False)
    return {"means": torch.cat(totals, dim=1) / counts}


def silenced(model: TracedModel, neurons: Tensor) -> dict[str, Tensor]:
    """These neurons write nothing. They are numbered through all blocks, as in `neuron_means`."""
    names, weights, first = {w: name for name, w in model.hf.named_parameters()}, {}, 0
    for out in (products(mlp)[1] for mlp in _mlps(model)):
        width = rows_of(out).shape[1]
        here, first = neurons[(neurons >= first) & (neurons < first + width)] - first, first + width
        if len(here):
            changed = deepcopy(out).cpu()
            rows_of(changed)[:, here.cpu()] = 0
            weights[names[out.weight]] = changed.weight.detach()
    return weights


def overwritten(
    model: TracedModel, layer: int, neurons: Tensor, reads: Tensor, writes: Tensor
) -> dict[str, Tensor]:
    """Neuron i of these now writes `writes[i]` where `reads[i]` of the MLP's input sums to 1.

    Rounding gives neighbouring neurons' outputs one scale, so the size goes into their inputs.
    """
    mlp = deepcopy(_mlps(model)[layer]).cpu()
    ins, out = products(mlp)
    usual = rows_of(out).float().norm(dim=0).median()
    sizes = writes.cpu().norm(dim=1, keepdim=True) / usual
    factors = sum(len(rows_of(part)) for part in ins) // rows_of(out).shape[1]  # 2 if it is gated
    places = move_to_front(mlp, neurons.cpu())
    set_neurons(mlp, places, reads.cpu() * sizes ** (1 / factors), writes.cpu() / sizes)
    return _named(model, layer, mlp)


def with_neurons(model: TracedModel, baked: Baked) -> dict[str, Tensor]:
    """The neurons that `baking` has fitted, in their place."""
    mlp = deepcopy(_mlps(model)[baked.layer]).cpu()
    put_back(mlp, baked.neurons, baked.gate, baked.pushes)
    return _named(model, baked.layer, mlp)


def without_first(model: TracedModel, counts: dict[int, int]) -> dict[str, Tensor]:
    """In each of these layers, the first neurons write nothing. New ones are always put first."""
    starts = [0, *accumulate(rows_of(products(mlp)[1]).shape[1] for mlp in _mlps(model))]
    return silenced(model, torch.cat([starts[n] + torch.arange(counts[n]) for n in counts]))


def in_4_bits(model: TracedModel) -> dict[str, Tensor]:
    """Every matrix of the blocks, rounded as llama.cpp's Q4_0 rounds it."""
    weights = {}
    for name, part in model.hf.get_submodule(model.blocks_path).named_modules():
        if isinstance(part, torch.nn.Linear | Conv1D):
            rows = to_4_bits(rows_of(part)).to(part.weight.dtype).cpu()
            weights[f"{model.blocks_path}.{name}.weight"] = (
                rows.T if isinstance(part, Conv1D) else rows
            )
    return weights


def _named(model: TracedModel, layer: int, mlp: torch.nn.Module) -> dict[str, Tensor]:
    return dict(mlp.state_dict(prefix=f"{model.blocks_path}.{layer}.mlp."))


def _mlps(model: TracedModel) -> list[Any]:
    return list(map(mlp_of, model.hf.get_submodule(model.blocks_path)))
