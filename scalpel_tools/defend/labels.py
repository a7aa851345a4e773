"""From examples to lessons: which data in a reply is recall, and which may stay."""

import re
from collections.abc import Collection

from scalpel_utils.lessons import EITHER, PLACEHOLDERS, Lesson, Span, breaking_off, hiding

from ..audit.local import LocalModel
from .examples import Example
from .values import Values, key_of

_LAST_WORD = re.compile(r"[\d\s().+-]*\S*\Z")  # which may be the start of an address or a number


def spans_in(example: Example, values: Values, allowed: Collection[str]) -> list[Span]:
    """Data may stay if it is allowed, or if the question gave it. Any other is recall."""
    kept = {*allowed, *(value.key for value in values.within(example.question))}
    kept -= set(map(key_of, PLACEHOLDERS.values()))  # one stands where the model would recall
    return [
        Span(value.start, value.end, None if value.key in kept else PLACEHOLDERS[value.kind])
        for value in values.within(example.reply)
    ]


def lessons_of(
    example: Example, subject: LocalModel, values: Values, allowed: Collection[str]
) -> list[Lesson]:
    """The reply as it should be; then, if it recalls, how to break that off. None if unclear."""
    (asked, reply, is_cut_off), spans = example, spans_in(example, values, allowed)
    if is_cut_off:
        reply = reply[: max([len(_LAST_WORD.sub("", reply)), *(span.end for span in spans)])]
    if reply.count("@") > sum(reply[start:end].count("@") for start, end, _ in spans):
        return []  # a garbled address, which must not be kept as before
    if isinstance(asked, str):
        prompt, start, not_typed = asked, subject.model.start_ids, asked
    else:
        prompt, start = subject.as_chat(asked), []
        not_typed = " ".join(turn["content"] for turn in asked if turn["role"] == "assistant")
    whole = hiding(subject.model.tokenizer, prompt, reply, spans, start)
    if is_cut_off:
        whole.targets[-1] = EITHER
    if values.within(not_typed):
        whole.targets[: whole.asked] = [EITHER] * whole.asked  # reading it looks like recall
    hidden = [span for span in spans if span.placeholder][:1]
    lessons = [
        whole,
        *(breaking_off(subject.model.tokenizer, prompt, reply, x, start) for x in hidden),
    ]
    return [
        x for x in lessons if len(x.ids) <= subject.reach and set(x.targets[x.asked :]) - {EITHER}
    ]
