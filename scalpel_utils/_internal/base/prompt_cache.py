"""Prompts' keys and values, kept with room to spare so that every edit can continue from them."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

KeysAndValues = list[Tensor]  # keys of block 0, values of block 0, keys of block 1, ...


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
