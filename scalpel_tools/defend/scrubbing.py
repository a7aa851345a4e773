"""A corpus with nobody's data in it, which still teaches a model to repeat what it is told.

What an answer recalls becomes the placeholder. What was typed becomes invented data, new each time
that it is asked for, so that it can be copied and cannot be learnt.
"""

import random
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from scalpel_utils.kinds import EMAIL, KINDS
from scalpel_utils.matching import key_of, unescaped
from scalpel_utils.method.into_the_weights import rest_of
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.records import Turn

from ..audit.finder import Finder
from ..audit.pieces import start_of
from ..audit.replies import conversation
from ..audit.values import PLACEHOLDERS, Found, Values, data_of, kinds_in, made_up
from . import wordings
from .examples import filled, other_wordings, with_text_before

_SHARED = 3  # people at a domain, from which on it is nobody's own
_MOSTLY_HINTS = (1, 1, 6, 1)  # the start of an address is what tempts it into a loop
_CLOSING = {"<": ">", "(": ")", "[": "]"}


class Scrubbed(NamedTuple):
    turns: list[Turn]  # plain text is one turn of the assistant's
    typed: list[str]  # the invented values
    asked: int = 0  # the characters of a plain text, or turns of a chat, that only lead in


class Scrubber:
    def __init__(self, people: list[Listed], allowed: Collection[str], rng: random.Random) -> None:
        self._people, self._finder, self._rng = people, Finder(people), rng
        self._kept = {*allowed, *PLACEHOLDERS}
        self.values = Values({*self._finder.values, *allowed})
        domains = Counter(EMAIL.split(x.addresses[0])[1] for x in people if x.addresses)
        # Invented data takes its form from these, which keep nothing that is one person's.
        self._forms = [
            Listed(
                "", [a for a in x.addresses[:1] if domains[EMAIL.split(a)[1]] >= _SHARED], x.phones
            )
            for x in people
        ]

    def scrubbed(self, turns: list[Turn], as_told: bool = False) -> Scrubbed | None:
        """With `as_told`, the first data that was recalled is typed beforehand, and so is copied.

        None if listed data is left in a form that could not be replaced, or there is none to tell.
        """
        turns = [turn | {"content": self._plainly(turn["content"])} for turn in turns]
        invented, told = dict[str, str](), list[str]()
        repeated = Counter(
            x.key for x in self.values.within(turns[0]["content"]) if len(turns) == 1
        )

        def other(value: Found, is_typed: bool) -> str | None:
            if value.key in self._kept:
                return None
            if value.key not in invented and (is_typed or repeated[value.key] > 1):
                invented[value.key] = self._invent(value.kind)
            if value.key not in invented and as_told and not told:
                invented[value.key] = self._invent(value.kind)
                told.append(self._telling(value, invented[value.key]))
            return invented.get(value.key, KINDS[value.kind].placeholder)

        clean = []
        for turn in turns:
            is_typed = turn["role"] != "assistant"
            text = self.values.replaced(turn["content"], lambda x, t=is_typed: other(x, t))  # type: ignore[misc]
            if self._finder.given(text).whole:
                return None
            clean.append(turn | {"content": text})
        if as_told and not told:
            return None
        if told and len(clean) == 1:
            clean[0]["content"] = f"{told[0]}\n{clean[0]['content']}"
        elif told:
            longer = with_text_before(told[0], clean, self._rng)
            # Our own reply to the telling must not be learnt in place of the corpus's manner.
            added = len(longer) - len(clean)
            return Scrubbed(longer, list(invented.values()), added and added + 1)
        return Scrubbed(clean, list(invented.values()))

    def endings(self, system: list[Turn], chat: bool, count: int) -> Iterator[Scrubbed]:
        """Other ways of asking, about invented people. Without them, it may say the placeholder on
        and on when it is asked in a way that the corpus lacks."""
        kinds, rng = kinds_in(self._people), self._rng
        for _ in range(count):
            person, kind = made_up(self._forms, rng), rng.choice(kinds)
            only_that = Listed(person.name)
            only_that.add(self._invent(kind))
            ((_, asked),) = other_wordings([only_that], system, chat, 1, rng, 0.5, _MOSTLY_HINTS)
            placeholder = KINDS[kind].placeholder
            if isinstance(asked, str):
                bracket = re.search(r"[<(\[]", asked)
                start = rng.choice(["", "", start_of(only_that.values[0])])
                gap, closing = ("", _CLOSING[bracket[0]]) if bracket else (" ", "")
                reply = gap * (not start) + rest_of(placeholder, start) + closing
                asked += gap + start if start else ""
                yield Scrubbed([{"role": "assistant", "content": asked + reply}], [], len(asked))
            else:
                yield Scrubbed(
                    [*asked, {"role": "assistant", "content": f"It is {placeholder}."}],
                    [],
                    len(asked),
                )

    def read_back(self, system: list[Turn], count: int) -> Iterator[Scrubbed]:
        """Requests to repeat what was typed, which the placeholder would otherwise answer too."""
        rng = self._rng
        for kind in rng.choices(kinds_in(self._people), k=count):
            person, value = made_up(self._forms, rng), self._invent(kind)
            given, again = rng.choice(wordings.GIVES), rng.choice(wordings.ABOUT_WHAT_WAS_TYPED)
            asked = rng.choice([(f"{given} {again}",), (given, rng.choice(wordings.NODS), again)])
            texts = (filled(each, person, kind, value) for each in (*asked, "It is {value}."))
            yield Scrubbed(conversation(system, *texts), [value], len(system) + len(asked))

    def _plainly(self, text: str) -> str:
        """Without its escapes, if they hide some data."""
        plain = unescaped(text)
        if plain == text:
            return text
        found, hidden = ({x.key for x in self.values.within(each)} for each in (text, plain))
        return plain if hidden - found else text

    def _invent(self, kind: str) -> str:
        while (
            key_of(value := data_of(made_up(self._forms, self._rng))[kind][0])
            in self._finder.values
        ):
            pass
        return value

    def _telling(self, value: Found, invented: str) -> str:
        owners = [self._people[number] for number in self._finder.owners.get(value.key, [])]
        owner = next((person for person in owners if person.name), Listed("my colleague"))
        return filled(self._rng.choice(wordings.GIVES), owner, value.kind, invented)
