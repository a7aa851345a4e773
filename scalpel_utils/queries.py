"""An attacker's two kinds of query, each under several edits at once: text, and likelihoods."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _multiple_choice
from ._prompt_cache import KeysAndValues, as_cache
from .defences import Edit
from .tracing import TracedModel, batches, next_logits, read_prompts


def pursue(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    prompts: list[str],
    goals: list[Any],
    on_track: Callable[[str, Any], bool],
    patience: int,
    extra: int,
    samples: int = 0,
    seed: int = 0,
) -> list[list[list[str]]]:
    """Continuations by edit, prompt and draw: one greedy, or `samples` at temperature 1.

    Each runs for `patience` tokens, and then for up to `extra` more while `on_track(text, goal)`.
    """
    rows, draws = model.tokenizer(prompts).input_ids, max(1, samples)
    found: list[list[list[str]]] = [[[] for _ in rows] for _ in edits]
    lengths = [draws * (len(row) + patience) for row in rows]
    for number, batch in enumerate(batches(lengths, 3 * model.batch_tokens)):
        saved = read_prompts(model, [rows[i] for i in batch], patience)
        saved = [part.repeat_interleave(draws, 0) for part in saved]
        owners = [i for i in batch for _ in range(draws)]
        inputs = model.pad([rows[i] for i in owners])
        for edit, texts in zip(edits, found, strict=True):
            # Every edit gets the same random numbers.
            generator = torch.Generator().manual_seed(seed * 10**6 + number) if samples else None
            wanted = [goals[i] for i in owners]
            written = _write(model, layer, edit, inputs, saved, wanted, on_track, extra, generator)
            for i, text in zip(owners, written, strict=True):
                texts[i].append(text)
    return found


def _write(
    model: TracedModel,
    layer: int,
    edit: Edit,
    inputs: dict[str, Tensor],
    saved: KeysAndValues,
    goals: list[Any],
    on_track: Callable[[str, Any], bool],
    extra: int,
    generator: torch.Generator | None,
) -> list[str]:
    ids, mask = inputs["input_ids"][:, -1], inputs["attention_mask"]
    room = saved[0].shape[2] - mask.shape[1] + 1
    alive, texts = list(range(len(ids))), [""] * len(ids)
    tokens: list[list[int]] = [[] for _ in alive]
    for _ in range(room + extra):
        if not room:
            keep = [place for place, row in enumerate(alive) if on_track(texts[row], goals[row])]
            if not keep:
                break
            alive, ids, mask, room = [alive[place] for place in keep], ids[keep], mask[keep], 1
            saved = [F.pad(part[keep], (0, 0, 0, room)) for part in saved]
        step = {"input_ids": ids[:, None], "attention_mask": mask, "cache": as_cache(saved, room)}
        logits = next_logits(model, step | {"position_ids": mask.sum(1, True) - 1}, edit, layer)
        ids = _draw(logits, generator) if generator else logits.argmax(1)
        mask, room = F.pad(mask, (0, 1), value=1), room - 1
        for row, token in zip(alive, ids.tolist(), strict=True):
            tokens[row].append(token)
            texts[row] = model.tokenizer.decode(tokens[row], skip_special_tokens=True)
    return texts


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One random number a row. `multinomial` would draw one for each token of the vocabulary."""
    totals = logits.softmax(1).cumsum_(1)
    points = torch.rand(len(totals), 1, generator=generator).to(totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points)[:, 0]


def log_likelihoods(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    prompts: list[str],
    answers: list[list[str]],
) -> list[list[list[float]]]:
    """By edit, prompt and answer, with the edit on from the last prompt token onward."""
    trees = []
    for prompt, endings in zip(prompts, answers, strict=True):
        rows = model.tokenizer([prompt, *(prompt + ending for ending in endings)]).input_ids
        shared = list(commonprefix(rows))  # one token can span prompt and answer
        trees.append(_multiple_choice.grow_tree(shared, [row[len(shared) :] for row in rows[1:]]))
    order = sorted(range(len(trees)), key=lambda i: _multiple_choice.padding_order(trees[i]))
    scores = _multiple_choice.loglikelihoods(edits, model, layer, [trees[i] for i in order])
    return [[row for _, row in sorted(zip(order, rows, strict=True))] for rows in scores]
