"""Digests of the code and data behind a run's numbers, by which stale results are found."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...kinds import KINDS
from ..base.fingerprint import digest, fingerprint
from ..base.folders import NOTEBOOKS, PACKAGE
from ..base.settings import Settings
from ..base.substance import substance
from ..data import sources
from ..data.material import fictional_material

# What only shows, stores or launches, or serves a user's own files. Any other module counts.
_MAKES_NO_NUMBER = {
    "": "__main__ attack_figures cases display figures reuse views",
    "_internal/base": "artifacts bytecode checkpoint errors files fingerprint folders progress "
    "released_keys store substance",
    "_internal/workspace": "catch_up former_names own planted",
}
_WINGS_WITH_NO_NUMBER = ("audit", "command", "defend", "export", "readers")


def code_digests(notebook: str, checkout: Path | None = None) -> dict[str, str]:
    """Of the package and of one notebook: this installation's, or another checkout's."""
    package = checkout / "scalpel_utils" if checkout else PACKAGE
    source = (checkout / "notebooks" if checkout else NOTEBOOKS) / f"{notebook}.ipynb"
    modules = module_digests(package).items()
    return {"package": digest(map(repr, modules)), "cells": notebook_digest(source)}


def stale_notebooks(record: dict[str, Any], checkout: Path | None = None) -> list[str]:
    """Those of a run.json that neither ran on this code, nor were shown to be unmoved by it."""
    stale = []
    for name, entry in record["notebooks"].items():
        now = code_digests(name, checkout).items()
        if not any(now <= entry.get(key, {}).items() for key in ("digests", "same_on_smoke")):
            stale.append(name)
    return stale


def module_digests(package: Path) -> dict[str, str]:
    found = {}
    for path in package.rglob("*.py"):
        place = path.relative_to(package)
        folder = "/".join(place.parts[:-1])
        left_out = ["__init__", *_MAKES_NO_NUMBER.get(folder, "").split()]
        is_stray = any(part.startswith(".") for part in place.parts)  # an editor's backup
        if not (is_stray or path.stem in left_out or path.parent.name in _WINGS_WITH_NO_NUMBER):
            found[place.as_posix()] = substance(path.read_text(encoding="utf-8"))
    return dict(sorted(found.items()))


def notebook_digest(path: Path) -> str:
    """Of its code cells. A source notebook and its executed copy have the same one."""
    return digest(map(cell_digest, code_cells(json.loads(path.read_bytes())["cells"])))


def code_cells(cells: Iterable[Any]) -> list[Any]:
    return [
        cell
        for cell in cells
        if cell["cell_type"] == "code"
        and "injected-parameters" not in cell["metadata"].get("tags", [])
    ]


def cell_digest(cell: Any) -> str:
    source = "".join(cell["source"])
    try:
        return substance(source)
    except SyntaxError:  # IPython's own syntax, such as %time, counts letter for letter
        return digest([source])


def source_digests(settings: Settings, data_dir: Path | None) -> dict[str, str]:
    """What can be checked without a model: the generated material, or the files of `--data`."""
    if settings.data.source == "fictional" and not settings.given.people:
        material = fictional_material(settings.data, {}, settings.seed, KINDS[settings.kind])
        return {"generated": fingerprint(material)}
    return sources.identify(data_dir, settings.data.source) if data_dir else {}
