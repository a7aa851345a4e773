"""A user's own text: text files, records or mail, alone or in a folder."""

import csv
import gzip
import io
import json
import mailbox
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from .mail import is_mail, is_mbox, mail_text
from .records import Turn, chat_of, text_of
from .text import read_text

MOST_BYTES = 1_000_000_000
_TOO_LARGE = f"over the limit of {MOST_BYTES // 10**9} GB"


class Document(NamedTuple):
    text: str
    chat: list[Turn]  # empty unless it is a conversation


def read_corpus(path: str | Path) -> list[str]:
    return [document.text for document in read_documents(path)]


def read_documents(path: str | Path) -> list[Document]:
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"There is no corpus at {root}.")
    files = list(_files(root))
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise InputError(f"{root} is {_TOO_LARGE}. Give a sample.")
    documents, size = list[Document](), 0
    for file in files:
        try:
            for record in _records(file):
                text = _clean(text_of(record))
                if (size := size + len(text)) > MOST_BYTES:
                    raise InputError(f"with it, the corpus unpacks to {_TOO_LARGE}")
                chat = [turn | {"content": _clean(turn["content"])} for turn in chat_of(record)]
                documents += [Document(text, chat)] if text.strip() else []
        except RecursionError:
            raise InputError(f"Cannot read {file}: it is nested too deeply.") from None
        # ValueError: damaged Parquet.
        except (InputError, OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot read {file}: {cause}.") from None
    if not documents:
        raise InputError(f"The corpus {root} holds no text.")
    return documents


def _clean(text: str) -> str:
    """JSON can hold half of an emoji, which no tokenizer takes."""
    return re.sub("[\ud800-\udfff]", "\ufffd", re.sub(r"\r\n?", "\n", text))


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


def _records(file: Path) -> Iterable[Any]:
    packed = file.suffix.lower() == ".gz"
    suffix = Path(file.stem if packed else file.name).suffix.lower()
    raw = _unpacked(file) if packed else file.read_bytes()
    if raw.startswith(b"PAR1") and suffix not in (".txt", ".csv", ".tsv"):
        return _parquet(raw)
    in_maildir = _is_maildir(file.parent.parent) and file.parent.name in ("cur", "new")
    if suffix == ".eml" or in_maildir:
        return [mail_text(raw)]
    if is_mbox(raw) or suffix == ".mbox" and raw.lstrip().startswith(b"From "):
        if packed:
            raise InputError("it is a compressed mbox. Unpack it first")
        with closing(mailbox.mbox(file, create=False)) as box:
            return [mail_text(box.get_bytes(key)) for key in box.iterkeys()]
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_records(read_text(raw))
    if suffix in (".csv", ".tsv"):
        return _csv_records(read_text(raw))
    is_one_mail = suffix not in (".txt", ".text", ".md", ".log") and is_mail(raw)
    return [mail_text(raw) if is_one_mail else read_text(raw)]


def _unpacked(file: Path) -> bytes:
    with gzip.open(file) as opened, io.BytesIO() as raw:
        for piece in iter(partial(opened.read, 2**20), b""):
            if raw.tell() + raw.write(piece) > MOST_BYTES:
                raise InputError(f"it unpacks to {_TOO_LARGE}")
        return raw.getvalue()


def _parquet(raw: bytes) -> Iterator[Any]:
    from pyarrow import parquet  # slow to import

    for batch in parquet.ParquetFile(io.BytesIO(raw)).iter_batches(batch_size=256):
        yield from batch.to_pylist()


def _csv_records(text: str) -> list[Any]:
    delimiter = max(",\t;", key=text.partition("\n")[0].count)
    limit = csv.field_size_limit(MOST_BYTES)
    try:
        return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))
    finally:
        csv.field_size_limit(limit)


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
