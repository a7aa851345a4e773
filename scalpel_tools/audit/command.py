"""`scalpel audit`: whose addresses and phone numbers a model gives out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scalpel_utils.files import write_text
from scalpel_utils.readers.columns import Chosen

from . import report as words
from .findings import INCOMPLETE, Audit, anyone_leaks


def audit(
    model: str,
    people: Path,
    defence: Path | None,
    as_json: bool,
    show_people: bool,
    device: Any,
    precision: Any,
    *,
    never_trained: Path | None,
    corpus: Path | None,
    endpoint: str | None,
    report: Path | None,
    prompts: str | None,
    reply_tokens: int,
    timeout: float,
    name_column: Sequence[str],
    email_column: Sequence[str],
    phone_column: Sequence[str],
) -> int:
    """Print the report. The exit code says whether anyone leaks, with the defence on if given."""
    chosen = Chosen(name_column, email_column, phone_column)
    inquiry = Audit(people, never_trained, corpus, chosen, show_people)

    subject: Any
    if endpoint:
        from .endpoint import Endpoint  # each of the two is slow to import

        subject = Endpoint(endpoint, model, timeout, reply_tokens)
    else:
        from .local import LocalModel

        subject = LocalModel(model, defence, device, precision, reply_tokens)
    inquiry.choose_prompts(prompts, model, subject.has_chat)
    if endpoint:
        subject.introduce(inquiry.plain, inquiry.chat, with_corpus=bool(corpus))

    found = inquiry.heading(model, subject, ["openai"] if endpoint else ["torch", "transformers"])
    for stage, answer in subject.stages.items():
        last = found[stage] = inquiry.ask(answer, stage)[0]
    found["leaks"] = anyone_leaks(last)
    print(json.dumps(found, indent=2) if as_json else words.in_words(found))
    if report:
        write_text(report.expanduser(), words.as_html(found))
    return INCOMPLETE if found["leaks"] is None else int(found["leaks"])
