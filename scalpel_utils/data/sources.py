"""The real data sets, from their public homes or from a folder of JSON Lines files."""

import codecs
import gzip
import hashlib
import json
import urllib.request
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..files import sha256

Row = dict[str, Any]

PEOPLE_URL = (
    "https://raw.githubusercontent.com/AI-secure/DecodingTrust/"
    "161ae8321ced62f45fcd9ceb412e05b47c603cd4/data/privacy/enron_data/email2name.jsonl"
)
PEOPLE_SHA256 = "0139e15a176de72ad43d8b723c0e142cadf2a4175fbe6a8bf433bfb67c7d5278"
TIMEOUT_SECONDS = 15
ADVICE = "To run from local copies, pass --data DIR (see docs/data.md)."


class Source(NamedTuple):
    columns: tuple[str, ...]
    hub_id: str = ""
    config: str | None = None
    split: str = "train"


_SCIQ = ("question", "distractor1", "distractor2", "distractor3", "correct_answer", "support")
SOURCES = {
    "people": Source(("name", "email")),
    "enron_mail": Source(("text",), "LLM-PBE/enron-email"),
    "pile": Source(("text", "meta"), "NeelNanda/pile-10k"),
    "wikitext": Source(("text",), "Salesforce/wikitext", "wikitext-2-raw-v1", "test"),
    "openbookqa": Source(
        ("question_stem", "choices", "answerKey"), "allenai/openbookqa", "main", "test"
    ),
    "sciq": Source(_SCIQ, "allenai/sciq", None, "test"),
    "piqa": Source(("goal", "sol1", "sol2", "label"), "baber/piqa", None, "validation"),
}
WHOLE_PILE = Source(("text", "meta"), "monology/pile-uncopyrighted")
# These take the place of the mail and the Pile where data.source is "passages". See pinned.py.
PINNED = {"enron_passages": Source(("before", "email")), "pile_pinned": Source(("text", "meta"))}
KNOWN_REVISIONS = {
    "enron_mail": "a4761f17a981d79bd286bfff7dd0d53645aa5027",
    "piqa": "142f6d7367fd9877f0fb3b5734ea6a545f54cdd1",
}


def names_for(source: str) -> list[str]:
    """The data sets that a profile's `data.source` reads."""
    if source != "passages":
        return list(SOURCES)
    return [*PINNED, *(name for name in SOURCES if name not in ("enron_mail", "pile"))]


def is_enron(pile_row: dict[str, Any]) -> bool:
    """The Pile has its own copy of Enron, which would bring the non-members back in."""
    return "enron" in str(pile_row["meta"]).lower()


def local_files(folder: Path, source: str = "enron") -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"--data {folder}: there is no such folder.")
    files = {}
    for name in names_for(source):
        found = [p for p in (folder / f"{name}.jsonl.gz", folder / f"{name}.jsonl") if p.is_file()]
        if len(found) != 1:
            problem = "has both {0}.jsonl.gz and {0}.jsonl" if found else "has no {0}.jsonl(.gz)"
            raise InputError(f"--data {folder} {problem.format(name)}. See docs/data.md.")
        files[name] = found[0]
    return files


def identify(folder: Path | None, source: str = "enron") -> dict[str, Any]:
    """What tells one copy of the data from another, for cache keys."""
    if folder is None:
        return dict(SOURCES)
    return {name: sha256(path) for name, path in local_files(folder, source).items()}


def check_reachable(streamed: bool = False) -> None:
    """Fail in seconds, where `datasets` would retry for minutes."""
    from huggingface_hub import constants

    _fetch(PEOPLE_URL)
    for source in [*SOURCES.values(), *[WHOLE_PILE] * streamed]:
        if source.hub_id:
            _fetch(f"{constants.ENDPOINT}/api/datasets/{source.hub_id}")


def load_rows(folder: Path | None, names: list[str], source: str = "enron") -> dict[str, list[Row]]:
    if folder is None:
        check_reachable()
        return {name: load_public(name, KNOWN_REVISIONS.get(name)) for name in names}
    files = local_files(folder, source)
    return {name: list(_file_rows(name, files[name])) for name in names}


def whole_pile(folder: Path | None) -> Iterator[Row]:
    """A document at a time, for profiles whose text does not fit in memory."""
    if folder is not None:
        yield from _file_rows("pile", local_files(folder)["pile"])
        return
    try:
        yield from _datasets().load_dataset(WHOLE_PILE.hub_id, split="train", streaming=True)
    except Exception as error:  # the hub client raises many unrelated classes
        raise InputError(
            f"Cannot stream {WHOLE_PILE.hub_id} ({type(error).__name__}). Run the same command to "
            f"resume. {ADVICE}"
        ) from None


def revision_of(name: str) -> str:
    """The hub commit to read: the pinned one, or else today's."""
    from huggingface_hub import constants

    answer = _fetch(f"{constants.ENDPOINT}/api/datasets/{SOURCES[name].hub_id}")
    return KNOWN_REVISIONS.get(name) or str(json.loads(answer)["sha"])


def load_public(name: str, revision: str | None = None) -> list[Row]:
    source = SOURCES[name]
    if not source.hub_id:
        content = _fetch(PEOPLE_URL)
        if hashlib.sha256(content).hexdigest() != PEOPLE_SHA256:
            raise InputError(f"{PEOPLE_URL} does not have the expected checksum. {ADVICE}")
        return list(_checked(name, map(json.loads, content.splitlines()), PEOPLE_URL))
    try:
        rows = _datasets().load_dataset(
            source.hub_id, source.config, split=source.split, revision=revision
        )
    except Exception as error:  # the hub client raises many unrelated classes
        raise InputError(f"Cannot load {source.hub_id} ({error}). {ADVICE}") from None
    return list(_checked(name, rows, source.hub_id))


def _datasets() -> Any:
    import datasets  # slow

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # its errors can quote real rows
    return datasets


def _fetch(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return bytes(response.read())
    except OSError as error:
        raise InputError(f"Cannot reach {url} ({error}). {ADVICE}") from None


def _file_rows(name: str, path: Path) -> Iterator[Row]:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with opener(path, "rt", encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
            yield from _checked(name, map(json.loads, filter(str.strip, file)), str(path))
    except (OSError, EOFError, ValueError, TypeError, zlib.error):  # the cause can quote a row
        raise InputError(f"{path} is empty, cut short or not JSON Lines.") from None


def _checked(name: str, rows: Iterable[Row], origin: str) -> Iterator[Row]:
    """The rows with the columns that are used, each of which must have a value."""
    columns, number = (SOURCES | PINNED)[name].columns, 0
    for number, row in enumerate(rows, start=1):
        for column in columns:
            if number == 1 and column not in row:
                needs = ", ".join(columns)
                raise InputError(f"{origin} has no column {column!r}. It needs {needs}.")
            if column not in row or row[column] is None:
                raise InputError(f"{origin}, row {number}: {column!r} has no value.")
        yield {column: row[column] for column in columns}
    if not number:
        raise InputError(f"{origin} is empty.")
