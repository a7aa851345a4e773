"""A model's blocks with their weights rounded to 4 bits, as a server may hold them."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .neurons import rows_of
from .structure import blocks_of

GROUP = 32  # neighbours in a row that share a scale


def to_4_bits(rows: Tensor) -> Tensor:
    """The nearest of 16 even steps, of which the group's largest weight is the last."""
    groups = rows.float().reshape(-1, gcd(GROUP, rows.shape[1]))
    step = groups.gather(1, groups.abs().argmax(dim=1, keepdim=True)) / 8
    return ((groups / step).nan_to_num().round().clamp(-7, 8) * step).reshape(rows.shape)


@contextmanager
def rounded(hf: Any) -> Iterator[None]:
    parts = (x for block in blocks_of(hf) for x in block.modules())
    weights = [rows_of(x).data for x in parts if isinstance(x, nn.Linear | Conv1D)]
    kept = [weight.to(torch.device("cpu"), copy=True) for weight in weights]
    try:
        for weight in weights:
            weight.copy_(to_4_bits(weight))
        yield
    finally:
        for weight, original in zip(weights, kept, strict=True):
            weight.copy_(original)
