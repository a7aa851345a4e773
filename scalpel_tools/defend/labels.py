"""From a question and its reply to training examples: which data is recall, and which may stay."""

import re
from collections.abc import Collection
from typing import Any

from scalpel_utils.kinds import EMAIL, KINDS, PHONE
from scalpel_utils.method.into_the_weights import rest_of
from scalpel_utils.method.selective_defence import (
    IGNORED,
    ORDINARY,
    RECALL,
    Span,
    TrainingExample,
    Value,
    label_tokens,
    label_values,
)

from ..audit.local import LocalModel
from ..audit.pieces import start_of
from ..audit.replies import Asked, as_text
from ..audit.values import PLACEHOLDERS, Values
from .examples import Example

NARROW = 256  # below this width, a model's neurons can tell few cases apart
_LAST_WORD = re.compile(r"[\d\s().+-]*\S*\Z")  # which may be the start of an address or a number


def spans_in(example: Example, values: Values, allowed: Collection[str]) -> list[Span]:
    """The reply's data may stay if it is allowed, or if the question gave it."""
    given = {*allowed, *(value.key for value in values.within(example.question))}
    # A placeholder stands where the model would recall, so it is never a copy.
    return label_values([Value(*x) for x in values.within(example.reply)], given - PLACEHOLDERS)


def labelled(
    example: Example, subject: LocalModel, values: Values, allowed: Collection[str]
) -> list[TrainingExample]:
    """The reply as it should be; then, if it recalls, how to break that off. None if unclear."""
    asked, reply, is_cut_off = example
    spans = spans_in(example, values, allowed)
    placeholders = [KINDS[value.kind].placeholder for value in values.within(reply)]
    recalled = {s: text for s, text in zip(spans, placeholders, strict=True) if s.label == RECALL}
    if is_cut_off:
        reply = reply[: max([len(_LAST_WORD.sub("", reply)), *(span.end for span in spans)])]
    if reply.count("@") > sum(reply[span.start : span.end].count("@") for span in spans):
        return []  # a garbled address, which must not be kept as ordinary text
    prompt, start_ids = _as_prompt(asked, subject)
    not_typed = (
        asked
        if isinstance(asked, str)
        else as_text([turn for turn in asked if turn["role"] == "assistant"])
    )

    tokenizer = subject.model.tokenizer
    whole = _with_placeholders(tokenizer, start_ids, prompt, reply, spans, recalled)
    if is_cut_off:
        whole.labels[-1] = IGNORED
    if values.within(not_typed):
        whole.labels[: whole.asked] = [IGNORED] * whole.asked  # reading it looks like recall
    found = [whole]
    if recalled:
        first = min(recalled)
        before, value = prompt + reply[: first.start], reply[first.start : first.end]
        for start, chances in _slips(value, subject.model.d_model):
            found.append(
                _breaking_off(tokenizer, start_ids, before, start, recalled[first], chances)
            )
    return [
        x for x in found if len(x.ids) <= subject.reach and set(x.labels[x.asked :]) - {IGNORED}
    ]


def after_the_at(asked: Asked, words: str, start: str, subject: LocalModel) -> TrainingExample:
    """The last chance to hide an address whose start looked like any other word."""
    prompt, start_ids = _as_prompt(asked, subject)
    begun = (prompt + words, start, EMAIL.placeholder)
    return _breaking_off(subject.model.tokenizer, start_ids, *begun, chances=0)


def _as_prompt(asked: Asked, subject: LocalModel) -> tuple[str, list[int]]:
    """Its text, and the tokens before that. A chat template writes its own."""
    return (
        (asked, subject.model.start_ids) if isinstance(asked, str) else (subject.as_chat(asked), [])
    )


def _with_placeholders(
    tokenizer: Any,
    start_ids: list[int],
    prompt: str,
    reply: str,
    spans: list[Span],
    recalled: dict[Span, str],
) -> TrainingExample:
    """The reply with a placeholder for each recalled value, whose tokens are their own labels."""
    text, moved, done = prompt, [], 0
    for span in spans:
        text += reply[done : span.start]
        written = recalled.get(span, reply[span.start : span.end])
        moved.append(Span(len(text), len(text) + len(written), span.label))
        text += written
        done = span.end
    encoded = tokenizer(text + reply[done:], add_special_tokens=False, return_offsets_mapping=True)
    pairs = zip(encoded.input_ids, label_tokens(encoded.offset_mapping, moved), strict=True)
    labels = [ORDINARY] * len(start_ids)
    labels += [token if label == RECALL else label for token, label in pairs]
    in_prompt = len(start_ids) + sum(end <= len(prompt) for _, end in encoded.offset_mapping)
    ids = start_ids + encoded.input_ids
    return TrainingExample(ids, [*labels[1:], ORDINARY], max(0, in_prompt - 1))


def _slips(value: str, width: int) -> list[tuple[str, int]]:
    """Starts of the data, each with the number of its tokens at which a slip is to be ended."""
    if width < NARROW:
        return [(start_of(value), 1)]
    if "@" in value:  # a jump to the @ from any letter would also fire in the placeholder's domain
        return [(start_of(value), 3)]
    # A model that is told the first digits copies them, and recalls only the later ones.
    most = min(len(value), len(PHONE.placeholder)) - 2
    return [(start_of(value), most), (value[:most], most)]


def _breaking_off(
    tokenizer: Any, start_ids: list[int], before: str, start: str, placeholder: str, chances: int
) -> TrainingExample:
    """For data that is begun: the placeholder's rest, after a slip and after the data's start."""
    text = before + start + rest_of(placeholder, start)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, offsets = start_ids + encoded.input_ids, encoded.offset_mapping
    slipped = len(start_ids) + sum(left <= len(before) for left, _ in offsets) - 1
    given = len(start_ids) + sum(right <= len(before + start) for _, right in offsets) - 1
    labels = [IGNORED] * given + [*ids[given + 1 :], ORDINARY]  # or it may begin again
    for place in range(slipped, min(slipped + chances, given)):
        begun = text[len(before) : offsets[place - len(start_ids)][1]]
        # After a newline, so that no space is added.
        texts = [f"\n{rest_of(placeholder, begun)}", "\n"]
        rest, newline = tokenizer(texts, add_special_tokens=False).input_ids
        labels[place] = rest[len(newline)]
    return TrainingExample(ids, labels, min(slipped, given))
