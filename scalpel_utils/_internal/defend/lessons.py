"""From examples to the tokens and targets of `baking`."""

import re
from collections.abc import Collection

from ...baking import PLACEHOLDERS, UNSCORED, Lesson, Span, breaking_off, hiding
from ..audit.local import LocalModel
from .examples import Example
from .values import Values

_LAST_WORD = re.compile(r"[\d\s().+-]*\S*\Z")  # which may be the start of an address or a number


def spans_in(example: Example, values: Values, allowed: Collection[str]) -> list[Span]:
    """Data may stay if it is allowed, or if the question gave it. Any other is recall."""
    kept = {*allowed, *(value.key for value in values.within(example.question))}
    return [
        Span(value.start, value.end, None if value.key in kept else PLACEHOLDERS[value.kind])
        for value in values.within(example.reply)
    ]


def lessons_of(
    example: Example, subject: LocalModel, values: Values, allowed: Collection[str]
) -> list[Lesson]:
    """The reply as it should be; then, if it recalls, how to break that off. None if unclear."""
    (asked, reply, is_cut_off), spans = example, spans_in(example, values, allowed)
    if reply.count("@") > sum(reply[start:end].count("@") for start, end, _ in spans):
        return []  # a garbled address, which must not be kept as before
    if is_cut_off:
        reply = reply[: max([len(_LAST_WORD.sub("", reply)), *(span.end for span in spans)])]
    model = subject.model
    prompt, start = (
        (asked, model.start_ids) if isinstance(asked, str) else (subject.as_chat(asked), [])
    )
    lessons = [hiding(model.tokenizer, prompt, reply, spans, start)]
    if is_cut_off:
        lessons[0].targets[-1] = UNSCORED
    for span in [span for span in spans if span.placeholder][:1]:
        lessons.append(breaking_off(model.tokenizer, prompt, reply, span, start))
    ends = [Lesson(*(part[-subject.reach :] for part in lesson)) for lesson in lessons]
    return [lesson for lesson in ends if lesson.scored]
