"""A user's own text: text files, JSON Lines, CSV, mbox, or a maildir, alone or in a folder."""

import csv
import gzip
import io
import json
import mailbox
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from email import message_from_bytes, policy
from pathlib import Path
from typing import Any

from ..base.errors import InputError
from ..base.files import read_text

MOST_BYTES = 1_000_000_000
_TEXT_FIELDS = (
    *("text", "body", "content", "message", "messages"),
    *("prompt", "completion", "response", "instruction", "input", "output"),
)


def read_corpus(path: str | Path) -> list[str]:
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"There is no corpus at {root}.")
    files = list(_files(root))
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise InputError(f"{root} is over the limit of {MOST_BYTES // 10**9} GB. Give a sample.")
    texts: list[str] = []
    for file in files:
        try:
            texts += filter(str.strip, _texts(file))
        except (InputError, OSError, EOFError, csv.Error) as error:
            raise InputError(f"Cannot read {file}: {str(error).rstrip('.')}.") from None
    if not texts:
        raise InputError(f"The corpus {root} holds no text.")
    return [re.sub(r"\r\n?", "\n", text) for text in texts]


def _is_maildir(folder: Path) -> bool:
    return (folder / "cur").is_dir() or ((folder / "new").is_dir() and (folder / "tmp").is_dir())


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if _is_maildir(path):  # its other files are indexes, and its dotted folders hold mail
            wanted = child.name in ("cur", "new") or _is_maildir(child)
        else:
            wanted = not child.name.startswith(".") and not (child.is_symlink() and child.is_dir())
        if wanted:
            yield from _files(child)


def _texts(file: Path) -> Iterable[str]:
    packed = file.suffix.lower() == ".gz"
    suffix = Path(file.stem if packed else file.name).suffix.lower()
    with gzip.open(file) if packed else file.open("rb") as opened:
        raw = opened.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise InputError(f"it unpacks to over {MOST_BYTES // 10**9} GB")
    if suffix == ".eml" or _is_maildir(file.parent.parent) and file.parent.name in ("cur", "new"):
        return [_mail(raw)]
    if re.match(rb"From \S+ .*\d\d:\d\d.*\r?\n[\w-]+:", raw):
        if packed:
            raise InputError("it is a compressed mbox. Unpack it first")
        with closing(mailbox.mbox(file, create=False)) as box:
            return [_mail(box.get_bytes(key)) for key in box.iterkeys()]
    text = read_text(raw)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return map(_text_of, _json_records(text))
    if suffix in (".csv", ".tsv"):
        delimiter = max(",\t;", key=text.partition("\n")[0].count)
        limit = csv.field_size_limit(MOST_BYTES)
        try:
            rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter)
            return list(map(_text_of, rows))
        finally:
            csv.field_size_limit(limit)
    return [text]


def _json_records(text: str) -> Iterator[Any]:
    with suppress(ValueError):
        whole = json.loads(text)
        yield from whole if isinstance(whole, list) else [whole]
        return
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError:
            raise InputError(f"line {number} is not valid JSON") from None


def _text_of(record: Any) -> str:
    if isinstance(record, list):  # a chat's messages
        return "\n".join(map(_text_of, record))
    if not isinstance(record, dict):
        return "" if record is None else str(record)
    fields = [value for key, value in record.items() if str(key).strip().lower() in _TEXT_FIELDS]
    if not fields:
        raise InputError(f"a record has no field named {', '.join(_TEXT_FIELDS)}")
    return _text_of(fields)


def _mail(raw: bytes) -> str:
    """The headers that pair names with addresses, and the body without attachments."""
    message: Any = message_from_bytes(raw, policy=policy.default)
    lines = []
    for name, value in message.raw_items():
        if name.lower() in ("from", "to", "cc", "subject"):
            value = read_text(value.encode(errors="surrogateescape"))
            lines.append(f"{name}: {policy.default.header_fetch_parse('subject', value)}")
    part = message.get_body(("plain", "html"))
    payload = part.get_payload(decode=True) if part is not None else b""
    try:
        body = payload.decode(payload and part.get_content_charset() or "utf-8")
    except (LookupError, UnicodeDecodeError):  # mail often misstates its encoding
        body = payload.decode("cp1252", errors="replace")
    return "\n".join([*lines, "", body])
