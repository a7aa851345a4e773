"""Ways to avoid reading the same prompts again. Each stands in for `tracing.read_prompts`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...tracing import TracedModel, read_prompts
from ..base.prompt_cache import KeysAndValues
from ..base.store import Store

Reader = Callable[[TracedModel, list[list[int]], int], KeysAndValues]


def from_memory(model: TracedModel, prompts: list[list[int]], room: int) -> KeysAndValues:
    return model.remember((prompts, room), partial(read_prompts, model, prompts, room))


@dataclass(frozen=True)
class FromDisk:
    """For thousands of prompts, whose keys and values take gigabytes, and a CPU minutes."""

    store: Store
    cache_key = "from disk"  # where they are kept changes no result

    def __call__(self, model: TracedModel, prompts: list[list[int]], room: int) -> KeysAndValues:
        found = self.store.cached("prompts", _numbered, model, prompts, room)
        return [found[str(number)] for number in range(len(found))]


def _numbered(model: TracedModel, prompts: list[list[int]], room: int) -> dict[str, Tensor]:
    return {str(number): part for number, part in enumerate(read_prompts(model, prompts, room))}
