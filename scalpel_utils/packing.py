"""Rows that begin alike, read as one tree of tokens: what they share is computed once.

The tree goes through the model as a single row with no padding. Each token keeps its position, and
a mask lets it see only the tokens that come before it in its own rows.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from .prompts import KeysAndValues, read_prompts
from .tracing import TracedModel

_LONGEST_ROW = 600
_TREE_TOKENS = 300  # besides those of its first row. Attention costs the square of all of them.


class Tree(NamedTuple):
    inputs: dict[str, Tensor]
    places: list[list[int]]  # of each row's tokens


def can_pack(config: Any, longest: int) -> bool:
    """Only rotary positions are sure to follow `position_ids`, and the mask replaces any window."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    is_rotary = getattr(config, "rope_parameters", None) and not getattr(config, "alibi", False)
    return bool(is_rotary) and longest <= min(filter(None, [*windows, _LONGEST_ROW]))


def as_tree(rows: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype) -> Tree:
    nodes, positions, places = dict[tuple[int, int], int](), list[int](), []
    for row in rows:
        path = [-1]
        for position, token in enumerate(row):
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
            positions += [position] * (len(nodes) - len(positions))
        places.append(path[1:])
    sees = torch.eye(len(nodes), dtype=torch.bool).numpy()
    for (parent, _), node in nodes.items():
        if parent >= 0:
            sees[node] |= sees[parent]
    mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(~torch.tensor(sees), -torch.inf)
    inputs = {
        "input_ids": torch.tensor([[token for _, token in nodes]]),
        "position_ids": torch.tensor([positions]),
        "attention_mask": mask[None, None],
    }
    return Tree({name: x.to(device) for name, x in inputs.items()}, places)


@torch.no_grad()
def read_as_trees(model: TracedModel, prompts: list[list[int]], room: int) -> KeysAndValues:
    """`read_prompts`, and far faster where many share a system prompt or a wording."""
    rows, saved = [prompt[:-1] for prompt in prompts], list[Tensor]()
    width = max(map(len, rows))
    if not (all(rows) and can_pack(model.hf.config, width)):
        return read_prompts(model, prompts, room)
    for numbers in _neighbours(rows):
        tree = as_tree([rows[i] for i in numbers], model.device, model.hf.dtype)
        cache: Any = DynamicCache()
        model.hf.base_model(**tree.inputs, cache=cache, use_cache=True)
        parts = [part[0] for layer in cache.layers for part in (layer.keys, layer.values)]
        saved = saved or [x.new_zeros(len(rows), len(x), width + room, x.shape[2]) for x in parts]
        places = torch.tensor([[0] * (width - len(path)) + path for path in tree.places])
        for whole, part in zip(saved, parts, strict=True):
            whole[numbers, :, :width] = part[:, places].transpose(0, 1)
    return saved


def remembered_prompts(model: TracedModel, prompts: list[list[int]], room: int) -> KeysAndValues:
    """For prompts that the next edit will be asked too. A tree would leave a GPU idle."""
    read = read_as_trees if model.device.type == "cpu" else read_prompts
    return model.remember((prompts, room), partial(read, model, prompts, room))


def _neighbours(rows: list[list[int]]) -> Iterator[list[int]]:
    """In sorted order, a row shares most with the one before it."""
    numbers, size = list[int](), 0
    for i in sorted(range(len(rows)), key=rows.__getitem__):
        if numbers:
            size += len(rows[i]) - len(commonprefix([rows[i], rows[numbers[-1]]]))
        if size > _TREE_TOKENS:
            yield numbers
            numbers, size = [], 0
        numbers.append(i)
    yield numbers
