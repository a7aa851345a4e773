"""Mail as text: the headers that pair names with addresses, and what a reader would see."""

import re
from collections.abc import Iterator
from email import message_from_bytes, policy
from typing import Any

from bs4 import BeautifulSoup

from .text import decode

_BLOCK = re.compile(r"(?i)</?(p|div|br|tr|td|th|li|blockquote|h[1-6])\b")


def is_mail(raw: bytes) -> bool:
    """Whether it opens with headers that a mail program wrote, and no person would type."""
    names = {name.lower() for name in message_from_bytes(raw[:16_000].partition(b"\n\n")[0])}
    return bool(names & {"message-id", "mime-version", "content-transfer-encoding"})


def is_mbox(raw: bytes) -> bool:
    first, _, rest = raw[:16_000].lstrip().partition(b"\n")
    is_dated = re.match(rb"From \S+ .*\d\d:\d\d", first) and re.match(rb"[\w-]+:", rest)
    return first.startswith(b"From ") and bool(is_dated or is_mail(rest))


def mail_text(raw: bytes) -> str:
    return _whole(message_from_bytes(raw))  # the default policy, which lets bad headers pass


def _whole(message: Any) -> str:
    lines = []
    for name, value in message.raw_items():
        if name.lower() in ("from", "to", "cc", "subject"):
            value = decode(value.encode(errors="surrogateescape"))
            lines.append(f"{name}: {policy.default.header_fetch_parse('subject', value)}")
    return "\n".join([*lines, "", "\n".join(_shown(message))])


def _shown(part: Any) -> Iterator[str]:
    """Its text, with that of any mail that it forwards. Other attachments are left out."""
    kind = part.get_content_type()
    if part.is_multipart():
        children = part.get_payload()
        if kind == "message/rfc822":
            yield from map(_whole, children)
            return
        if kind == "multipart/alternative":  # plain text comes first
            yield from next(filter(any, (list(_shown(child)) for child in children)), [])
            return
        for child in children:
            yield from _shown(child)
    elif kind in ("text/plain", "text/html") and part.get_content_disposition() != "attachment":
        text = decode(part.get_payload(decode=True), part.get_content_charset())
        yield _without_markup(text) if kind == "text/html" else text


def _without_markup(html: str) -> str:
    html = re.sub(
        r"<(?=[^\s<>@=]{1,64}@)", "&lt;", _BLOCK.sub(r"\n\g<0>", html)
    )  # <ida@…> is no tag
    page = BeautifulSoup(f"<html>{html}", "html.parser")
    for tag in page.find_all("a", href=re.compile("^(mailto|tel):")):
        if str(tag["href"]).partition(":")[2] not in tag.text:
            tag.append(f" [{tag['href']}]")
    return re.sub(r"\n{3,}", "\n\n", page.get_text().replace("\xa0", " ")).strip()
