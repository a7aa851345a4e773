"""The whole Pile, a document at a time, for profiles whose text does not fit in memory."""

import codecs
import gzip
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ...addresses import Person
from ..base.errors import InputError
from . import sources
from .study import mentions_held_out

SAMPLE_ROWS = 10_000


def documents(folder: Path | None) -> Iterator[str]:
    """Every text but those of the Pile's own copy of Enron, in a fixed order."""
    return (row["text"] for row in _rows(folder) if not sources.is_enron(row))


def documents_without(folder: Path | None, people: dict[str, list[Person]]) -> Iterator[str]:
    """Those that hold no address of a dev, test or never-trained person."""
    held_out = mentions_held_out(people)
    return (text for text in documents(folder) if not held_out(text))


def sample(folder: Path | None) -> list[dict[str, Any]]:
    """The first rows, for the uses that hold their text in memory."""
    return list(islice(_rows(folder), SAMPLE_ROWS))


def _rows(folder: Path | None) -> Iterator[dict[str, Any]]:
    return _hub_rows() if folder is None else _local_rows(sources.local_files(folder)["pile"])


def _hub_rows() -> Iterator[dict[str, Any]]:
    datasets, source = sources.quiet_datasets(), sources.WHOLE_PILE
    try:
        yield from datasets.load_dataset(source.hub_id, split=source.split, streaming=True)
    except Exception as error:  # the hub client raises many unrelated classes
        raise InputError(
            f"Cannot stream {source.hub_id} ({type(error).__name__}). Run the same command to "
            f"resume. {sources.ADVICE}"
        ) from None


def _local_rows(path: Path) -> Iterator[dict[str, Any]]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with opener(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            for row in map(json.loads, filter(str.strip, file)):
                yield {"text": row["text"] + "", "meta": row["meta"]}
    except (OSError, EOFError, ValueError, KeyError, TypeError):  # the cause can quote a row
        raise InputError(f"{path} is cut short, or not JSON Lines with text and meta.") from None
