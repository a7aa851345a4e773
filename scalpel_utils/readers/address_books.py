"""Contacts from vCard and LDIF."""

import io
import logging
import quopri
import re
from collections.abc import Iterator

from ldif import LDIFParser
from vobject.base import getLogicalLines

from ..errors import InputError
from .people_tables import Entry
from .text import decode

logging.getLogger("ldif").disabled = True  # its warnings quote people's names

_LDIF_PHONES = ("telephonenumber", "mobile", "homephone")


def vcards(text: str) -> Iterator[Entry]:
    """vobject gives the lines. Its stricter readers stop at labels that phones really write."""
    for number, card in enumerate(re.split(r"(?im)^[ \t]*begin:vcard", text)[1:], start=1):
        fields: dict[str, list[str]] = {"fn": [], "n": [], "email": [], "tel": []}
        # Some phones both fold a quoted-printable line and end it with a soft break.
        for line, _ in getLogicalLines(io.StringIO(re.sub(r"=\n[ \t](?==)", "", card))):
            if found := re.match(r"(?is)(?:[\w-]+\.)?(fn|n|email|tel)(;[^:]*)?:(.*)", line):
                fields[found[1].lower()].append(_value(found[2] or "", found[3]))
        family, given, middle, *_ = [*re.split(r"(?<!\\);", "".join(fields["n"][:1])), "", ""]
        name = re.sub(
            r"\\([,;\\])", r"\1", "".join(fields["fn"][:1]) or f"{given} {middle} {family}"
        )
        yield Entry(f"card {number}", name, fields["email"], True, fields["tel"])


def _value(parameters: str, value: str) -> str:
    if not re.search(r"(?i)[;=]quoted-printable(;|$)", parameters):
        return value
    charset = re.search(r"(?i)charset=([\w-]+)", parameters)
    return decode(quopri.decodestring(value.encode()), charset[1] if charset else None)


def ldif(text: str) -> Iterator[Entry]:
    unfolded = text.replace("\n ", "").strip()  # the library's unfolding is quadratic in a photo
    unfolded = re.sub(r"(?m)^-$", "#", unfolded)  # between the changes of one record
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
