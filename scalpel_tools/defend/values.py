"""Addresses and phone numbers in a text, and made-up ones that resemble a list's."""

import random
import re
from collections.abc import Iterator, Sequence

from scalpel_utils.data.fictional import FIRST_HALF, invent_name
from scalpel_utils.errors import InputError
from scalpel_utils.kinds import EMAIL, PHONE, Kind
from scalpel_utils.matching import national_digits
from scalpel_utils.method.selective_defence import Value
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.phones import ANY_NUMBER, is_like_a_phone, phones_in
from scalpel_utils.readers.text import ANY_ADDRESS

_ENDINGS = ("com", "com", "org", "net", "de", "co.uk", "example")
_NUMBERS = ("000-000-0000", "(000) 000-0000", "+44 00 0000 0000", "000 000 0000")


def data_of(person: Listed) -> dict[str, list[str]]:
    by_kind = {EMAIL.name: person.addresses, PHONE.name: person.phones}
    return {kind: values for kind, values in by_kind.items() if values}


def kind_of(value: str) -> Kind:
    return EMAIL if "@" in value else PHONE


def key_of(value: str) -> str:
    return value.lower() if kind_of(value) is EMAIL else national_digits(value)


def allowed_values(values: list[str], people: list[Listed]) -> list[str]:
    listed = {key_of(value) for p in people for value in p.addresses + p.phones}
    kinds = Values(people).kinds
    for number, value in enumerate(values := [value.strip() for value in values], start=1):
        if not (ANY_ADDRESS.fullmatch(value) or ANY_NUMBER.fullmatch(value) and key_of(value)):
            raise InputError(f"--allow number {number} is not one address or phone number.")
        if key_of(value) in listed:
            raise InputError(f"--allow number {number} is also on the list. Leave one of them out.")
        if kind_of(value).name not in kinds:
            raise InputError(
                f"--allow number {number} is of a kind that the list does not hold, and so is not "
                "hidden. Leave it out."
            )
    return list({key_of(value): value for value in values}.values())


class Values:
    """The kinds of data that a list holds. Other kinds pass for ordinary text."""

    def __init__(self, people: list[Listed], allow: Sequence[str] = ()) -> None:
        self.kinds = list(dict.fromkeys(kind for person in people for kind in data_of(person)))
        self._phones = {key_of(phone) for person in people for phone in person.phones}
        self._phones |= set(map(key_of, allow))  # these count in any form, even as bare digits

    def within(self, text: str) -> list[Value]:
        addresses = [*ANY_ADDRESS.finditer(text)] if "@" in text else []
        rest = ANY_ADDRESS.sub(lambda found: "@" * len(found[0]), text) if addresses else text
        matches = {EMAIL.name: addresses, PHONE.name: [*self._numbers(rest)]}
        values = []
        for kind in self.kinds:
            for match in matches[kind]:
                # A bracket that the number does not close is not part of it.
                is_unclosed = match[0].startswith("(") and ")" not in match[0]
                start = match.start() + 1 if is_unclosed else match.start()
                values.append(Value(kind, key_of(match[0]), start, match.end()))
        return sorted(values, key=lambda value: value.start)

    def _numbers(self, text: str) -> Iterator[re.Match[str]]:
        """Digits on either side of a space may be two numbers, so each shorter reading is tried."""
        start = 0
        while run := ANY_NUMBER.search(text, start):
            spaces = [place for place in range(*run.span()) if text[place] == " "]
            ends = (run.end(), *reversed(spaces))
            readings = filter(None, (ANY_NUMBER.match(text, run.start(), end) for end in ends))
            if found := next((x for x in readings if self._is_phone(x[0])), None):
                yield found
            start = found.end() if found else [*spaces, run.end()][0]

    def _is_phone(self, number: str) -> bool:
        if number.lstrip("(") == PHONE.placeholder:  # zeros alone are no number
            return True
        is_just_one = [*map(key_of, phones_in(number))] == [key_of(number)]
        return key_of(number) in self._phones or is_just_one and is_like_a_phone(number)


def made_up(like: list[Listed], rng: random.Random) -> Listed:
    """With an address and a number, as often as not in the forms of these people's."""
    name, model = invent_name(rng), rng.choice(like)
    domain = f"{rng.choice(FIRST_HALF).lower()}.{rng.choice(_ENDINGS)}"
    domain = rng.choice([domain, *(EMAIL.split(each)[1] for each in model.addresses[:1])])
    form = rng.choice([rng.choice(_NUMBERS), *model.phones[:1]])
    phone = re.sub(r"(^\+\d+\b|^0(?=[1-9]))|\d", lambda x: x[1] or str(rng.randint(1, 9)), form)
    return Listed(name, [f"{EMAIL.split(EMAIL.invent(name, rng))[0]}@{domain}"], [phone])
