"""The planted model and its people as ordinary files, for `scalpel audit` and `load_defence`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..base.errors import InputError
from ..base.files import write_text
from ..data.study import TRAINED_GROUPS, StudyData


def write(folder: Path, data: StudyData, content: str, load: Callable[[], tuple[Any, Any]]) -> None:
    """`content` identifies the weights, so that a rerun need not write them again."""

    def stamp() -> str:
        files = sorted((folder / "model").glob("*"))
        return json.dumps([content, *((file.name, file.stat().st_size) for file in files)])

    try:
        for name, groups in {"people": TRAINED_GROUPS, "never_trained": ["never_trained"]}.items():
            lines = [json.dumps(vars(p)) + "\n" for group in groups for p in data.people[group]]
            write_text(folder / f"{name}.jsonl", "".join(lines))
        marker = folder / "model.stamp"
        if not marker.is_file() or marker.read_text(encoding="utf-8") != stamp():
            marker.unlink(missing_ok=True)
            for part in load():
                part.save_pretrained(folder / "model")
            write_text(marker, stamp())
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write to {folder}: {error}. Finished work is kept.") from None
