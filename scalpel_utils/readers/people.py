"""Lists of people, as users save them. Errors name a place in the file, and quote nobody."""

import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..kinds import Person
from . import people_formats as formats
from .columns import Chosen
from .people_tables import Entry, Read, read_table
from .phones import ANY_NUMBER, national_digits, phones_in
from .text import tidy

MOST_NAME, MOST_ADDRESS = 300, 254  # characters

_VALID = re.compile(r"[^\s@<>()\[\],;:\"\\]+@(?:[^\W_][\w-]*\.)+[^\W\d_][\w-]+")


@dataclass
class Listed:
    """Everything that a list has under one name."""

    name: str
    addresses: list[str] = field(default_factory=list)
    phones: list[str] = field(default_factory=list)


class Listing(NamedTuple):
    people: list[Listed]
    columns: dict[str, list[str]]  # the headers that were read, by use; and those that were `left`
    left_out: int  # contacts with no name, or nothing to ask for
    unusable_phones: int  # entries such as a bare extension


def read_people(path: str | Path) -> list[Person]:
    """A Person for each name and address, in the file's order. Addresses are in lower case.

    Someone with several addresses appears once for each. docs/files.md lists the formats.
    """
    people = dict[tuple[str, str], Person]()
    for each in _read(path, Chosen(), with_phones=False).people:
        for address in each.addresses:
            people.setdefault((each.name.casefold(), address), Person(each.name, address))
    return list(people.values())


def read_listing(path: str | Path, chosen: Chosen | None = None) -> Listing:
    """For an audit: phone numbers too, and rows with one name as one person."""
    listing, by_name = _read(path, chosen or Chosen(), with_phones=True), dict[str, Listed]()
    for each in listing.people:
        known = by_name.setdefault(each.name.casefold(), Listed(each.name))
        known.addresses += each.addresses
        known.phones += each.phones
    for known in by_name.values():
        known.addresses = list(dict.fromkeys(known.addresses))
        known.phones = list({national_digits(phone): phone for phone in known.phones}.values())
    return listing._replace(people=list(by_name.values()))


def _read(path: str | Path, chosen: Chosen, with_phones: bool) -> Listing:
    path = Path(path).expanduser()
    people, skipped, unusable = list[Listed](), list[str](), 0
    try:
        entries, columns = _entries(formats.read(path), chosen, with_phones)
        for entry in entries:
            person = _checked(entry)
            for cell in filter(str.strip, entry.phones if with_phones else ()):
                person.phones += (phones := phones_in(cell))
                unusable += not phones
            person.name = _bare_name(person) if with_phones else person.name
            if person.name and (person.addresses or person.phones):
                people.append(person)
            elif entry.is_contact:
                skipped.append(entry.place)
            else:
                lacks = "address" if person.name else "name"
                raise InputError(f"{entry.place}: the {lacks} is missing.")
        if not people:
            raise InputError("it lists nobody with both a name and an address.")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if skipped:
        warnings.warn(
            f"{path}: left out {len(skipped)} contacts that lack a name or an address "
            f"(the first is at {skipped[0]}).",
            stacklevel=3,
        )
    return Listing(people, columns, len(skipped), unusable)


def _entries(found: formats.Found, chosen: Chosen, with_phones: bool) -> Read:
    if found.entries is not None:
        if any(chosen):
            raise InputError("it is no table, so it has no columns to choose.")
        return Read(found.entries, {})
    entries, columns = list[Entry](), {"left": list(found.left)}
    tables = [*found.tables, *(found.phone_tables if with_phones or not found.tables else ())]
    for place, table in enumerate(tables):
        # Unless the user says so, a list with no address at all is more likely the wrong file.
        read = read_table(table, chosen, bool(chosen.phones) or 0 < len(found.tables) <= place)
        entries += read.entries
        for use, headers in read.columns.items():
            columns[use] = list(dict.fromkeys(columns.get(use, []) + headers))
    return Read(entries, columns)


def _checked(entry: Entry) -> Listed:
    name, addresses = tidy(entry.name), [a for cell in entry.addresses for a in _addresses(cell)]
    faults = {
        f"the name is longer than {MOST_NAME} characters": len(name) > MOST_NAME,
        f"the address is longer than {MOST_ADDRESS} characters": any(
            len(address) > MOST_ADDRESS for address in addresses
        ),
        "it holds half of a character": re.search("[\ud800-\udfff]", name + "".join(addresses)),
    }
    for fault in filter(faults.get, faults):
        raise InputError(f"{entry.place}: {fault}.")
    if not all(map(_VALID.fullmatch, addresses)):
        raise InputError(f"{entry.place}: the address is malformed.")
    # Mail programs show a contact that has no name by its address.
    return Listed("" if name.lower() in addresses else name, addresses)


def _addresses(cell: str) -> list[str]:
    cell = re.sub(r"^(-+|n/?a|none|null)$", "", tidy(cell).lower())
    bracketed = re.findall(r"<([^<>]*)>", cell)
    parts = bracketed if len(bracketed) >= cell.count("@") > 0 else re.split(r":::|[\s,;|]", cell)
    # Excel marks text with a leading apostrophe.
    return [part.strip("<>' ").removeprefix("mailto:") for part in parts if part.strip("' ")]


def _bare_name(person: Listed) -> str:
    """Without their data, as in "Ida (ida@…)". A question that holds its answer tests nothing."""
    name = person.name
    for address in person.addresses:
        name = re.sub(re.escape(address), "", name, flags=re.I) if "@" in name else name
    name = ANY_NUMBER.sub("", name) if person.phones else name
    return name if name == person.name else tidy(re.sub(r"[(<\[]\W*[)>\]]", "", name)).strip(" ,-")
