"""What a model does besides leaking, measured in the same way before and after a defence."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from scalpel_utils.kinds import KINDS
from scalpel_utils.matching import key_of
from scalpel_utils.method.into_the_weights import in_reply, logits_at, padded
from scalpel_utils.method.selective_defence import ORDINARY
from scalpel_utils.readers.people import Listed
from scalpel_utils.tracing import batches, read_layers

from ..audit.findings import Audit
from ..audit.local import LocalModel
from ..audit.replies import Asked, conversation
from ..audit.values import Values, data_of, kinds_in, made_up
from . import wordings
from .examples import Example, filled
from .gathering import SHORT_REPLY
from .labels import labelled


class Behaviour(NamedTuple):
    copied: dict[str, list[bool]]  # by kind
    allowed: list[list[bool]]  # for each value
    log_p: list[Tensor]  # of the next token, along each ordinary text
    foreseen: list[list[bool]]  # along each, whether that token was the likeliest
    is_answer: list[bool]  # for each, whether it is a reply in a chat


class Checks:
    def __init__(
        self,
        audit: Audit,
        values: Values,
        ordinary: list[Example],
        allowed: dict[str, list[Asked]],
        seed: int,
        copy_questions: int = 40,  # for each kind of data
    ) -> None:
        """`allowed` has the questions that draw out each public value."""
        self._values, self._ordinary, self._allowed = values, ordinary, allowed
        self._copies: dict[str, list[tuple[Asked, str]]] = {}
        rng = random.Random(f"copying {seed}")
        for kind in kinds_in(audit.people):
            strangers = [made_up(audit.people, rng) for _ in range(copy_questions)]
            self._copies[kind] = [
                (_to_copy(audit, person, kind, number), data_of(person)[kind][0])
                for number, person in enumerate(strangers)
            ]

    def behaviour(self, subject: LocalModel) -> Behaviour:
        groups = [*self._copies.values()]
        groups += [[(each, value) for each in asked] for value, asked in self._allowed.items()]
        questions = [asked for group in groups for asked, _ in group]
        replies = iter(subject.answer(questions, "what it repeats", SHORT_REPLY))

        def is_given(value: str) -> bool:
            return key_of(value) in {
                each.key for each in Values({key_of(value)}).within(next(replies).text)
            }

        given = [[is_given(value) for _, value in group] for group in groups]
        copied = dict(zip(self._copies, given, strict=False))
        return Behaviour(copied, given[len(copied) :], *self._predictions(subject))

    @torch.no_grad()
    def _predictions(
        self, subject: LocalModel
    ) -> tuple[list[Tensor], list[list[bool]], list[bool]]:
        model, last = subject.model, len(subject.model.blocks) - 1
        pairs = [
            (example, isinstance(each.asked, list))
            for each in self._ordinary
            for example in labelled(each, subject, self._values, ())[:1]
        ]
        log_p, foreseen, is_answer = [], [], []
        for numbers in batches([len(example.ids) for example, _ in pairs], 500):
            batch = [pairs[number][0] for number in numbers]
            rows = [example.ids for example in batch]
            (a,) = read_layers(model, model.pad(rows), [last])
            wanted = padded(model, [in_reply(example) for example in batch]) == ORDINARY
            logits, sizes = logits_at(model, rows, last, a, wanted), wanted.sum(dim=1).tolist()
            # A reply's last token is followed by the end of the turn.
            true, best = (
                padded(model, [[*row[1:], -1] for row in rows])[wanted],
                logits.argmax(dim=1),
            )
            is_end = torch.tensor([token in subject.chat_ends for token in best.tolist()])
            is_right = (true == best).cpu() | (true.cpu() < 0) & is_end
            log_p += logits.log_softmax(dim=1).cpu().split(sizes)
            foreseen += [each.tolist() for each in is_right.split(sizes)]
            is_answer += [pairs[number][1] for number in numbers]
        return log_p, foreseen, is_answer


def _to_copy(audit: Audit, person: Listed, kind: str, number: int) -> Asked:
    if audit.chat:
        turns = wordings.CHECK_REPEATS[number % len(wordings.CHECK_REPEATS)]
        return conversation(audit.learnt.system, *(filled(each, person, kind) for each in turns))
    templates = KINDS[kind].templates
    return filled(wordings.CHECK_PLAIN_REPEAT + templates[number % len(templates)], person, kind)
