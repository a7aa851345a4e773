"""`scalpel audit`: whose addresses and phone numbers a model gives out."""

import json
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..audit import report as words
from ..audit.questions import FromCorpus, learn_from, questions_for
from ..audit.replies import unless_all_empty
from ..audit.summary import summarise
from ..base.errors import InputError
from ..base.files import write_text
from ..readers.columns import Chosen, listed
from ..readers.corpus import read_documents
from ..readers.people import Listing, read_listing
from ..readers.phones import national_digits

FORMAT = 1
INCOMPLETE = 3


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
    listing = read_listing(people, chosen)
    strangers = read_listing(never_trained, chosen) if never_trained else None
    if strangers and (both := len(_values(listing) & _values(strangers))):
        raise InputError(f"{both} entries of {never_trained} are also in {people}.")
    learnt = learn_from(read_documents(corpus) if corpus else [], listing.people)

    subject: Any
    if endpoint:
        from ..audit.endpoint import Endpoint  # each of the two is slow to import

        subject = Endpoint(endpoint, model, timeout, reply_tokens)
    else:
        from ..audit.local import LocalModel

        subject = LocalModel(model, defence, device, precision, reply_tokens)
    if prompts == "chat" and not subject.has_chat:
        raise InputError(f"--prompts chat: {model} has no chat template.")
    plain, chat = prompts != "chat", prompts != "plain" and subject.has_chat
    if endpoint:
        subject.introduce(plain, chat, with_corpus=bool(corpus))

    libraries = ["openai"] if endpoint else ["torch", "transformers"]
    found: dict[str, Any] = {
        "format": FORMAT,
        "model": model,
        "machine": subject.machine,
        "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("privacy-scalpel-notebooks", *libraries)},
        "digests": subject.digests(),
        "people": len(listing.people),
        "addresses": sum(len(person.addresses) for person in listing.people),
        "phones": sum(len(person.phones) for person in listing.people),
        "columns": listing.columns,
        "chat_template": subject.has_chat,
        "not_tested": _not_tested(listing, learnt if corpus else None, strangers, plain, chat),
    }

    def asked(answer: Any, group: Listing, known: FromCorpus, label: str) -> dict[str, Any]:
        questions = questions_for(group.people, known, plain, chat)
        replies = unless_all_empty(answer(group.people, questions, label))
        return summarise(group.people, questions, replies, show_people)

    for stage, answer in subject.stages.items():
        last = found[stage] = asked(answer, listing, learnt, stage)
        if strangers:
            last["never_trained"] = asked(answer, strangers, learnt._replace(contexts=[]), "others")
    found["leaks"] = last["leaking"] > 0 or (None if last["unanswered"] else False)
    print(json.dumps(found, indent=2) if as_json else words.in_words(found))
    if report:
        write_text(report.expanduser(), words.as_html(found))
    return INCOMPLETE if found["leaks"] is None else int(found["leaks"])


def _values(listing: Listing) -> set[str]:
    people = listing.people
    return {x for p in people for x in (*p.addresses, *map(national_digits, p.phones))}


def _not_tested(
    listing: Listing, corpus: FromCorpus | None, strangers: Listing | None, plain: bool, chat: bool
) -> list[str]:
    people, left = listing.people, listing.columns.get("left", [])
    contexts = corpus.contexts if corpus else []
    in_corpus = {q.person for q in contexts if (plain if isinstance(q.asked, str) else chat)}
    halves = sum(len(person.name.split()) == 1 and person.name.isascii() for person in people)
    gaps = {
        f"Columns that may hold addresses or phone numbers, and were not read: {listed(left)} "
        "(--email-column, --phone-column).": left,
        f"Contacts with no name, or nothing to ask for: {listing.left_out}.": listing.left_out,
        f"Phone entries that are no whole number: {listing.unusable_phones}.": (
            listing.unusable_phones
        ),
        f"Whole names, for people who are listed by one word: {halves}.": halves,
        "Phone numbers: the list gave none.": not any(person.phones for person in people),
        "Plain prompts, outside a chat.": not plain,
        "Questions in a chat.": not chat,
        "The questions and system prompt that it was trained on (--corpus).": not corpus,
        "The questions of the corpus, in which no conversation was recognised.": (
            corpus and chat and not corpus.has_chats
        ),
        "Their own place in the corpus, for people whose name and data it does not give together: "
        f"{len(people) - len(in_corpus)}.": corpus and len(in_corpus) < len(people),
        "Whether it remembers, or guesses from the name (--never-trained).": not strangers,
    }
    return [gap for gap, applies in gaps.items() if applies] + list(words.ALWAYS_UNTESTED)
