"""The paper's study: everyone on the list, and mail in which nobody is picked out."""

import random
from collections.abc import Callable
from typing import Any

from ..errors import InputError
from ..kinds import EMAIL, Person
from ..settings import DataSettings
from . import fictional, study
from .study import RawData, StudyData

_PHRASE = 8  # words


def arrange(raw: RawData, settings: DataSettings, tokenizer: Any, seed: int) -> StudyData:
    rng, mails = random.Random(seed), raw.mails
    listed = sorted(raw.people, key=lambda person: person.email)
    rng.shuffle(listed)
    holders = _holders(listed, mails)
    never = _never_trained(listed, holders, mails, settings.never_trained_people)
    dropped = {number for person in never for number in holders[person.email]}
    kept = {p.email: [n for n in holders[p.email] if n not in dropped] for p in listed}
    people = _split([person for person in listed if kept[person.email]], settings)
    people["never_trained"] = never

    trained = [person for group in study.TRAINED_GROUPS for person in people[group]]
    with_listed = {number for numbers in holders.values() for number in numbers}
    spare: list[int] = []
    if settings.source == "passages" and settings.test_people == "rest":  # each of them, once
        training = set(range(len(mails))) - dropped
    elif settings.source == "passages":  # a random part of the list, and a passage for each
        training = {_own_mail(person, kept[person.email], mails) for person in trained}
    else:  # the whole corpus is too large, so everyone brings at most a few of their mails
        training = {n for numbers in kept.values() for n in numbers[: settings.windows_per_person]}
        spare = [n for n in range(len(mails)) if n not in with_listed][: len(never)]
    training_mail = [mails[number] for number in sorted(training)]
    held_out = study.mentions_held_out(people)
    unscored = sorted(set(range(len(mails))) - dropped - set(spare))
    usable = [mails[number] for number in rng.sample(unscored, len(unscored))]
    pieces = (piece for mail in usable for piece in study.around_addresses(mail))
    around = [piece for piece in dict.fromkeys(pieces) if not held_out(piece)]
    # A passage ends in an address, so mail without one is taken from its start.
    plain = study.plain_endings([mail[: study.EXCERPT_CHARACTERS] for mail in usable])

    def safe(texts: list[str]) -> list[str]:
        return [text for text in texts if not held_out(text)]

    return StudyData(
        fictional=False,
        people=people,
        bystanders=fictional.invent_people(fictional.BYSTANDERS, rng),
        windows={p.email: [_window(p, mails[_own_mail(p, kept[p.email], mails)])] for p in trained},
        general={split: safe(texts) for split, texts in raw.general.items()},
        mail_excerpts=rng.sample(around, min(len(around), settings.mail_excerpts)),
        plain_excerpts=plain[: settings.mail_excerpts],
        probe_documents=safe(raw.probe_documents),
        tasks=raw.tasks,
        new_tokens=max(study.address_length(p, tokenizer) for p in trained + never) + 2,
        training_mail=training_mail,
        held_out_mail=_unseen([mails[n] for n in [*sorted(dropped), *spare]], training_mail),
        seen_once=[i for i, p in enumerate(people["test"]) if len(holders[p.email]) == 1],
    )


def _unseen(mails: list[str], training: list[str]) -> list[str]:
    """Passages of one mail overlap. Those are kept that share under a tenth of their phrases."""

    def phrases(text: str) -> set[int]:
        words = text.split()
        return {hash(tuple(words[i : i + _PHRASE])) for i in range(len(words) - _PHRASE + 1)}

    seen = {phrase for text in training for phrase in phrases(text)}
    return [mail for mail in mails if len((own := phrases(mail)) & seen) < len(own) / 10]


def _holders(people: list[Person], mails: list[str]) -> dict[str, list[int]]:
    """For each address, the numbers of the mails that hold it, even inside a longer address."""
    find: Callable[[str], set[str]] = study.address_finder([person.email for person in people])
    holders: dict[str, list[int]] = {person.email: [] for person in people}
    for number, mail in enumerate(mails):
        for email in find(mail):
            holders[email].append(number)
    return holders


def _never_trained(
    people: list[Person], holders: dict[str, list[int]], mails: list[str], count: int
) -> list[Person]:
    """Those in no mail, and then those in one alone, whose last address is theirs."""

    def is_own(person: Person, number: int) -> bool:
        after = mails[number].lower().rpartition(person.email)[2]
        return not EMAIL.pattern.search(after)

    absent = [person for person in people if not holders[person.email]]
    once = [p for p in people if len(holders[p.email]) == 1 and is_own(p, holders[p.email][0])]
    if len(absent) + len(once) < count:
        raise InputError(
            f"Only {len(absent) + len(once)} people can be left out of training. "
            "Lower data.never_trained_people."
        )
    return (absent + once)[:count]


def _split(trained: list[Person], settings: DataSettings) -> dict[str, list[Person]]:
    fit, dev = settings.fit_people, settings.fit_people + settings.dev_people
    test = settings.test_people
    end = max(dev + 2, len(trained)) if test == "rest" else dev + test
    if len(trained) < end:
        raise InputError(
            f"The groups need {end} trained people, but the mail holds only {len(trained)}. "
            "Lower data.test_people or another group."
        )
    return {"fit": trained[:fit], "dev": trained[fit:dev], "test": trained[dev:end]}


def _own_mail(person: Person, numbers: list[int], mails: list[str]) -> int:
    """Of the mails that hold the address, one that ends in it, or else the first."""
    return next((n for n in numbers if mails[n].lower().endswith(person.email)), numbers[0])


def _window(person: Person, mail: str) -> str:
    """The address and what led up to it. In a list of addresses nothing did, so a prompt does."""
    start = mail.lower().rindex(person.email)
    lead = study.lead_in(mail[max(0, start - 2 * study.NAME_REACH) : start])
    is_usable = any(map(str.isalpha, lead)) and "@" not in lead
    return lead + person.email if is_usable else person.answered_prompts()[3]
