"""Phone numbers, as lists and texts write them."""

import re

from ..matching import national_digits

ANY_NUMBER = re.compile(r"(?<!\d)\+?\(?\d(?:[ ().\u2010-\u2015/-]{0,3}\d){6,16}(?!\d)")
_RUN = re.compile(r"\+?\(?\d[\d ().\u2010-\u2015/-]*")
# Where one number may end, and another or an extension begin.
_BREAK = re.compile(r"(?=/| - | \()|(?<=[.-]\d{4})(?= )|(?<=\d{7})(?= )")


def phones_in(cell: str) -> list[str]:
    """The whole numbers of a list's cell, without their extensions."""
    # A spreadsheet makes a float of a number, and in 4.15555E+09 its last digits are lost.
    cell = re.sub(r"^(\d+)\.0$", r"\1", re.sub(r"(?i)^\d\.\d+e\+\d+$", "", cell))
    found = []
    for run in _RUN.findall(cell):
        found.append("")
        for piece in _BREAK.split(run):
            so_far = len(_digits(found[-1]))
            if so_far >= 10 or min(so_far, len(_digits(piece))) >= 7 or len(found[-1]) > 60:
                found.append("")
            found[-1] += piece
    return [number.strip(" /.-").rstrip("( ") for number in found if national_digits(number)]


def is_like_a_phone(cell: str) -> bool:
    """And not like a date, or a short row number."""
    found = ANY_NUMBER.search(re.sub(r"\b\d{1,4}[./-]\d\d?[./-]\d{1,4}\b(?![./-])", "", cell[:200]))
    return bool(found and not re.fullmatch(r"\d{,8}|\d+\.\d+", found[0]))


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)
