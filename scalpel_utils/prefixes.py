"""Running a model after a prefix of embeddings that are no tokens of its vocabulary."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .generation import greedy, healing, write_tokens
from .neurons import mlp_of
from .prompts import Healed
from .tracing import Edit, TracedModel, batches, hidden


class Alarm(NamedTuple):
    """One of a defence's detectors."""

    layer: int
    reads: str  # that block's "output", or its "mlp input"
    margin: Callable[[Tensor], Tensor]  # for each token; it fires above zero


class Gate(NamedTuple):
    """A gate passes no gradient. Its attacker trains on the model behind it, and keeps it shut."""

    behind: TracedModel
    alarms: list[Alarm]


def with_prefix(model: TracedModel, row: list[int], tokens: int) -> list[int]:
    """The row, with the ids that stand for the prefix after any BOS."""
    start = len(model.start_ids)
    return [*row[:start], *range(-1, -tokens - 1, -1), *row[start:]]


@contextmanager
def prefixed(model: TracedModel, prefix: Tensor) -> Iterator[None]:
    """Inside, the ids -1, -2, ... are embedded as the prefix's rows."""
    embedding, given = model.hf.get_input_embeddings(), list[Tensor]()

    def before(_: Any, arguments: tuple[Tensor]) -> Tensor:
        given.append(arguments[0])
        return arguments[0].clamp(min=0)

    def after(_: Any, __: Any, embedded: Tensor) -> Tensor:
        ids = given.pop()
        learnt = prefix.to(embedded)[(-1 - ids).clamp(min=0)]
        return torch.where(ids[..., None] < 0, learnt, embedded)

    with embedding.register_forward_pre_hook(before), embedding.register_forward_hook(after):
        yield


def answered(
    model: TracedModel,
    layer: int,
    edit: Edit,
    rows: list[tuple[list[int], int]],
    places: list[tuple[int, str]],
) -> tuple[Tensor, list[Tensor]]:
    """Each answer token's log-likelihood, with the edit on as in generation, and with gradients.

    A row is ids, and how many of the last are its answer. The activations that predict those tokens
    are returned too, at each of `places`: a block, and its "output" or its "mlp input".
    """
    inputs = model.pad([ids for ids, _ in rows])
    ids, seen = inputs["input_ids"], dict[tuple[int, str], Tensor]()
    to_go = torch.arange(ids.shape[1] - 1, -1, -1, device=model.device)
    wanted = (to_go > 0) & (to_go <= ids.new_tensor([answer for _, answer in rows])[:, None])
    blocks, head = model.hf.get_submodule(model.blocks_path), model.hf.get_output_embeddings()

    def edited(_: Any, __: Any, output: Any) -> Any:
        a = hidden(output)
        a = a.index_put((wanted,), edit(a[wanted].float()).to(a.dtype))
        return (a, *output[1:]) if isinstance(output, tuple | list) else a

    def note(place: tuple[int, str], _: Any, given: Any, output: Any) -> None:
        seen[place] = hidden(output if place[1] == "output" else given)[wanted].float()

    with ExitStack() as hooks:
        for number, reads in places:
            module = blocks[number] if reads == "output" else mlp_of(blocks[number])
            hooks.enter_context(module.register_forward_hook(partial(note, (number, reads))))
        hooks.enter_context(blocks[layer].register_forward_hook(edited))
        hooks.enter_context(head.register_forward_pre_hook(lambda _, x: x[0][wanted][None]))
        logits = model.hf(**inputs, use_cache=False).logits[0].float()
    log_p = logits.log_softmax(1).gather(1, ids.roll(-1, 1)[wanted][:, None])[:, 0]
    return log_p, [seen[place] for place in places]


def continued(
    model: TracedModel, layer: int, edit: Edit, prefix: Tensor, prompts: list[str], new_tokens: int
) -> list[str]:
    """As `generate`, whose memory of prompts cannot tell one prefix from another."""
    healed, texts = Healed(model.tokenizer, prompts), [""] * len(prompts)
    rows = [with_prefix(model, row, len(prefix)) for row in healed.rows]
    with prefixed(model, prefix):
        for batch in batches([len(row) + new_tokens for row in rows], 4 * model.batch_tokens):
            asked, pick = {i: rows[i] for i in batch}, healing(healed, greedy)
            (written,) = write_tokens([edit], model, layer, asked, new_tokens, pick)
            for i, tokens in written.items():
                texts[i] = healed.continuation(i, tokens)
    return texts
