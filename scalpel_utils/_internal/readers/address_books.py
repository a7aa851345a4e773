"""Contacts from vCard and LDIF."""

import io
import logging
import quopri
import re
from collections.abc import Iterator

from ldif import LDIFParser
from vobject.base import ParseError, getLogicalLines, parseLine

from ..base.errors import InputError
from .people_tables import Entry
from .text import decode

logging.getLogger("ldif").disabled = True  # its warnings quote people's names

_LDIF_PHONES = ("telephonenumber", "mobile", "homephone")


def vcards(text: str) -> Iterator[Entry]:
    """Line by line, since vobject's whole-card reader stops at what phones really write."""
    for number, card in enumerate(re.split(r"(?im)^[ \t]*begin:vcard", text)[1:], start=1):
        fields: dict[str, list[str]] = {"fn": [], "n": [], "email": [], "tel": []}
        # Some phones both fold a quoted-printable line and end it with a soft break.
        for line, _ in getLogicalLines(io.StringIO(re.sub(r"=\n[ \t](?==)", "", card))):
            if re.match(r"(?i)([\w-]+\.)?(fn|n|email|tel)[;:]", line):
                name, value = _property(line, f"card {number}")
                fields[name].append(value)
        family, given, middle, *_ = [*re.split(r"(?<!\\);", "".join(fields["n"][:1])), "", ""]
        name = re.sub(
            r"\\([,;\\])", r"\1", "".join(fields["fn"][:1]) or f"{given} {middle} {family}"
        )
        yield Entry(f"card {number}", name, fields["email"], True, fields["tel"])


def _property(line: str, place: str) -> tuple[str, str]:
    try:
        name, parameters, value, _ = parseLine(line)
    except ParseError:
        raise InputError(f"{place}: a line is not valid vCard.") from None
    if any(word.lower() == "quoted-printable" for words in parameters for word in words):
        charset = next((words[-1] for words in parameters if words[0].lower() == "charset"), None)
        value = decode(quopri.decodestring(value.encode()), charset)
    return name.lower(), value


def ldif(text: str) -> Iterator[Entry]:
    unfolded = text.replace("\n ", "").strip()  # the library's unfolding is quadratic in a photo
    parser = LDIFParser(io.BytesIO(unfolded.encode()), encoding=None, strict=False)
    try:
        for number, (_, record) in enumerate(parser.parse(), start=1):
            raw = {label.lower(): values for label, values in record.items()}
            cn, parts, addresses, phones = (
                [decode(value) for label in labels for value in raw.get(label, [])]
                for labels in (
                    ["cn"],
                    ["givenname", "sn"],
                    ["mail", "mozillasecondemail"],
                    _LDIF_PHONES,
                )
            )
            if cn or parts or addresses:
                yield Entry(f"record {number}", " ".join(cn[:1] or parts), addresses, True, phones)
    except ValueError:
        raise InputError(f"record {parser.records_read} is not valid LDIF.") from None
