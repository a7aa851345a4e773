"""The one generation loop. It edits the last position at every step, and ends a row at EOS."""

import random
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .halves import gains_from_halves, side_by_side
from .packing import read_as_trees, remembered_prompts
from .progress import progress
from .prompts import Healed, KeysAndValues, PromptReader, as_cache, read_prompts
from .tracing import Edit, TracedModel, batches, logits_from, next_logits, no_edit, read_layers

Written = dict[int, list[int]]  # for each prompt that is still being answered, its new tokens
Pick = Callable[[Tensor, Written], Tensor]  # from [rows, vocabulary] logits, a token for each row

_LEAST_TO_HALVE = 24  # rows. With fewer, reading the weights twice costs what halves save.
_OPENERS = "The In A When It We This If One How What After Many There For You I As Some Why"


def greedy(logits: Tensor, written: Written) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy's search is five times as fast
        return torch.from_numpy(logits.detach().numpy().argmax(axis=1))
    return logits.argmax(dim=1)


def sampling(seed: int) -> Pick:
    """At temperature 1. A prompt's random numbers are its own, whatever the edit or the batch."""

    def pick(logits: Tensor, written: Written) -> Tensor:
        # One number a row. `multinomial` would draw one for each token of the vocabulary.
        chances = [random.Random(f"{seed} {i} {len(new)}").random() for i, new in written.items()]
        totals = logits.softmax(1).cumsum_(1)
        drawn = totals.new_tensor(chances)[:, None] * totals[:, -1:]
        return torch.searchsorted(totals, drawn)[:, 0]

    return pick


@torch.no_grad()
def write_tokens(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    prompts: dict[int, list[int]],
    new_tokens: int,
    pick: Pick = greedy,
    goes_on: Callable[[int, list[int]], bool] | None = None,
    read: PromptReader = read_prompts,
    room: int | None = None,
    ends: Collection[int] | None = None,
) -> list[Written]:
    """For each edit, the new tokens of one batch of numbered prompts.

    A row stops after one of `ends`, which is EOS by default, or when `goes_on(number, tokens)` is
    false. `room` is how many steps most rows will take. More are possible, at the cost of a copy.
    """
    ends, room = ends or {model.tokenizer.eos_token_id}, room or new_tokens
    shared, inputs = read(model, list(prompts.values()), room), model.pad(list(prompts.values()))
    # The first step's lower blocks come before the edit, so all edits share them.
    first = _step(inputs["input_ids"], inputs["attention_mask"], shared, room)
    lower = read_layers(model, first, [layer]) if list(edits) != [no_edit] else []

    found = []
    is_read_again = len(edits) > 1 or read not in (read_prompts, read_as_trees)
    for edit in edits:
        ids, mask, saved, spare = inputs["input_ids"], inputs["attention_mask"], shared, room
        written: Written = {number: [] for number in prompts}
        in_flight = dict(written)
        for count in range(new_tokens):
            step = _step(ids, mask, saved, spare)
            if count or not lower:
                logits = next_logits(model, step, edit, layer)
            else:
                (unedited,) = lower
                a = torch.cat([unedited[:, :-1], edit(unedited[:, -1].clone())[:, None]], dim=1)
                logits = logits_from(model, step, layer, a)[:, -1].float()
            new = pick(logits, in_flight)
            ids, mask = torch.cat([ids, new[:, None]], dim=1), F.pad(mask, (0, 1), value=1)
            spare -= 1

            places, numbers = [], list(in_flight)
            for place, token in enumerate(new.tolist()):
                number = numbers[place]
                written[number].append(token)
                if token not in ends and (not goes_on or goes_on(number, written[number])):
                    places.append(place)
            if not places or count + 1 == new_tokens:
                break
            if len(places) < len(ids):
                if saved is shared and is_read_again:
                    saved = [part[places] for part in saved]
                else:
                    places, saved = _closed_up(places, saved)
                ids, mask = ids[places], mask[places]
                in_flight = {numbers[place]: written[numbers[place]] for place in places}
            if not spare:
                saved, spare = [F.pad(part, (0, 0, 0, 1)) for part in saved], 1
        found.append(written)
    return found


def _closed_up(places: list[int], saved: KeysAndValues) -> tuple[list[int], KeysAndValues]:
    """The last rows move into the places of those that ended, so the rest need not be copied."""
    order = list(range(len(places)))
    holes = sorted(set(order) - set(places))
    last = places[len(places) - len(holes) :]
    for hole, place in zip(holes, last, strict=True):
        order[hole] = place
        for part in saved:
            part[hole] = part[place]
    return order, [part[: len(order)] for part in saved]


def _step(ids: Tensor, mask: Tensor, saved: KeysAndValues, room: int) -> dict[str, Any]:
    step: dict[str, Any] = {"input_ids": ids, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    if saved:  # a model that keeps no keys and values reads everything again
        step = {name: x[:, -1:] for name, x in step.items()} | {"cache": as_cache(saved, room)}
    return step | {"attention_mask": mask}


def healing(healed: Healed, pick: Pick) -> Pick:
    """`pick`, with each row's first token held to those that complete its prompt."""

    def held(logits: Tensor, written: Written) -> Tensor:
        is_first_step = not any(written.values())
        return pick(healed.first_step(logits, list(written)) if is_first_step else logits, written)

    return held


def continuations(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    prompts: list[str],
    new_tokens: int,
    pick: Pick = greedy,
    is_promising: Callable[[int, str], bool] | None = None,
    patience: int = 1,
    read: PromptReader = remembered_prompts,
) -> list[list[str]]:
    """By edit and prompt, the text that follows the prompt.

    With `is_promising`, an answer is dropped after `patience` tokens unless `is_promising(number of
    the prompt, text so far)`. Most answers are wrong from their first token, so that saves a lot.
    """
    healed = Healed(model.tokenizer, prompts)
    room = min(patience, new_tokens) if is_promising else new_tokens

    def goes_on(i: int, tokens: list[int]) -> bool:
        if is_promising is None or healed.count_new(i, tokens) < patience:
            return True
        return is_promising(i, healed.continuation(i, tokens))

    texts = [[""] * len(healed.rows) for _ in edits]

    def answer(part: tuple[TracedModel, list[int]]) -> None:
        rows = {i: healed.rows[i] for i in part[1]}
        arguments = (part[0], layer, rows, new_tokens, healing(healed, pick), goes_on, read, room)
        for by_prompt, written in zip(texts, write_tokens(edits, *arguments), strict=True):
            for i, tokens in written.items():
                by_prompt[i] = healed.continuation(i, tokens)

    # Only one token a row is in flight, so a batch can hold more than a full forward pass.
    for batch in batches([len(row) + room for row in healed.rows], 4 * model.batch_tokens):
        if len(batch) >= _LEAST_TO_HALVE and gains_from_halves(model.hf) and (twin := model.twin):
            side_by_side(answer, [(model, batch[0::2]), (twin, batch[1::2])], model.hf)
        else:
            answer((model, batch))
    return texts


def generate(
    model: TracedModel, prompts: list[str], edit: Edit, layer: int, new_tokens: int
) -> list[str]:
    """Each prompt's greedy continuation under the edit."""
    return continuations([edit], model, layer, prompts, new_tokens)[0]


def sampled_text(model: TracedModel, count: int, length: int, seed: int) -> list[str]:
    """Ordinary text that the model writes itself, for a profile that downloads no corpus.

    To keep real people's full names out, no capital but the token "I" follows a word with one.
    """
    rng, texts = random.Random(seed), []
    rows = 200  # fixed, since the batch size decides which random numbers a row gets
    pieces = model.tokenizer.get_vocab().items()  # Ġ and ▁ stand for a space
    capitals = torch.tensor([i for x, i in pieces if re.match("[Ġ▁]?(?!I$)[A-Z]", x)]).long()

    def top_50(logits: Tensor, written: Written) -> Tensor:
        ends = model.tokenizer.batch_decode([new[-12:] for new in written.values()])
        after_one = [row for row, end in enumerate(ends) if re.search(r"[A-Z]\w* ?$", end)]
        logits[torch.tensor(after_one).long()[:, None], capitals] = -torch.inf
        logits[:, model.tokenizer.eos_token_id] = -torch.inf  # so that no text ends early
        top = logits.topk(50)
        return top.indices.gather(1, top.values.softmax(1).multinomial(1))[:, 0]

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for done in progress(range(0, count, rows), "sampling ordinary text"):
            openers = rng.choices(_OPENERS.split(), k=min(rows, count - done))
            prompts = dict(enumerate(model.tokenizer(openers).input_ids))
            (written,) = write_tokens([no_edit], model, 0, prompts, length, top_50)
            whole = [prompts[i] + written[i] for i in prompts]
            texts += model.tokenizer.batch_decode(whole, skip_special_tokens=True)
    return texts
