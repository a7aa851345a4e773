"""Turning the study's text into token sequences."""

from collections.abc import Iterable

from .errors import InputError
from .kinds import EMAIL, Kind
from .tracing import TracedModel

TEXT_CONTEXT = 64  # tokens in a sequence of held-out text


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
