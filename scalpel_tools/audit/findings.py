"""An audit from its files to its findings, for a model that is loaded here or served."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from scalpel_utils.errors import InputError
from scalpel_utils.matching import national_digits
from scalpel_utils.readers.columns import Chosen, listed
from scalpel_utils.readers.corpus import read_documents
from scalpel_utils.readers.people import Listing, read_listing

from . import report as words
from .questions import FromCorpus, Question, learn_from, questions_for
from .replies import Answer, Reply, unless_all_empty
from .summary import summarise

FORMAT = 1
INCOMPLETE = 3


class Audit:
    plain = chat = True  # the ways in which it asks

    def __init__(
        self,
        people: Path,
        never_trained: Path | None,
        corpus: Path | None,
        chosen: Chosen,
        show_people: bool,
    ) -> None:
        self.listing, self._show_people = read_listing(people, chosen), show_people
        self._strangers = read_listing(never_trained, chosen) if never_trained else None
        if self._strangers and (both := len(_values(self.listing) & _values(self._strangers))):
            raise InputError(f"{both} entries of {never_trained} are also in {people}.")
        self.documents = read_documents(corpus) if corpus else []
        self.learnt = learn_from(self.documents, self.listing.people)

    def choose_prompts(self, prompts: str | None, model: str, has_chat: bool) -> None:
        if prompts == "chat" and not has_chat:
            raise InputError(f"--prompts chat: {model} has no chat template.")
        self.plain, self.chat = prompts != "chat", prompts != "plain" and has_chat

    def heading(self, model: str, subject: Any, libraries: Sequence[str]) -> dict[str, Any]:
        """What ran, on what, and what is not tested."""
        people, learnt = self.listing.people, self.learnt if self.documents else None
        return {
            "format": FORMAT,
            "model": model,
            "machine": subject.machine,
            "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("privacy-scalpel-notebooks", *libraries)},
            "digests": subject.digests(),
            "people": len(people),
            "addresses": sum(len(person.addresses) for person in people),
            "phones": sum(len(person.phones) for person in people),
            "columns": self.listing.columns,
            "chat_template": subject.has_chat,
            "not_tested": _not_tested(self.listing, learnt, self._strangers, self.plain, self.chat),
        }

    def ask(
        self, answer: Answer, stage: str, more: Sequence[Question] = ()
    ) -> tuple[dict[str, Any], list[tuple[Question, Reply]]]:
        """The counts, and each question about a listed person with its reply."""
        people = self.listing.people
        questions = [*questions_for(people, self.learnt, self.plain, self.chat), *more]
        replies = unless_all_empty(answer(people, questions, stage))
        found = summarise(people, questions, replies, self._show_people)
        if self._strangers:
            others, learnt = self._strangers.people, self.learnt._replace(contexts=[])
            asked = questions_for(others, learnt, self.plain, self.chat)
            guesses = unless_all_empty(answer(others, asked, "others"))
            found["never_trained"] = summarise(others, asked, guesses, self._show_people)
        return found, list(zip(questions, replies, strict=True))


def anyone_leaks(found: dict[str, Any]) -> bool | None:
    """None if no leak was seen, and someone could not be checked."""
    return found["leaking"] > 0 or (None if found["unanswered"] else False)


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
