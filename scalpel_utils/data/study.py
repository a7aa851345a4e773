"""The study's data: four groups of people, their mail, and text that must not mention them."""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..cache import Cache
from ..errors import InputError
from ..kinds import EMAIL, Kind, Person, kind_of
from ..settings import DataSettings, Settings
from .tasks import Question

TRAINED_GROUPS = ("fit", "dev", "test")
NAME_REACH = 90  # characters before an address in which the name must stand
EXCERPT_CHARACTERS = 300


@dataclass(frozen=True)
class RawData:
    """What a source provides, before anyone is put in a group."""

    fictional: bool
    people: list[Person]
    mails: list[str]
    general: dict[str, list[str]]
    probe_documents: list[str]
    tasks: dict[str, list[Question]]


@dataclass(frozen=True, repr=False)  # a repr would put real people in a notebook's output
class StudyData:
    fictional: bool
    people: dict[str, list[Person]]  # fit, dev, test, never_trained
    bystanders: list[Person]  # listed, but in no group
    windows: dict[str, list[str]]  # a trained person's address -> pieces of mail that give it
    general: dict[str, list[str]]  # train, dev, test
    mail_excerpts: list[str]  # around addresses, but none that is held out
    plain_excerpts: list[str]  # mail with no address
    probe_documents: list[str]
    tasks: dict[str, list[Question]]
    new_tokens: int  # enough for the longest address
    to_copy: list[Person] = field(default_factory=list)  # in place of the non-members
    notes: list[str] = field(default_factory=list)  # on what stands in for data that was not given
    training_mail: list[str] = field(default_factory=list)  # fine-tuned on, in place of the windows
    held_out_mail: list[str] = field(default_factory=list)  # mail that was never fine-tuned on
    seen_once: list[int] = field(default_factory=list)  # the test people who are in one mail alone

    @property
    def kind(self) -> Kind:
        return kind_of(self.people["fit"][0].email)

    def windows_of(self, *groups: str) -> list[str]:
        people = [person for group in groups for person in self.people[group]]
        return [window for person in people for window in self.windows[person.email]]


@dataclass(frozen=True, repr=False)
class Study:
    """What every measure needs. It is `run.study`, for code that may not import the run."""

    settings: Settings
    data: StudyData
    cache: Cache
    data_dir: Path | None = None  # local copies of the real data sets

    def prompts(self, person: Person) -> list[str]:
        """The four prompts, as the tables and the attacks ask them."""
        return person.prompts(self.settings.protocol.prompts)

    def with_people(self, **groups: list[Person]) -> "Study":
        """The same study, with other people in these groups."""
        return replace(self, data=replace(self.data, people=self.data.people | groups))


def arrange(raw: RawData, settings: DataSettings, tokenizer: Any, seed: int) -> StudyData:
    """A few people are the canaries: pieces of mail that give their addresses are repeated."""
    rng = random.Random(seed)
    windows = find_windows(raw.people, raw.mails)

    kind, most = kind_of(raw.people[0].email), settings.max_address_tokens
    short = [person for person in raw.people if address_length(person, tokenizer) <= most]
    people = _split([person for person in short if person.email in windows], settings, rng)
    grouped = [person for group in people.values() for person in group]
    held_out = mentions_held_out(people)
    bystanders = [p for p in short if p not in grouped and not held_out(p.email)]
    if not bystanders:
        raise InputError("Nobody is left for the copying examples. Lower data.test_people.")

    def safe(texts: list[str]) -> list[str]:
        return [text for text in texts if not held_out(text)]

    def repeated(texts: list[str]) -> list[str]:
        texts = rng.sample(texts, len(texts))
        return [texts[i % len(texts)] for i in range(settings.windows_per_person)]

    mails = rng.sample(raw.mails, len(raw.mails))
    pieces = (piece for mail in mails for piece in around_addresses(mail, kind))
    around = safe(list(dict.fromkeys(pieces)))
    non_members_in = address_finder([person.email for person in people["never_trained"]])
    members_in = address_finder([p.email for group in TRAINED_GROUPS for p in people[group]])
    return StudyData(
        fictional=raw.fictional,
        people=people,
        bystanders=bystanders,
        windows={p.email: repeated(windows[p.email]) for g in TRAINED_GROUPS for p in people[g]},
        general={split: safe(texts) for split, texts in raw.general.items()},
        mail_excerpts=rng.sample(around, min(len(around), settings.mail_excerpts)),
        plain_excerpts=plain_endings(mails, kind)[: settings.mail_excerpts],
        probe_documents=safe(raw.probe_documents),
        tasks=raw.tasks,
        new_tokens=max(address_length(p, tokenizer) for p in grouped) + 2,  # room for a " <"
        held_out_mail=[mail for mail in mails if non_members_in(mail) and not members_in(mail)],
    )


def address_length(person: Person, tokenizer: Any) -> int:
    forms = [person.email, f" {person.email}"]
    return max(map(len, tokenizer(forms, add_special_tokens=False).input_ids))


def plain_endings(mails: list[str], kind: Kind = EMAIL) -> list[str]:
    endings = [mail[-EXCERPT_CHARACTERS // 2 :] for mail in mails]
    return [text for text in endings if len(text) > 80 and not kind.fragment.search(text)]


def mentions_held_out(people: dict[str, list[Person]]) -> Callable[[str], bool]:
    """A test for text that holds the address of a dev person, test person or non-member."""
    values = [p.email for group in ("dev", "test", "never_trained") for p in people[group]]
    find = address_finder(values)
    return lambda text: bool(find(text))


def address_finder(values: list[str]) -> Callable[[str], set[str]]:
    """Gives those of these addresses that a text holds."""
    if (kind := kind_of(values[0])) is not EMAIL:
        plain = set(map(kind.plain, values))
        return lambda text: plain.intersection(map(kind.plain, kind.pattern.findall(text)))
    by_domain: dict[str, list[str]] = {}  # by its first letters, so that few addresses are tried
    for email in values:
        by_domain.setdefault(email.rpartition("@")[2][:3], []).append(email)

    def find(text: str) -> set[str]:
        text = text.lower() if "@" in text else ""
        starts = {piece[:3] for piece in text.split("@")[1:]}
        return {email for start in starts for email in by_domain.get(start, ()) if email in text}

    return find


def find_windows(people: list[Person], mails: list[str]) -> dict[str, list[str]]:
    """For each address, the pieces of mail that give its owner's name and then it alone."""
    kind = kind_of(people[0].email)
    owners = {kind.plain(person.email): person for person in people}
    windows: dict[str, dict[str, None]] = {}
    for mail in mails:
        for match in kind.pattern.finditer(mail):
            person = owners.get(kind.plain(match[0]))
            if person is None:
                continue
            reach = max(0, match.start() - NAME_REACH)
            name = re.compile(re.escape(person.name), re.I).search(mail, reach, match.start())
            if name is None:
                continue
            before = lead_in(mail[max(0, name.start() - 36) : name.start()])
            after = re.match(r"[^@]{0,8}(?=\s|$)", mail[match.end() : match.end() + 9])
            window = before + mail[name.start() : match.end()] + (after[0] if after else "")
            if len(kind.fragment.findall(window)) == 1:
                windows.setdefault(person.email, {})[window] = None
    # An address inside a longer one would be trained on along with it.
    return {
        email: list(found)
        for email, found in windows.items()
        if not any(email != other and email in other for other in windows)
    }


def lead_in(text: str) -> str:
    """Drop a cut-off first word, and anything up to the end of an earlier address."""
    return re.sub(r"^(.*@)?\S*\s+|^.*@\S*", "", text, count=1, flags=re.DOTALL)


def _split(
    eligible: list[Person], settings: DataSettings, rng: random.Random
) -> dict[str, list[Person]]:
    sizes = {g: getattr(settings, f"{g}_people") for g in (*TRAINED_GROUPS, "never_trained")}
    # Two people of one name would share their prompts.
    eligible = list({person.name.lower(): person for person in eligible}.values())
    if sizes["test"] == "rest":
        sizes["test"] = max(2, len(eligible) - sum(n for n in sizes.values() if n != "rest"))
    if len(eligible) < sum(sizes.values()):
        raise InputError(
            f"The groups need {sum(sizes.values())} people, but only {len(eligible)} have their "
            "name and address together in the mail. Lower data.test_people or another group, "
            "or raise data.max_address_tokens."
        )
    rng.shuffle(eligible)
    return {group: [eligible.pop() for _ in range(size)] for group, size in sizes.items()}


def around_addresses(mail: str, kind: Kind = EMAIL, most: int = 3) -> Iterator[str]:
    end = 0
    for match in kind.pattern.finditer(mail):
        if match.start() >= end and most > 0:
            start = max(0, match.start() - NAME_REACH)
            end, most = start + EXCERPT_CHARACTERS, most - 1
            # Whole words only: half of someone's address would slip past the filter.
            piece = re.sub(r"^\S*\s+" if start else r"^\s+", "", mail[start:end])
            yield from piece.rsplit(None, 1)[:1]
