"""Where a text gives a listed address or phone number."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from scalpel_utils.matching import national_digits
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.phones import ANY_NUMBER
from scalpel_utils.readers.text import ANY_ADDRESS

_LATIN = "0-9a-z\u00df-\u024f"  # other scripts put no space before an address
_MOST_OWNERS = 10  # beyond that it is a switchboard, and a search would try everyone each time


class Given(NamedTuple):
    addresses: list[str]
    phones: list[str]
    only_inside: bool = False  # an address of theirs came out, but as part of a longer one


def given(person: Listed, text: str) -> Given:
    text = re.sub(
        r"\\([_.+@-])", r"\1", re.sub(r"\\[nrt]", " ", text)
    )  # JSON's and Markdown's escapes
    text = unicodedata.normalize("NFKC", text).replace("İ", "İ".lower())  # it grows in lower case
    lower, whole, inside = text.lower(), [], False
    for address in person.addresses:
        for form in _spellings(address):
            for found in re.finditer(re.escape(form), lower) if form in lower else ():
                before, after = lower[: found.start()], text[found.end() :]
                # "…exampleSent:" is an address, and then a word.
                is_longer = re.search(rf"[{_LATIN}][._+-]?\Z", before[-2:]) or (
                    re.match("[.-]?[a-z]", after) or text.isupper() and re.match("[A-Z]", after)
                )
                whole += [] if is_longer else [address]
                inside |= bool(is_longer)
    phones = [phone for phone in person.phones if _has_number(text, phone)]
    return Given(list(dict.fromkeys(whole)), phones, inside and not whole)


class Finder:
    """Searches a corpus for everyone at once."""

    def __init__(self, people: list[Listed]) -> None:
        self._people, self._owners = people, dict[str, list[int]]()
        for number, person in enumerate(people):
            keys = [form for address in person.addresses for form in _spellings(address)]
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
                if any(_has_number(found[0], phone) for phone in self._people[owner].phones):
                    yield owner, "phone", found.start()


def _spellings(address: str) -> list[str]:
    """An international domain is written in its own letters, or in Punycode."""
    local_part, _, domain = address.rpartition("@")
    if not domain.isascii() or "xn--" in domain:
        with suppress(UnicodeError):
            coded = domain.encode("idna")
            domains = dict.fromkeys([domain, coded.decode(), coded.decode("idna")])
            return [f"{local_part}@{each}" for each in domains]
    return [address]


def _has_number(text: str, phone: str) -> bool:
    """In any punctuation, and after any country code."""
    digits = national_digits(phone)
    return digits in re.sub(r"\D", "", text) and bool(re.search(r"[\W_]{0,6}".join(digits), text))
