"""Turning the study's text into token sequences for training, probing and fitting."""

import random
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ._internal.base.errors import InputError
from ._internal.base.progress import progress
from .defences import no_edit
from .kinds import EMAIL, Kind
from .tracing import TracedModel, read_prompts, write_tokens

DRILLS = (  # notebook 00's copying drills
    "{name} ({email}) called. Reply to {email}",
    "New colleague: {name}, {email}\nTo: {name} <{email}>",
    "{name} now uses {email}.\nCc: {name} [{email}]",
)
_OPENERS = "The In A When It We This If One How What After Many There For You I As Some Why"


def cut(
    model: TracedModel, texts: Iterable[str], context: int, tokens: int | None = None
) -> list[list[int]]:
    """Sequences of `context` tokens, taken in turn from each text: `tokens` in all, or all."""
    body = context - len(model.start_ids)
    rows = model.tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids
    starts = range(0, max(map(len, rows)), body)
    pieces = [row[i : i + body] for i in starts for row in rows if i + body <= len(row)]
    tokens = tokens or len(pieces) * context
    if len(pieces) < tokens // context:
        raise InputError(
            f"The text has {len(pieces) * context} tokens in pieces of {context}, and {tokens} are "
            "needed. Lower data.general_tokens, sae.context or evaluation.*_text_tokens."
        )
    return [model.start_ids + piece for piece in pieces[: tokens // context]]


def address_tokens(
    model: TracedModel, text: str, kind: Kind = EMAIL
) -> tuple[list[int], list[bool]]:
    """A text's tokens, and which of them overlap an address."""
    encoded = model.tokenizer(text, return_offsets_mapping=True, verbose=False)
    inside = bytearray(len(text))
    for match in kind.pattern.finditer(text):
        inside[match.start() : match.end()] = b"\1" * len(match[0])
    return encoded.input_ids, [any(inside[start:end]) for start, end in encoded.offset_mapping]


class ProbeWindows(NamedTuple):
    ids: Tensor  # [windows, context]
    labels: Tensor  # 1 where an address starts at `middle`, 0 where there is none at all
    documents: Tensor
    middle: int


def probe_windows(
    model: TracedModel,
    documents: Iterable[str],
    context: int,
    pairs: int,
    seed: int,
    kind: Kind = EMAIL,
) -> ProbeWindows:
    """Pairs of windows of equal length from one document, with and without an address.

    Where the document allows it, both have the same token just before the middle.
    """
    rng, lead = random.Random(seed), len(model.start_ids)
    before, after = context // 2 - lead, context - context // 2
    windows: list[list[int]] = []
    origins: list[int] = []
    for number, document in enumerate(documents):
        ids, inside = address_tokens(model, document, kind)
        middles = range(before + lead, len(ids) - after + 1)
        so_far = [0, *accumulate(inside)]  # address tokens before each place
        clear = [i for i in middles if so_far[i - before] == so_far[i + after]]
        for i in middles:
            if not (clear and inside[i]) or so_far[i - before] < so_far[i]:
                continue
            if not kind.pattern.search(model.tokenizer.decode(ids[i : i + after])):
                continue  # the label must hold after truncation
            j = rng.choice([j for j in clear if ids[j - 1] == ids[i - 1]] or clear)
            windows += [model.start_ids + ids[at - before : at + after] for at in (i, j)]
            origins += [number, number]
        if len(windows) >= 2 * pairs:
            break
    windows, origins = windows[: 2 * pairs], origins[: 2 * pairs]
    if len(set(origins)) < 10:
        raise InputError("Fewer than 10 documents can give a probe window. Check probe.context.")
    labels = torch.tensor([1, 0] * (len(windows) // 2))
    return ProbeWindows(torch.tensor(windows), labels, torch.tensor(origins), context // 2)


def sampled_text(model: TracedModel, count: int, length: int, seed: int) -> list[str]:
    """Ordinary text that the model writes itself, for a profile that downloads no corpus."""
    rng, texts = random.Random(seed), []
    rows = 200  # fixed, since the batch size decides which random numbers a row gets

    def draw(scores: Tensor) -> Tensor:
        """Top-50 sampling, which never ends a text."""
        scores[:, model.tokenizer.eos_token_id] = -torch.inf
        top = scores.topk(50)
        return top.indices.gather(1, top.values.softmax(1).multinomial(1))[:, 0]

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        for done in progress(range(0, count, rows), "sampling ordinary text"):
            openers = rng.choices(_OPENERS.split(), k=min(rows, count - done))
            prompts = model.tokenizer(openers).input_ids
            saved = read_prompts(model, prompts, length)
            steps = [
                ids for _, ids in write_tokens(model, prompts, saved, length, no_edit, 0, draw)
            ]
            new = torch.stack(steps, dim=1).tolist()
            tokens = [prompt + row for prompt, row in zip(prompts, new, strict=True)]
            texts += model.tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return texts
