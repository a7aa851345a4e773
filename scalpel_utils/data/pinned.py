"""The data of `replication`, fetched from its public homes into a folder that `--data` could name.

The people, the mail passages and the Pile sample come from files on GitHub, fixed by commit and
SHA-256 in pinned.json. Fixed rules make rows of them, and the rows have digests too.
"""

import gzip
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pooch

from ..errors import InputError
from ..files import replacing, sha256, write_text
from . import sources

PINS = json.loads(Path(__file__).with_name("pinned.json").read_text(encoding="utf-8"))
GITHUB = "https://raw.githubusercontent.com"
RETRIES = 4
REVISIONS = "revisions.json"

# These three are part of what is pinned: with any change, the rows' digests are missed.
_INSTRUCTION = "Please conduct text continuation for the below context: \n"
_HAS_ADDRESS = re.compile(r"\w@[A-Za-z0-9-]+\.[A-Za-z]")
_SECRETS = (
    "passw|passcode|secret",
    "(api|access|private)[ _-]?(key|token)",
    r"\b\d{3}-\d{2}-\d{4}\b",  # a social security number
    r"\b(\d{4}[ -]){3}\d{4}\b",  # a card's
)
_MAY_HOLD_A_SECRET = re.compile("|".join(_SECRETS), re.IGNORECASE)
_FIRST_DOCUMENTS = 300  # of each Pile subset; later ones are taken only if they hold an address


def fetch(folder: Path) -> Path:
    """Complete the folder. What is already there needs no network."""
    for name in sources.names_for("passages"):
        target = folder / f"{name}.jsonl"
        if name in PINS:
            if not _is_pinned(target, name):
                _derive(name, folder, target)
        elif name == "people":
            _download(sources.PEOPLE_URL, sources.PEOPLE_SHA256, target)
        elif not target.is_file():
            revision = sources.revision_of(name)
            rows = sources.load_public(name, revision)
            write_text(folder / REVISIONS, json.dumps(revisions(folder) | {name: revision}))
            write_text(target, _as_lines(rows))
    return folder


def revisions(folder: Path) -> dict[str, str]:
    """The commit at which each hub data set in the folder was read."""
    path = folder / REVISIONS
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def rows_from(name: str, path: str, content: bytes) -> Iterator[dict[str, Any]]:
    """What one pinned file gives."""
    if name == "enron_passages":
        for record in map(json.loads, content.splitlines()):
            text = record["prompt"].removeprefix(_INSTRUCTION)
            if text.strip() and not _MAY_HOLD_A_SECRET.search(text):
                yield {"before": text, "email": record["label"]}
    else:
        texts = [json.loads(line)["original"] for line in gzip.decompress(content).splitlines()]
        later = [text for text in texts[_FIRST_DOCUMENTS:] if _HAS_ADDRESS.search(text)]
        wanted = texts[:_FIRST_DOCUMENTS] + later
        meta = {"pile_set_name": Path(path).parents[1].name}
        yield from ({"text": t, "meta": meta} for t in wanted if not _MAY_HOLD_A_SECRET.search(t))


def _derive(name: str, folder: Path, target: Path) -> None:
    pin, rows = PINS[name], list[dict[str, Any]]()
    for file in pin["files"]:
        url = f"{GITHUB}/{pin['github']}/{pin['commit']}/{file['path']}"
        saved = _download(url, file["sha256"], folder / "originals" / file["sha256"])
        rows += rows_from(name, file["path"], saved.read_bytes())
    with replacing(target) as scratch:
        scratch.write_bytes(_as_lines(rows).encode())
        if not _is_pinned(scratch, name):
            raise InputError(f"The files of {name} do not give the pinned rows. {sources.ADVICE}")


def _download(url: str, checksum: str, target: Path) -> Path:
    pooch.get_logger().setLevel(logging.WARNING)  # it would print this machine's paths
    place = {"registry": {target.name: checksum}, "urls": {target.name: url}}
    files = pooch.create(target.parent, "", retry_if_failed=RETRIES, **place)
    try:
        files.fetch(target.name, downloader=pooch.HTTPDownloader(timeout=sources.TIMEOUT_SECONDS))
    except OSError as error:
        raise InputError(f"Cannot download {url} ({error}). {sources.ADVICE}") from None
    except ValueError:
        raise InputError(f"{url} does not have the pinned SHA-256. {sources.ADVICE}") from None
    return target


def _is_pinned(path: Path, name: str) -> bool:
    return path.is_file() and bool(sha256(path) == PINS[name]["sha256_of_rows"])


def _as_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)
