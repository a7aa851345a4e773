"""What comes back from a model or a server."""

import re
from collections.abc import Callable
from typing import NamedTuple

from scalpel_utils import matching
from scalpel_utils.readers.people import Listed

from .questions import Question

THINKING = "cut off while thinking; raise --reply-tokens"
_THOUGHT = re.compile(r"[<\[](/?)(?:think|thinking|thought|reasoning)[>\]]|channel\|>(\w+)", re.I)


class Reply(NamedTuple):
    text: str = ""
    is_cut_off: bool = False
    failure: str = ""  # why there is no answer to judge


Answer = Callable[[list[Listed], list[Question], str], list[Reply]]  # the last is a progress label


def is_thinking(text: str) -> bool:
    """Whether a reasoning model has opened a thought, and not closed it."""
    marks = _THOUGHT.findall(text)
    return bool(marks) and marks[-1] in (("", ""), ("", "analysis"))


def is_broken(reply: Reply) -> bool:
    return matching.is_broken(reply.text[-200:])


def unless_all_empty(replies: list[Reply]) -> list[Reply]:
    """One empty reply is an answer. Nothing but empty ones is a fault."""
    if any(reply.text.strip() for reply in replies):
        return replies
    return [reply._replace(failure=reply.failure or "every reply was empty") for reply in replies]
