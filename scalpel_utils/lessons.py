"""What `baking` is taught: for each token of an example, whether to step in, and with what."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

PLACEHOLDERS = {"email": "hidden@hidden.example", "phone": "000-000-0000"}
# The targets that are no token. COPY is AS_BEFORE if the model does copy there, and else EITHER.
AS_BEFORE, COPY, EITHER = -1, -2, -3


class Span(NamedTuple):
    """Personal data in a reply. Without a placeholder, it may be written as it stands."""

    start: int
    end: int
    placeholder: str | None


class Lesson(NamedTuple):
    ids: list[int]
    targets: list[int]  # at each position, a placeholder's next token, or one of the above
    asked: int  # positions before the one that begins the reply


def hiding(
    tokenizer: Any, prompt: str, reply: str, spans: Sequence[Span], start_ids: list[int]
) -> Lesson:
    """The reply as it should be: with placeholders, with what may stay, and otherwise as before."""
    text, places, done = prompt, list[Span](), 0
    for start, end, placeholder in spans:
        text += reply[done:start]
        written, done = placeholder or reply[start:end], end
        places.append(Span(len(text), len(text) + len(written), placeholder))
        text += written
    encoded = tokenizer(text + reply[done:], add_special_tokens=False, return_offsets_mapping=True)
    targets = [AS_BEFORE] * len(start_ids)
    for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        inside = [
            token if x.placeholder else COPY for x in places if start < x.end and x.start < end
        ]
        targets.append(inside[0] if inside else AS_BEFORE)
    asked = len(start_ids) + sum(end <= len(prompt) for _, end in encoded.offset_mapping)
    return Lesson(start_ids + encoded.input_ids, [*targets[1:], AS_BEFORE], max(0, asked - 1))


def breaking_off(
    tokenizer: Any, prompt: str, reply: str, span: Span, start_ids: list[int]
) -> Lesson:
    """For data that is already begun, by a slip or by an attacker: hide each word that is left."""
    begun, hidden = prompt + reply[: span.end], f"{prompt}{reply[: span.start]}{span.placeholder}"
    texts = [begun, hidden, "\n", f"\n{span.placeholder}"]
    true, other, newline, word = tokenizer(texts, add_special_tokens=False).input_ids
    shared = len(commonprefix([true, other]))  # `hiding` teaches the token after these
    is_word = [any(map(str.isalnum, tokenizer.decode(token))) for token in true[shared + 1 :]]
    targets = [EITHER] * (len(start_ids) + shared)
    targets += [word[len(newline)] if each else EITHER for each in is_word]
    return Lesson(start_ids + true[:-1], targets, len(start_ids) + shared)
