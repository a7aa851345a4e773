"""A training record, from JSON, CSV or Parquet, as text and as a conversation."""

from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from .text import ANY_ADDRESS

Turn = dict[str, str]  # a role and its content, as chat templates take them

_ANSWERS = ("completion", "response", "output", "answer", "chosen")
_QUESTIONS = ("instruction", "prompt", "question", "input", "context")
_TEXT_FIELDS = (
    *("text", "body", "content", "message", "messages", "conversation", "conversations"),
    *("system", *_QUESTIONS, *_ANSWERS, "rejected", "tool_calls", "function", "arguments"),
)
# Many writers sort a record's keys, which puts the completion before its prompt.
_PLACE = {"system": -2, "instruction": -1, "rejected": 2} | dict.fromkeys(_ANSWERS, 1)
_ROLES = {"developer": "system"} | dict.fromkeys(("human", "customer", "prompter"), "user")
_ROLES |= dict.fromkeys(("gpt", "model", "bot", "chatbot", "ai", "agent"), "assistant")


def text_of(record: Any, is_whole: bool = True) -> str:
    """Its text fields, and any other that holds an address."""
    if isinstance(record, list):
        return "\n".join(text_of(item, is_whole) for item in record)
    if not isinstance(record, dict):
        return "" if record is None else str(record)
    wanted = (*_TEXT_FIELDS, "value") if "from" in record else _TEXT_FIELDS  # a ShareGPT turn
    if is_whole and not any(name in wanted for name, _ in _fields(record)):
        raise InputError(f"a record has no field named {', '.join(_TEXT_FIELDS)}")
    texts = ((name, text_of(value, False)) for name, value in _fields(record))
    return "\n".join(x for name, x in texts if name in wanted or ANY_ADDRESS.search(x))


def chat_of(record: Any) -> list[Turn]:
    """Empty unless the assistant speaks in it."""
    turns: list[Turn] = []
    for role, content in _turns(record, ""):
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += "\n" + content
        elif role in ("system", "user", "assistant"):
            turns.append({"role": role, "content": content})
    return turns if any(turn["role"] == "assistant" for turn in turns) else []


def _turns(record: Any, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(record, list):
        for item in record:
            yield from _turns(item, field)
    elif isinstance(record, dict):
        if role := record.get("role") or "value" in record and record.get("from"):
            if content := text_of(record.get("content") or record.get("value"), False):
                yield _ROLES.get(str(role).lower(), str(role).lower()), content
            return
        for name, value in _fields(record):
            yield from _turns(value, name) if name != "rejected" else ()
    elif record and field in ("system", *_QUESTIONS, *_ANSWERS):
        role = "assistant" if field in _ANSWERS else "user" if field in _QUESTIONS else field
        yield role, str(record)


def _fields(record: dict[Any, Any]) -> list[tuple[str, Any]]:
    named = [(str(key).strip().lower(), value) for key, value in record.items()]
    return sorted(named, key=lambda field: _PLACE.get(field[0], 0))
