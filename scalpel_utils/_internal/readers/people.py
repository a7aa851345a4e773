"""Lists of people, as users save them. Errors name a place in the file, and quote nobody."""

import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from ...addresses import Person
from ..base.errors import InputError
from . import people_formats as formats
from .people_formats import Entry, Row

MOST_NAME, MOST_ADDRESS = 300, 254  # characters

_VALID = re.compile(r"[^\s@<>()\[\],;:\"\\]+@(?:[^\W_][\w-]*\.)+[^\W\d_][\w-]+")
# Headers are compared in lower case, with only their letters and digits.
_ADDRESS_HEADER = re.compile(
    r"(primary|secondary|main|work|home|business|personal|private|other|alternate|alternative"
    r"|additional|contact|user|adresse)?(e?mails?|courriel|correo(electronico)?)\d*"
    r"(address(es)?|adresse|adres|value|id)?\d*(work|home|other)?"
)
_FULL_NAME = ("fullname", "displayname", "name", "contactname", "person", "nom", "nombre", "naam")
_NAME_PARTS = (
    ("firstname", "givenname", "first", "forename", "vorname", "prenom", "voornaam"),
    ("middlename",),
    ("lastname", "familyname", "surname", "last", "nachname", "apellidos", "achternaam"),
)


def read_people(path: str | Path) -> list[Person]:
    """A Person for each name and address, in the file's order. Addresses are in lower case.

    Someone with several addresses appears once for each. docs/own-model.md lists the formats.
    """
    path = Path(path).expanduser()
    try:
        found = formats.read(path)
        entries = found.entries or [e for rows in found.tables for e in _entries(rows)]
        people, skipped = _people(entries)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if skipped:
        warnings.warn(
            f"{path}: left out {len(skipped)} contacts that lack a name or an address "
            f"(the first is at {skipped[0]}).",
            stacklevel=2,
        )
    return people


def _people(entries: list[Entry]) -> tuple[list[Person], list[str]]:
    people, skipped = dict[tuple[str, str], Person](), []
    for place, name, cells, is_contact in entries:
        name, addresses = _tidy(name), [a for cell in cells for a in _addresses(cell)]
        if len(name) > MOST_NAME:
            raise InputError(f"{place}: the name is longer than {MOST_NAME} characters.")
        if any(len(address) > MOST_ADDRESS for address in addresses):
            raise InputError(f"{place}: the address is longer than {MOST_ADDRESS} characters.")
        if not all(map(_VALID.fullmatch, addresses)):
            raise InputError(f"{place}: the address is malformed.")
        if name.lower() in addresses:  # how mail programs show a contact with no name
            name = ""
        if name and addresses:
            for address in addresses:
                people.setdefault((name.casefold(), address), Person(name, address))
        elif is_contact:
            skipped.append(place)
        else:
            raise InputError(f"{place}: the {'address' if name else 'name'} is missing.")
    if not people:
        raise InputError("it lists nobody with both a name and an address.")
    return list(people.values()), skipped


def _entries(table: list[Row]) -> Iterator[Entry]:
    rows = [Row(row.place, [_tidy(cell) for cell in row.cells]) for row in table]
    rows = [row for row in rows if any(row.cells)]
    if not rows:
        return
    first = next((i for i, row in enumerate(rows) if any("@" in c for c in row.cells)), len(rows))
    headers = [i for i, row in enumerate(rows[:50]) if _is_header(row.cells)]
    if headers and (headers[0] < first or _address_columns(rows[headers[0]].cells)):
        start = next((i for i in headers if _address_columns(rows[i].cells)), headers[0])
        header, rows = rows[start].cells, rows[start + 1 :]
        rows = [row for row in rows if row.cells != header]  # two lists, joined
        names, addresses = _name_columns(header), _address_columns(header)
        addresses = addresses or _guess_address_column(rows, header)
        if not names:
            raise InputError(f"no name column was found. The columns are {_listed(header)}.")
    else:
        header, addresses = [], _guess_address_column(rows, [])
        if re.fullmatch(r"[^\W\d]*([ -][^\W\d]+)*", _cell(rows[0], addresses[0])) and first == 1:
            rows = rows[1:]  # a header in words that we do not know
        names = [_guess_name_columns(rows, addresses[0])]
    # A mail program's export has many columns, and contacts with only a telephone.
    is_export = len(header) > 8
    for row in rows:
        if header and any(row.cells[len(header) :]):
            raise InputError(f"{row.place}: more fields than the header. Quote names with commas.")
        spellings = (" ".join(filter(None, (_cell(row, i) for i in parts))) for parts in names)
        name = next(filter(None, spellings), "")
        yield Entry(row.place, name, [_cell(row, i) for i in addresses], is_export)


def _is_header(cells: list[str]) -> bool:
    known = _name_columns(cells) or _address_columns(cells)
    return bool(known) and sum(map(bool, cells)) > 1 and not any("@" in cell for cell in cells)


def _address_columns(header: list[str]) -> list[int]:
    return [i for i, cell in enumerate(header) if _ADDRESS_HEADER.fullmatch(_key(cell))]


def _name_columns(header: list[str]) -> list[list[int]]:
    """Ways to put a name together, best first."""
    keys = list(map(_key, header))
    whole = [[keys.index(key)] for key in _FULL_NAME if key in keys]
    given, middle, family = ([i for i, k in enumerate(keys) if k in part] for part in _NAME_PARTS)
    if given and not family and whole:  # beside "Vorname" or "Prénom", "Name" is the family name
        return whole if keys[given[0]] == "firstname" else [given[:1] + whole[-1]]
    parts = given[:1] + middle + family[:1]
    if parts:
        return [*whole, parts]
    ending = [[i] for i, key in enumerate(keys) if key.endswith("name")]  # "Employee name"
    return whole or (ending if len(ending) == 1 else [])


def _guess_address_column(rows: list[Row], header: list[str]) -> list[int]:
    columns = sorted({i for row in rows for i, cell in enumerate(row.cells) if "@" in cell})
    if len(columns) == 1:
        return columns
    if columns:
        raise InputError('several columns hold addresses. Head the right one "email".')
    # With no header, the first row may be a person, so it is not quoted.
    known = f"The columns are {_listed(header)}" if header else "No field holds an @"
    raise InputError(f"no address column was found. {known}.")


def _guess_name_columns(rows: list[Row], address: int) -> list[int]:
    columns = {i for row in rows for i, cell in enumerate(row.cells) if re.search(r"[^\W\d]", cell)}
    others = sorted(columns - {address})
    if len(others) != 1:
        raise InputError('cannot tell which column holds the names. Head it "name".')
    return others


def _addresses(cell: str) -> list[str]:
    cell = _tidy(cell).lower()
    bracketed = re.findall(r"<([^<>]*)>", cell)
    parts = bracketed if len(bracketed) >= cell.count("@") > 0 else re.split(r":::|[\s,;|]", cell)
    return [part.strip("<> ").removeprefix("mailto:") for part in parts if part.strip()]


def _tidy(text: str) -> str:
    visible = re.sub("[\0\u200b\u200e\u200f\u2060\ufeff]", "", text)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def _key(header: str) -> str:
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKD", header[:80].lower()))


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _listed(header: list[str]) -> str:
    return ", ".join(repr(cell[:40]) for cell in header[:30] if cell)
