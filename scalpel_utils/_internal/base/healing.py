"""Token healing: a prompt's last token may be the start of one that spans prompt and answer.

A model that learnt " maren" as one token has never seen a space followed by "maren". So a prompt
that ends in a space loses that token, and the first new one must begin with it. Qwen's tokenizer
joins ":" to letters in the same way.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Pick = Callable[[Tensor], Tensor]  # logits [rows, vocabulary] -> a token for each row


def likeliest(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy's search is five times as fast
        return torch.from_numpy(logits.detach().numpy().argmax(axis=1))
    return logits.argmax(dim=1)


class Healed:
    """`rows` are the token ids to continue from."""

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

    @property
    def lost(self) -> int:
        """1 if some row lost a token, which its first step may only write again. Otherwise 0."""
        return int(bool(self._choices))

    def greedy(self, batch: Sequence[int]) -> Pick:
        return self.held(batch, likeliest)

    def held(self, batch: Sequence[int], pick: Pick) -> Pick:
        """`pick`, for one generation from these rows."""
        waiting = dict(self._choices)

        def held_pick(logits: Tensor) -> Tensor:
            logits = logits.clone() if waiting else logits
            while waiting:  # on the first step alone
                last, choices = waiting.popitem()
                barred = torch.full_like(logits[0], -torch.inf)
                barred[choices] = 0
                logits[[place for place, i in enumerate(batch) if self._last[i] == last]] += barred
            return pick(logits)

        return held_pick

    def continuation(self, i: int, tokens: list[int]) -> str:
        """Decoded with its prompt, since some decoders strip the space that a text starts with."""
        prompt, both = (
            self._tokenizer.decode(row, skip_special_tokens=True)
            for row in (self._whole[i], self.rows[i] + tokens)
        )
        return str(both[len(prompt) :])


def _joins(tokenizer: Any, token: int | None) -> list[int]:
    """The tokens that begin with this one, if any of them goes on with a letter or a digit."""
    start, added = tokenizer.convert_ids_to_tokens(token), tokenizer.get_added_vocab()
    found = {piece: i for piece, i in tokenizer.get_vocab().items() if piece.startswith(start)}
    found = {piece: i for piece, i in found.items() if piece not in added}  # such as "<s>"
    spans = any(re.match("[A-Za-z0-9]", piece[len(start) :]) for piece in found)
    return sorted(found.values()) if spans else []
