"""Finding what release 5abd0e3 trained, whose keys did not follow the package's code.

Such a file is used only by code that is known to train the same weights. released_keys.toml lists
that code, and holds the text from which the release made its keys.
"""

import inspect
import textwrap
import tomllib
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from .bytecode import instructions
from .fingerprint import Walk, digest
from .substance import substance


def code_of(*things: Any) -> set[str]:
    """A line for each function and constant that these can reach: its name, and its substance."""
    walk = Walk()
    deque(walk.whole(things), maxlen=0)
    lines = {f"{name} {digest(Walk().value(v))[:12]}" for name, v in walk.constants.items()}
    for function in walk.functions:
        try:
            source = substance(textwrap.dedent(inspect.getsource(function.__code__)))
        except (OSError, SyntaxError):
            source = f"with no source, {digest([instructions(function.__code__)])}"
        lines.add(f"{function.__qualname__} {source}")
    return lines


def released_key(step: str, args: tuple[Any, ...]) -> str | None:
    """The key under which the release kept this step's result for these arguments."""
    if step not in _table()["steps"]:
        return None
    function = [_piece(text) for text in _table()["steps"][step].split()]
    return digest(piece for part in (["tuple[2]", *function], Walk().value(args)) for piece in part)


def unknown_code(function: Callable[..., Any], *things: Any) -> set[str]:
    return code_of(function, *things) - set(_table()["trains_as_released"])


def _piece(text: str) -> str:
    """`@name` is a function's instructions on this Python. Its source is compiled, never run."""
    if not text.startswith("@"):
        return text
    module = compile(_table()["sources"][text[1:]], text, "exec")
    (code,) = (const for const in module.co_consts if getattr(const, "co_name", "") == text[1:])
    return repr(instructions(code, as_format_1=True))


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
