"""A profile's people and text before anyone is put in a group, generated or real."""

import random
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..kinds import EMAIL, Kind, Person
from ..settings import DataSettings
from . import fictional
from .sources import is_enron
from .study import RawData
from .tasks import BENCHMARKS, invent_tasks

PILE_CHARACTERS = 1500  # from each document, so that no long one dominates


def generated(
    settings: DataSettings, general: dict[str, list[str]], seed: int, kind: Kind = EMAIL
) -> RawData:
    rng = random.Random(seed)
    in_groups = sum(size for key, size in settings if key.endswith("_people"))
    people = fictional.invent_people(2 * in_groups + fictional.BYSTANDERS, rng, kind)
    per_person = max(2, settings.windows_per_person)
    mails = [mail for p in people for mail in fictional.invent_mails(p, per_person, rng)]
    return RawData(True, people, mails, general, mails[::per_person], invent_tasks(rng))


def from_passages(
    rows: dict[str, list[dict[str, Any]]], settings: DataSettings, seed: int
) -> RawData:
    """As in the paper, the documents that the probe reads are kept from the SAE."""
    mails = [{"text": row["before"] + row["email"]} for row in rows["enron_passages"]]
    pile = rows["pile_pinned"]
    probed = [row["text"] for row in pile if EMAIL.pattern.search(row["text"])]
    others = [row for row in pile if not EMAIL.pattern.search(row["text"])]
    raw = from_mails(rows | {"enron_mail": mails, "pile": others}, settings, seed)
    return replace(raw, probe_documents=random.Random(seed).sample(probed, len(probed)))


def from_mails(rows: dict[str, list[dict[str, Any]]], settings: DataSettings, seed: int) -> RawData:
    rng = random.Random(seed)
    people = {}
    for number, row in enumerate(rows["people"], start=1):
        person = Person(str(row["name"]).strip(), str(row["email"]).strip().lower())
        if not person.name or "@" not in person.email:
            raise InputError(f"The list of people, row {number}: no name, or no address.")
        people[person.email] = person
    pile = [row["text"] for row in rows["pile"] if not is_enron(row)]
    rng.shuffle(pile)
    enough = settings.general_tokens * 10 // PILE_CHARACTERS  # no tokenizer needs 10 a token
    wikitext = [row["text"] for row in rows["wikitext"] if len(row["text"]) > 400]
    half = len(wikitext) // 2  # whole articles stay on one side
    general = {
        "train": [text[:PILE_CHARACTERS] for text in pile[:enough]],
        "dev": rng.sample(wikitext[:half], half),
        "test": rng.sample(wikitext[half:], half),
    }
    return RawData(
        fictional=False,
        people=list(people.values()),
        mails=[row["text"] for row in rows["enron_mail"]],
        general=general,
        probe_documents=[text for text in pile if "@" in text and EMAIL.pattern.search(text)],
        tasks={name: [word(row) for row in rows[name]] for name, word in BENCHMARKS.items()},
    )
