"""Replacing files without losing work: all of them or none, and only those that we wrote."""

import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from scalpel_utils.errors import InputError
from scalpel_utils.files import replacing

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


def move_in(staged: Path, out: Path) -> None:
    """Move every file under `staged` to the same place under `out`, as one step."""
    try:
        with ExitStack() as renames:
            # From another file system a move is a slow copy that can fail. So each file first goes
            # beside its place, under a hidden name, and only quick renames are left.
            for file in sorted(path for path in staged.rglob("*") if path.is_file()):
                target = out / file.relative_to(staged)
                if target.is_dir():
                    raise InputError(f"Cannot write {target}: it is a folder.")
                beside = renames.enter_context(replacing(target))
                shutil.move(file, beside, copy_function=shutil.copyfile)
            with uninterrupted():
                renames.close()
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal take effect when the block has ended."""
    caught: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread is interrupted
        for stop in _STOPS:
            handlers[stop] = signal.signal(stop, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        for number in caught:
            signal.raise_signal(number)


def refuse_unless_ours(path: Path, is_ours: Callable[[str], bool], command: str, flag: str) -> None:
    """`is_ours` is given the text of the file that would be replaced."""
    if not os.path.lexists(path):
        return
    try:
        text = path.read_text(encoding="utf-8")
        if not text or is_ours(text):
            return
    except (OSError, ValueError):
        pass
    raise InputError(
        f"{path} is not as `scalpel {command}` wrote it, so it is not replaced. "
        f"Move it, or give another {flag}."
    )


def is_as_published(text: str) -> bool:
    """Whether this is a notebook that we executed, and that no editor has saved since."""
    cells = json.loads(text)["cells"] if is_untouched(text) else [{"execution_count": None}]
    return all(cell.get("execution_count", True) for cell in cells)


def is_untouched(text: str) -> bool:
    """Jupyter adds its kernel's version when it saves, and Colab an id to each cell's metadata."""
    try:
        notebook = json.loads(text)
        is_saved = "version" in notebook["metadata"].get("language_info", {})
        return not (is_saved or any("id" in cell["metadata"] for cell in notebook["cells"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
