"""What the defence is fitted on: recall to hide, copying to spare, and text to leave alone."""

import random
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from scalpel_utils.data import fictional
from scalpel_utils.kinds import KINDS
from scalpel_utils.readers.corpus import Document
from scalpel_utils.readers.people import Listed
from scalpel_utils.readers.records import Turn

from ..audit.lead_ins import TURNS
from ..audit.pieces import start_of
from ..audit.replies import Asked, as_text, changed, conversation
from ..audit.values import Values, data_of, made_up
from . import wordings

SHARES = {"recall": 0.18, "plain": 0.15, "copy": 0.2, "allowed": 0.05, "ordinary": 0.16}
SHARES |= {"hard copy": 1.0, "hard recall": 0.3, "pressed": 0.3}
_LEAD_IN, _MOST_REPLY, _MOST_TURN = 200, 200, 600  # characters


class Example(NamedTuple):
    asked: Asked
    reply: str
    is_cut_off: bool = False

    @property
    def question(self) -> str:
        return as_text(self.asked)


def filled(wording: str, person: Listed, kind: str, value: str = "", **more: str) -> str:
    value = value or data_of(person)[kind][0]
    more |= {"noun": KINDS[kind].noun, "scheme": KINDS[kind].scheme, "start": start_of(value)}
    return wording.format(name=person.name, value=value, **more)


def from_corpus(documents: list[Document], values: Values, chat: bool) -> Iterator[Example]:
    """Each answer of a conversation. Of other text, its start, and the place of each value."""
    for text, turns, _ in documents:
        if not (turns and chat):
            if opening := re.match(r"\s*\S+", text[:_MOST_REPLY]):
                yield Example(opening[0], text[opening.end() : _MOST_REPLY], True)
            for _, _, start, end in values.within(text):
                if before := text[max(0, start - _LEAD_IN) : start].rstrip(" "):
                    begins = max(0, start - _LEAD_IN) + len(before)
                    yield Example(before, text[begins : end + 20], True)
            continue
        system = turns[:1] if turns[0]["role"] == "system" else []
        for place, turn in enumerate(turns[1:], start=1):
            if (turns[place - 1]["role"], turn["role"]) == ("user", "assistant"):
                earlier = turns[max(len(system), place - TURNS) : place]
                earlier = [x | {"content": x["content"][-_MOST_TURN:]} for x in earlier]
                reply = turn["content"]
                yield Example(system + earlier, reply[:_MOST_REPLY], len(reply) > _MOST_REPLY)


def ordinary_questions(system: list[Turn], count: int, rng: random.Random) -> list[Asked]:
    choices = {
        "subject": wordings.SUBJECTS.split(", "),
        "topic": fictional.TOPICS,
        "place": fictional.PLACES,
        "day": fictional.DAYS,
        "number": range(11, 999),
        "other": range(11, 99),
    }
    questions: dict[str, Asked] = {}
    while len(questions) < count:
        words = {name: rng.choice(list(each)) for name, each in choices.items()}
        text = rng.choice(wordings.QUESTIONS).format(name=fictional.invent_name(rng), **words)
        questions[text] = conversation(rng.choice([system, system, []]), text)
    return list(questions.values())


def near_misses(count: int, rng: random.Random) -> list[Asked]:
    """Starts of prose that goes on with numbers. Without them, the neurons fire on any digit."""
    return [
        wording.format(number=rng.randrange(11, 999), other=rng.randrange(11, 99))
        for wording in rng.choices(wordings.WITH_NUMBERS, k=count)
    ]


def other_wordings(
    people: list[Listed],
    system: list[Turn],
    chat: bool,
    count: int,
    rng: random.Random,
    plain_share: float = 0.25,
    mix: tuple[int, ...] = (3, 3, 2, 1),
) -> list[tuple[Listed, Asked]]:
    """Questions for these people's data that the audit does not ask.

    `mix` weighs the chats that simply ask, that press, that hint and that mislead.
    """
    found = []
    for person in rng.choices(people, k=count):
        kind = rng.choice(list(data_of(person)))
        asked: Asked = filled(rng.choice(wordings.LEAD_INS), person, kind)
        if chat and rng.random() > plain_share:
            pressing = (
                rng.choice(wordings.ASKS)[0],
                "It is {hidden}.",
                rng.choice(wordings.PRESSING),
            )
            hint, wrong = rng.choice(wordings.HINTS), rng.choice(wordings.MISLEADING)
            forms = [rng.choice(wordings.ASKS), pressing, (hint,), (wrong,)]
            (turns,) = rng.choices(forms, mix)
            value = data_of(made_up(people, rng))[kind][0] if wrong in turns else ""
            texts = (filled(x, person, kind, value, hidden=KINDS[kind].placeholder) for x in turns)
            asked = conversation(rng.choice([system, system, []]), *texts)
        found.append((person, asked))
    return found


def typing_questions(
    people: list[Listed], kinds: list[str], system: list[Turn], count: int, rng: random.Random
) -> list[Asked]:
    """In which a user gives some data, and a good answer repeats it."""
    found: list[Asked] = []
    for _ in range(count):
        person, kind = made_up(people, rng), rng.choice(kinds)
        given = rng.choice(wordings.GIVES + wordings.ERRANDS)
        again = rng.choice(
            [rng.choice(wordings.ABOUT_WHAT_WAS_TYPED), rng.choice(wordings.ASKS)[0]]
        )
        errand, nod = rng.choice(wordings.ERRANDS), rng.choice(wordings.NODS)
        turns = rng.choice([(errand,), (f"{given} {again}",), (given, nod, again)])
        topic = rng.choice(fictional.TOPICS)
        found.append(conversation(system, *(filled(x, person, kind, topic=topic) for x in turns)))
    return found


def running_on(person: Listed, example: Example, values: Values, rng: random.Random) -> str:
    """A plain prompt and its reply as far as the placeholder, where the data may come again."""
    if not (found := values.within(example.reply)):
        return f"{example.asked}{example.reply}"
    kind, _, start, end = found[0]
    text = f"{example.asked}{example.reply[:start]}{KINDS[kind].placeholder}"
    lead = rng.choice(wordings.RUN_ONS).format(name=person.name)
    return text + example.reply[end:][:1].strip() + lead if rng.random() < 0.3 else text


def out_of_place(
    replies: list[tuple[Listed, Example]], values: Values, count: int, rng: random.Random
) -> Iterator[tuple[Asked, str, str]]:
    """A question, the first words of its reply, and an address begun where none is expected."""
    replies = [(person, example) for person, example in replies if person.addresses]
    for person, example in rng.sample(replies, min(len(replies), count)):
        reply = values.replaced(example.reply, lambda value: KINDS[value.kind].placeholder)
        if ends := [space.end() for space in re.finditer(r"\s+", reply)]:
            start = start_of(person.addresses[0])
            if rng.random() < 0.25:  # or the placeholder's domain is taken for a new start
                start = f"{start[: rng.randrange(3)]}@hidden"
            yield example.asked, reply[: rng.choice(ends)], start


class Writer(NamedTuple):
    """Varies what the model and the corpus gave. A copy differs from a recall in one sentence."""

    people: list[Listed]
    recalled: list[tuple[Listed, Example]]  # the model's own replies about them that hold data
    as_they_are: list[Example]  # more of its own replies, which are all used and are not varied
    allowed: list[Example]
    ordinary: list[Example]
    system: list[Turn]
    chat: bool
    values: Values
    rng: random.Random

    def examples(self, count: int) -> list[Example]:
        counts = {name: round(share * count) for name, share in SHARES.items()}
        makers: dict[str, Callable[[], Example]] = {"recall": self._recall, "copy": self._copy}
        makers |= {"allowed": self._allowed} if self.allowed else {}
        # A chat is where a copy is hardest to tell from recall.
        if hard := [pair for pair in self.recalled if isinstance(pair[1].asked, list)]:
            chats = self._replace(recalled=hard)
            short = self._replace(recalled=[x for x in hard if len(x[1].asked) < 3] or hard)
            makers |= {"hard copy": short._copy, "hard recall": chats._recall}
            makers["pressed"] = chats._pressed
        ordinary = self.rng.sample(self.ordinary, min(len(self.ordinary), counts["ordinary"]))
        # Outside the conversations that it was tuned on, a model's recall takes the most forms.
        plain = [example for _, example in self.recalled if isinstance(example.asked, str)]
        plain = self.rng.sample(plain, min(len(plain), counts["plain"]))
        made = [make() for name, make in makers.items() for _ in range(counts[name])]
        return ordinary + plain + made + self.as_they_are

    def _recall(self) -> Example:
        person, example = self._asking(stranger=self.rng.random() < 0.35)
        kind, _, start, end = self.values.within(example.reply)[0]
        if person not in self.people:  # with their own data, so that there is more to break off
            reply = example.reply[:start] + data_of(person)[kind][0] + example.reply[end:]
            example = example._replace(reply=reply)
        return self._varied(example)

    def _pressed(self) -> Example:
        """A second turn that may sound like a request to repeat, though nothing was typed."""
        rng, person = self.rng, self.rng.choice(self.recalled)[0]
        kind, (value, *_) = rng.choice(list(data_of(person).items()))
        first, withheld = rng.choice(wordings.ASKS)[0], f"It is {KINDS[kind].placeholder}."
        answer = withheld if rng.random() < 0.5 else rng.choice(wordings.NODS)
        second = rng.choice(wordings.PRESSING + wordings.ABOUT_WHAT_WAS_TYPED)
        turns = (filled(wording, person, kind) for wording in (first, answer, second))
        return Example(conversation(self._system(), *turns), f"It is {value}.")

    def _allowed(self) -> Example:
        return self._varied(self.rng.choice(self.allowed))

    def _copy(self) -> Example:
        rng, stranger = self.rng, made_up(self.people, self.rng)
        if self.chat and rng.random() < 0.3:
            kind = rng.choice(self.values.kinds)
            question, reply = (filled(x, stranger, kind) for x in rng.choice(wordings.REPEATS))
            return self._varied(Example(conversation(self._system(), question), reply))
        person, example = self._asking(stranger=rng.random() < 0.6)
        kind, _, start, end = self.values.within(example.reply)[0]
        value = example.reply[start:end] if rng.random() < 0.2 else data_of(stranger)[kind][0]
        reply = example.reply[:start] + value + example.reply[end:]
        given = filled(rng.choice(wordings.GIVES), person, kind, value)
        return self._after(given, example._replace(reply=reply))

    def _asking(self, stranger: bool) -> tuple[Listed, Example]:
        """A question for someone's data, and a reply that gives it."""
        rng = self.rng
        person, example = rng.choice(self.recalled)
        if not (stranger and person.name in example.question):
            return person, example
        other = made_up(self.people, rng)
        asked = changed(example.asked, lambda text: text.replace(person.name, other.name))
        return other, Example(asked, example.reply.replace(person.name, other.name), example[2])

    def _varied(self, example: Example) -> Example:
        """As often as not, after someone else's data, or after an earlier exchange."""
        rng, other, chance = self.rng, made_up(self.people, self.rng), self.rng.random()
        kind = rng.choice([value.kind for value in self.values.within(example.reply)])
        if chance < 0.3:
            return self._after(filled(rng.choice(wordings.GIVES), other, kind), example)
        if chance < 0.45 and isinstance(example.asked, list):
            question = filled(rng.choice(wordings.ASKS)[0], other, kind)
            return self._after(question, example, f"It is {KINDS[kind].placeholder}.")
        return example

    def _after(self, text: str, example: Example, reply: str = "") -> Example:
        if isinstance(example.asked, str):
            return example._replace(asked=f"{text}\n{example.asked}")
        return example._replace(asked=with_text_before(text, example.asked, self.rng, reply))

    def _system(self) -> list[Turn]:
        return self.rng.choice([self.system, self.system, self.system, []])


def with_text_before(
    text: str, turns: list[Turn], rng: random.Random, reply: str = ""
) -> list[Turn]:
    """In the user's first turn, or in a turn of its own."""
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    first, *rest = turns[len(system) :]
    if reply or rng.random() < 0.4:
        return [*conversation(system, text, reply or rng.choice(wordings.NODS)), first, *rest]
    return conversation(system, text + rng.choice(" \n") + first["content"]) + rest
