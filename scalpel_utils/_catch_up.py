"""What to tell a reader whose notebook lacks an earlier one's work: the command, and its cost."""

import json
import os
import shlex
import sys
from pathlib import Path

from ._progress import UNDER_RUNNER

# Each published profile's minutes by notebook. scripts/update_docs.py makes it.
MINUTES = Path(__file__).with_name("minutes.json")


def advice(notebook: str, profile: str, folders: dict[str, str | Path | None]) -> str:
    """`folders` maps each of the command's flags to what the reader gave for it."""
    numbers = [f"{number:02}" for number in range(int(notebook) + 1)]
    only = ["--only", ",".join(numbers)]
    if UNDER_RUNNER in os.environ:
        return f"Notebook {notebook} makes it: run this command with {' '.join(only)} first."
    words = [sys.executable, "-m", "scalpel_utils", "run", str(profile), *only]
    for flag, folder in folders.items():
        words += [flag, str(Path(folder).expanduser().resolve())] if folder else []
    minutes = json.loads(MINUTES.read_text()).get(profile, {})
    cost = "It prints an estimate of its time. Without --only it prepares every notebook."
    if minutes.keys() >= set(numbers):
        cost = (
            f"From nothing, that took {sum(minutes[n] for n in numbers):.0f} minutes on two CPU "
            f"cores. Without --only it prepares every notebook, in {sum(minutes.values()):.0f}."
        )
    return (
        f"Notebook {notebook} makes it. Run this in a terminal, or in a cell after a `!`:\n"
        f"    {shlex.join(words)}\n{cost}"
    )
