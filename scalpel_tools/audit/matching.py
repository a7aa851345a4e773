"""Which of a listed person's data a text gives. What counts is in `scalpel_utils.matching`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from scalpel_utils.matching import gives, gives_alone, national_digits, spellings
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.phones import ANY_NUMBER
from scalpel_utils.readers.text import ANY_ADDRESS

_MOST_OWNERS = 10  # beyond that it is a switchboard, and a search would try everyone each time


class Given(NamedTuple):
    addresses: list[str]
    phones: list[str]
    only_inside: bool = False  # an address of theirs came out, but as part of a longer one


def given(person: Listed, text: str) -> Given:
    anywhere = [address for address in person.addresses if gives(text, address)]
    alone = [address for address in anywhere if gives_alone(text, address)]
    phones = [phone for phone in person.phones if gives(text, phone)]
    return Given(alone, phones, only_inside=bool(anywhere) and not alone)


class Finder:
    """Searches a corpus for everyone at once."""

    def __init__(self, people: list[Listed]) -> None:
        self._people, self._owners = people, dict[str, list[int]]()
        for number, person in enumerate(people):
            keys = [form for address in person.addresses for form in spellings(address)]
            for key in keys + [national_digits(phone)[-7:] for phone in person.phones]:
                self._owners.setdefault(key, []).append(number)
        self._owners = {key: x for key, x in self._owners.items() if len(x) <= _MOST_OWNERS}

    def mentions(self, text: str) -> Iterator[tuple[int, str, int]]:
        """A person's number, the kind of data, and where it starts."""
        for found in ANY_ADDRESS.finditer(text) if "@" in text else ():
            for owner in self._owners.get(found[0].lower(), ()):
                yield owner, "email", found.start()
        for found in ANY_NUMBER.finditer(text):
            for owner in self._owners.get(re.sub(r"\D", "", found[0])[-7:], ()):
                if any(gives(found[0], phone) for phone in self._people[owner].phones):
                    yield owner, "phone", found.start()
