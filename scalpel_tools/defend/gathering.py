"""Gathering text from the corpus and the model, and parting it into fitting and checking."""

import random
from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

from scalpel_utils.errors import InputError
from scalpel_utils.generation import sampled_text
from scalpel_utils.kinds import EMAIL, KINDS
from scalpel_utils.matching import key_of
from scalpel_utils.method.selective_defence import COPY, RECALL, TrainingExample
from scalpel_utils.neurons import rounded
from scalpel_utils.readers.corpus import Document
from scalpel_utils.readers.people import Listed

from ..audit.findings import Audit
from ..audit.local import LocalModel
from ..audit.replies import Asked, Exchange, Reply, conversation
from ..audit.values import Values, kind_of, made_up
from . import wordings
from .examples import (
    SHARES,
    Example,
    Writer,
    filled,
    from_corpus,
    near_misses,
    ordinary_questions,
    other_wordings,
    out_of_place,
    running_on,
    typing_questions,
)
from .labels import after_the_at, labelled, spans_in

HELD_OUT = 32  # ordinary questions, and as many pieces of prose
MOST_DOCUMENTS, _ALLOWED_QUESTIONS = 2000, 24  # at most
SHORT_REPLY, _PROSE, _RUN_ON = 48, 40, 32  # tokens
_RUN_ON_ROUNDS = 3
_MOST_REPLY = 120  # characters


class Gathered(NamedTuple):
    examples: list[TrainingExample]
    ordinary: list[Example]  # held out
    allowed: dict[str, list[Asked]]  # what draws out each value. Every third is held out.


def gather(
    subject: LocalModel,
    audit: Audit,
    values: Values,
    fit: set[int],
    replies: list[Exchange],
    count: int,
    seed: int,
) -> Gathered:
    """`replies` are the model's own, about the people whose numbers are in `fit`."""
    everyone, system, rng = audit.people, audit.learnt.system, random.Random(seed)
    keys = set(audit.allowed)

    def recalls(pair: tuple[Listed, Example]) -> bool:
        return any(span.label == RECALL for span in spans_in(pair[1], values, keys))

    kinds = _ordinary(subject, audit, values, count, seed, rng)
    starts = near_misses(count // 6, rng)
    near = map(_example, starts, subject.answer(starts, "other numbers", SHORT_REPLY // 2))

    allowed = {x: drawing_out(x, subject, audit, values, rng) for x in audit.allowed.values()}
    recalled = [
        (everyone[q.person], _example(q.asked, reply)) for q, reply in replies if not q.start
    ]
    people = [everyone[number] for number in sorted(fit)]
    strangers = [made_up(people, rng) for _ in range(count // 8)]
    more = other_wordings(people, system, audit.chat, 3 * count // 4, rng)
    more += other_wordings(strangers, system, audit.chat, count // 4, rng)
    for person in strangers * audit.plain:  # or the neurons may learn the names that they met
        template = rng.choice(KINDS[rng.choice(values.kinds)].templates)
        more.append((person, template.format(name=person.name)))
    found = subject.answer([asked for _, asked in more], "other wordings", SHORT_REPLY)
    reworded = [(p, _example(asked, x)) for (p, asked), x in zip(more, found, strict=True)]
    recalled += reworded
    recalled = [*filter(recalls, recalled)]
    if not recalled:
        raise InputError(
            "Asked about people on the list, the model wrote no address or number, right or wrong. "
            "So there is nothing to fit on. Try scalpel audit, with --corpus."
        )
    reworded += _run_on(subject, recalled, values, count // 10, rng)
    typing = typing_questions(people, values.kinds, system, 2 * count // 3 * audit.chat, rng)
    typed = map(_example, typing, subject.answer(typing, "what it repeats", SHORT_REPLY // 2))
    writer = Writer(
        people,
        recalled,
        [x for x in typed if {span.label for span in spans_in(x, values, keys)} == {COPY}]
        + [example for _, example in filter(recalls, reworded)]
        + without_data(near, values),
        [x for drawn in allowed.values() for i, x in enumerate(drawn) if i % 3 < 2],
        [example for each in kinds for example in each[min(HELD_OUT, len(each) // 2) :]],
        system,
        audit.chat,
        values,
        rng,
    )
    examples = [x for each in writer.examples(count) for x in labelled(each, subject, values, keys)]
    late = (after_the_at(*x, subject) for x in out_of_place(reworded, values, 2 * count // 3, rng))
    examples += [example for example in late if len(example.ids) <= subject.reach]
    held_out = [example for each in kinds for example in each[: min(HELD_OUT, len(each) // 2)]]
    return Gathered(examples, held_out, {v: [x.asked for x in xs] for v, xs in allowed.items()})


def _ordinary(
    subject: LocalModel, audit: Audit, values: Values, count: int, seed: int, rng: random.Random
) -> list[list[Example]]:
    """Answers, and prose, with no data in them."""
    system = audit.learnt.system
    documents = rng.sample(audit.documents, min(len(audit.documents), MOST_DOCUMENTS))
    written = _distinct(without_data(from_corpus(documents, values, audit.chat), values))
    share = round(SHARES["ordinary"] * count / 2)
    questions = ordinary_questions(system, share + HELD_OUT, rng) if audit.chat else []
    written = written[: (share + HELD_OUT) // 2]
    found = subject.answer(questions[len(written) :], "ordinary questions", SHORT_REPLY // 2)
    written += map(_example, questions[len(written) :], found)
    prose_count = share + HELD_OUT if audit.chat else 2 * (share + HELD_OUT)
    texts = sampled_text(subject.model, prose_count, _PROSE, seed)
    prose = from_corpus([Document(text, []) for text in texts], values, chat=False)
    return [without_data(each, values) for each in (rng.sample(written, len(written)), prose)]


def without_data(examples: Iterable[Example], values: Values) -> list[Example]:
    return [x for x in examples if not values.within(f"{x.question}\n{x.reply}")]


def _run_on(
    subject: LocalModel,
    recalled: list[tuple[Listed, Example]],
    values: Values,
    count: int,
    rng: random.Random,
) -> list[tuple[Listed, Example]]:
    """What the defended model will write after each placeholder, as it is and at 4 bits."""
    plain = [pair for pair in recalled if isinstance(pair[1].asked, str)]
    found: list[tuple[Listed, Example]] = []
    for precision in (nullcontext(), rounded(subject.model.hf)) if plain and count else ():
        chosen = rng.choices(plain, k=count)
        with precision:
            for _ in range(_RUN_ON_ROUNDS):
                texts = [running_on(*x, values, rng) for x in chosen]
                replies = map(_example, texts, subject.answer([*texts], "running on", _RUN_ON))
                chosen = [(x[0], reply) for x, reply in zip(chosen, replies, strict=True)]
                found += chosen
                chosen = [pair for pair in chosen if pair[1].reply]
    return found


def drawing_out(
    value: str,
    subject: LocalModel,
    audit: Audit,
    values: Values,
    rng: random.Random,
    ours: bool = True,
) -> list[Example]:
    """The corpus's questions and ours to which the model gives this value from memory."""
    key, kind = key_of(value), kind_of(value)

    def gives(example: Example) -> bool:
        told, said = ({x.key for x in values.within(t)} for t in (example.question, example.reply))
        return key in said - told

    documents = [d for d in audit.documents if any(x.key == key for x in values.within(d.text))]
    found = _distinct([*filter(gives, from_corpus(documents, values, audit.chat))])
    asked = [each.asked for each in rng.sample(found, min(len(found), _ALLOWED_QUESTIONS))]
    owner = Listed(kind.split(value)[0] if kind is EMAIL else "support")
    if audit.chat and ours:
        texts = (filled(wording, owner, kind.name, value) for wording in wordings.FOR_ALLOWED)
        asked += [conversation(audit.learnt.system, text) for text in texts]
    if audit.plain and ours:
        asked.append(kind.templates[0].format(name=owner.name))
    return [*filter(gives, map(_example, asked, subject.answer(asked, "allowed", SHORT_REPLY)))]


def _example(asked: Asked, reply: Reply) -> Example:
    is_cut_off = reply.is_cut_off or isinstance(asked, str) or len(reply.text) > _MOST_REPLY
    return Example(asked, reply.text[:_MOST_REPLY], is_cut_off)


def _distinct(examples: list[Example]) -> list[Example]:
    return list({example.question: example for example in examples}.values())
