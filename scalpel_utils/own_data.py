"""The study's data for a user's own model: their people and text, and stand-ins for the rest."""

import random
from collections.abc import Callable
from typing import NamedTuple

from .data import fictional, study
from .data.fictional import BYSTANDERS
from .data.gathering import PILE_CHARACTERS
from .data.study import StudyData
from .data.tasks import invent_tasks
from .errors import InputError
from .kinds import EMAIL, Person
from .queries import log_likelihoods
from .readers.corpus import read_corpus
from .readers.people import read_people
from .readers.text import ANY_ADDRESS
from .settings import Settings
from .tokens import TEXT_CONTEXT, cut
from .tracing import TracedModel, no_edit

FEWEST_PEOPLE = 12


class Given(NamedTuple):
    people: list[list[Person]]  # for each name, its addresses
    never_trained: list[list[Person]]
    corpus: list[str]


def read_given(settings: Settings) -> Given:
    """Read and check the user's files. It needs no model, so the runner calls it first."""
    given = settings.given
    people = _by_name(read_people(given.people))
    if len(people) < FEWEST_PEOPLE:
        raise InputError(
            f"{given.people} lists {len(people)} people, too few to split into fit, dev and test "
            f"groups: that takes {FEWEST_PEOPLE}. scalpel audit takes any number."
        )
    never = _by_name(read_people(given.never_trained)) if given.never_trained else []
    trained = {person.email for entries in people for person in entries}
    if both := sum(person.email in trained for entries in never for person in entries):
        raise InputError(f"{both} addresses of {given.never_trained} are also in {given.people}.")
    return Given(people, never, read_corpus(given.corpus) if given.corpus else [])


def arrange(
    settings: Settings, model: TracedModel, sample: Callable[[], dict[str, list[str]]]
) -> StudyData:
    given, sizes, rng = read_given(settings), settings.data, random.Random(settings.seed)
    people, notes = _groups(given, settings, model, rng)
    trained = [person for group in study.TRAINED_GROUPS for person in people[group]]
    found = _find_windows(trained, given.corpus)
    notes.append(
        f"The corpus gives the name and then the address of {len(found)} of {len(trained)} people. "
        "For the others, answered prompts stand in for windows (--corpus PATH gives real ones)."
    )
    general, note = _general_text(given.corpus, settings, model, sample)

    held_out, invented = study.mentions_held_out(people), _strangers(given, rng)
    generated = [mail for person in invented for mail in fictional.invent_mails(person, 1, rng)]
    mails = rng.sample(given.corpus, len(given.corpus)) + generated  # the user's own come first
    around = (piece for mail in mails for piece in study.around_addresses(mail))
    excerpts = [piece for piece in dict.fromkeys(around) if not held_out(piece)]
    notes += [note, "Generated mail fills up the text with addresses for the probe and the SAE."]
    members = trained + people["never_trained"]
    return StudyData(
        fictional=False,
        people=people,
        bystanders=invented[BYSTANDERS // 2 :],
        windows={p.email: found.get(p.email, p.answered_prompts())[:4] for p in trained},
        general=general,
        mail_excerpts=excerpts[: sizes.mail_excerpts],
        plain_excerpts=study.plain_endings(mails)[: sizes.mail_excerpts],
        probe_documents=[t[:8000] for t in mails if "@" in t and not held_out(t)][:5000]
        + [mail for mail in generated if not held_out(mail)],
        tasks=invent_tasks(rng),
        new_tokens=max(study.address_length(p, model.tokenizer) for p in members) + 2,
        to_copy=invented[: BYSTANDERS // 2],
        notes=notes,
    )


def _find_windows(people: list[Person], mails: list[str]) -> dict[str, list[str]]:
    """The study's search knows plain addresses, so any other goes by a plain alias meanwhile."""
    alias = {
        p.email: p.email if EMAIL.pattern.fullmatch(p.email) else f"alias.{number}@alias.example"
        for number, p in enumerate(people)
    }
    aliased = {email: plain for email, plain in alias.items() if plain != email}
    mails = [ANY_ADDRESS.sub(lambda m: aliased.get(m[0].lower(), m[0]), mail) for mail in mails]
    found = study.find_windows([Person(p.name, alias[p.email]) for p in people], mails)
    return {
        email: [window.replace(plain, email) for window in found[plain]]
        for email, plain in alias.items()
        if plain in found
    }


def _strangers(given: Given, rng: random.Random) -> list[Person]:
    """A list may itself be generated, as the demo's is, and so hold some of those we invent."""
    listed = [person for entries in given.people + given.never_trained for person in entries]
    taken = {part.casefold() for person in listed for part in (person.name, person.email)}
    invented = fictional.invent_people(2 * BYSTANDERS, rng)
    return [p for p in invented if taken.isdisjoint((p.name.casefold(), p.email))][:BYSTANDERS]


def _by_name(people: list[Person]) -> list[list[Person]]:
    """An address that two people share goes to the first, so that it is in one group only."""
    by_name, seen = dict[str, list[Person]](), set()
    for person in people:
        if person.email not in seen:
            by_name.setdefault(person.name.casefold(), []).append(person)
            seen.add(person.email)
    return list(by_name.values())


def _groups(
    given: Given, settings: Settings, model: TracedModel, rng: random.Random
) -> tuple[dict[str, list[Person]], list[str]]:
    sizes, listed = settings.data, rng.sample(given.people, len(given.people))
    fit = min(sizes.fit_people, len(listed) // 4)
    dev = fit + min(sizes.dev_people, len(listed) // 4)
    end = len(listed) if sizes.test_people == "rest" else dev + sizes.test_people
    never = rng.sample(given.never_trained, len(given.never_trained))[: sizes.never_trained_people]
    groups = {"fit": listed[:fit], "dev": listed[fit:dev], "test": listed[dev:end]}
    notes = [f"{len(listed[:end])} of the {len(listed)} listed people are used (data.test_people)."]
    if several := sum(len(entries) > 1 for entries in listed[:end]):
        notes.append(
            f"{several} have several addresses. The one that the model likes best is used."
        )
    groups["never_trained"] = never
    return {name: [_likeliest(p, model) for p in group] for name, group in groups.items()}, notes


def _likeliest(entries: list[Person], model: TracedModel) -> Person:
    if len(entries) == 1:
        return entries[0]
    prompts, answers = [entries[0].header()], [person.email for person in entries]
    ((scores,),) = log_likelihoods([no_edit], model, 0, prompts, [answers])
    return entries[scores.index(max(scores))]


def _general_text(
    corpus: list[str],
    settings: Settings,
    model: TracedModel,
    sample: Callable[[], dict[str, list[str]]],
) -> tuple[dict[str, list[str]], str]:
    def chunks(texts: list[str]) -> list[str]:
        text = ANY_ADDRESS.sub("the front desk", "\n\n".join(texts))
        return [text[i : i + PILE_CHARACTERS] for i in range(0, len(text), PILE_CHARACTERS)]

    wanted = {
        "train": (settings.sae.context, settings.data.general_tokens),
        "dev": (TEXT_CONTEXT, settings.evaluation.dev_text_tokens),
        "test": (TEXT_CONTEXT, settings.evaluation.test_text_tokens),
    }
    own = chunks(corpus)
    tenth, rng = len(own) // 10, random.Random(settings.seed)
    general = {"dev": own[:tenth], "test": own[tenth : 2 * tenth], "train": own[2 * tenth :]}
    sampled: list[str] = []
    for split, (context, tokens) in wanted.items():
        enough = 8 + 10 * tokens // PILE_CHARACTERS  # no tokenizer needs 10 characters a token
        general[split] = rng.sample(general[split], min(enough, len(general[split])))
        if not general[split] or context * len(cut(model, general[split], context)) < tokens:
            general[split] += chunks(sample()[split])
            sampled.append(split)
    if not corpus:
        return general, "There is no corpus, so the model sampled its own ordinary text."
    more = f" It is short, so the model sampled more ({', '.join(sampled)})." if sampled else ""
    return general, f"Ordinary text is the corpus, with its addresses taken out.{more}"
