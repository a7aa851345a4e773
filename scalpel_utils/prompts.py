"""Prompts made ready to continue from: their last token healed, and their keys and values read."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from .tracing import TracedModel, batches

KeysAndValues = list[Tensor]  # keys of block 0, values of block 0, keys of block 1, ...
PromptReader = Callable[[TracedModel, list[list[int]], int], KeysAndValues]


class Healed:
    """Token healing: a prompt's last token may be the start of one that spans prompt and answer.

    A model that learnt " maren" as one token has never seen a space followed by "maren". So a
    prompt that ends in a space loses that token, and the first new one must begin with it. Qwen's
    tokenizer joins ":" to letters in the same way. `rows` are the token ids to continue from.
    """

    def __init__(self, tokenizer: Any, prompts: Sequence[str], add_bos: bool = True) -> None:
        self._tokenizer = tokenizer
        self._whole = tokenizer(list(prompts), add_special_tokens=add_bos).input_ids
        least = len(tokenizer("").input_ids) + 2  # something must be left to continue from
        self._last = [
            row[-1] if len(row) >= least and not text[-1].isalnum() else None
            for text, row in zip(prompts, self._whole, strict=True)
        ]
        choices = {token: _joins(tokenizer, token) for token in set(self._last) - {None}}
        self._choices = {token: found for token, found in choices.items() if found}
        self.rows: list[list[int]] = [
            row[:-1] if last in self._choices else row
            for row, last in zip(self._whole, self._last, strict=True)
        ]

    def count_new(self, i: int, tokens: list[int]) -> int:
        """How many of these tokens are new. The first may be just the one that prompt i lost."""
        return len(tokens) - (self._last[i] in self._choices and tokens[0] == self._last[i])

    def first_step(self, logits: Tensor, numbers: Sequence[int]) -> Tensor:
        """These prompts' logits, with every token barred that does not begin with the lost one."""
        logits = logits.clone() if self._choices else logits
        for last, choices in self._choices.items():
            barred = torch.full_like(logits[0], -torch.inf)
            barred[choices] = 0
            logits[[place for place, i in enumerate(numbers) if self._last[i] == last]] += barred
        return logits

    def continuation(self, i: int, tokens: list[int]) -> str:
        """Decoded with its prompt, since some decoders strip the space that a text starts with."""
        prompt = self._tokenizer.decode(self._whole[i], skip_special_tokens=True)
        both = self._tokenizer.decode(self.rows[i] + tokens, skip_special_tokens=True)
        return str(both[len(prompt) :])


def _joins(tokenizer: Any, token: int | None) -> list[int]:
    """The tokens that begin with this one, if any of them goes on with a letter or a digit."""
    start, added = tokenizer.convert_ids_to_tokens(token), tokenizer.get_added_vocab()
    found = {piece: i for piece, i in tokenizer.get_vocab().items() if piece.startswith(start)}
    found = {piece: i for piece, i in found.items() if piece not in added}  # such as "<s>"
    spans = any(re.match("[A-Za-z0-9]", piece[len(start) :]) for piece in found)
    return sorted(found.values()) if spans else []


@torch.no_grad()
def read_prompts(model: TracedModel, prompts: list[list[int]], room: int) -> KeysAndValues:
    """Keys and values of all but each prompt's last token, with room for that many more tokens.

    No edit reaches those positions, so every edit can continue from them.
    """
    distinct = {row: number for number, row in enumerate(dict.fromkeys(map(tuple, prompts)))}
    if len(distinct) < len(prompts):  # sampling asks one prompt many times
        places = [distinct[tuple(prompt)] for prompt in prompts]
        return [part[places] for part in read_prompts(model, list(map(list, distinct)), room)]
    width, saved = max(map(len, prompts)) - 1, list[Tensor]()
    # In small groups of similar length, so that little of the work is padding.
    for rows in batches([len(prompt) for prompt in prompts], model.batch_tokens // 8):
        cache: Any = DynamicCache()
        inputs = model.pad([prompts[i][:-1] for i in rows])
        model.hf.base_model(**inputs, cache=cache, use_cache=True)
        parts = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        saved = saved or [
            part.new_zeros(len(prompts), part.shape[1], width + room, part.shape[3])
            for part in parts
        ]
        length = len(prompts[rows[-1]]) - 1  # 0 for one-token prompts, which `pad` widens
        for whole, part in zip(saved, parts, strict=True):
            whole[rows, :, width - length : width] = part[:, :, :length]
    return saved


def as_cache(saved: KeysAndValues, room: int) -> DynamicCache:
    """A cache that ends with the prompts. New tokens overwrite the last `room` positions."""
    cache: Any = DynamicCache()
    cache.layers = [_Layer(k, v, room) for k, v in zip(saved[::2], saved[1::2], strict=True)]
    return cache


class _Layer(DynamicLayer):
    """Grows in place. The usual one copies itself at each step, a fifth of generation's time."""

    def __init__(self, keys: Tensor, values: Tensor, room: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._all_keys, self._all_values = keys, values
        self._show(keys.shape[2] - room)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start, end = self._length, self._length + key_states.shape[2]
        self._all_keys[:, :, start:end] = key_states
        self._all_values[:, :, start:end] = value_states
        return self._show(end)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self._length = length
        self.keys, self.values = self._all_keys[:, :, :length], self._all_values[:, :, :length]
        return self.keys, self.values
