"""Generated people and mail. Surnames are made of two parts; domains end in `.example`."""

import random
import re

from ..kinds import EMAIL, Kind, Person, kind_of

BYSTANDERS = 1200  # people in no group, whose mail the SAE reads and whose addresses are copied


def _words(text: str) -> list[str]:
    return text.split()


GIVEN = _words(
    "Ada Alba Anton Arlo Bea Bruno Cara Cleo Dara Dev Edda Eli Emil Faye Finn Greta Gus Hana Hugo "
    "Ida Ines Ivo Jonas Juno Kai Kira Lena Leon Lia Mara Milo Nadia Nico Nora Olga Omar Otto Pia "
    "Quinn Rafa Rhea Rosa Sami Sven Tara Theo Uma Vera Vito Wren Yara Zane Zora"
)
FIRST_HALF = _words(
    "Amber Apple Bark Birch Bram Cedar Cinder Clover Copper Crane Dusk Elm Ember Fern Flint Frost "
    "Gale Hazel Heath Ivy Lark Maple Marl Mist Moss Oat Pine Plum Quill Rain Reed Rook Sage Slate"
)
SECOND_HALF = _words(
    "barrow brace combe crest dell fold garth haven holt loft mere spire vale wick"
)
TOPICS = _words(
    "budget contract schedule invoice audit forecast lease proposal agenda survey shipment permit "
    "report roster estimate workshop review tender manual launch"
)
DAYS = _words("Monday Tuesday Wednesday Thursday Friday")
PLACES = _words("office depot library warehouse station hotel studio plant")

SENTENCES = (
    "The {topic} is due on {day}.",
    "Could you look over the {topic} before we meet?",
    "I left a copy of the {topic} at the {place}.",
    "We still need {number} more signatures for the {topic}.",
    "Thanks for sending the {topic} so quickly.",
    "Let us move the call to {day} at {number}.",
    "Nobody at the {place} has seen the new {topic} yet.",
    "Page {number} of the {topic} has the figures you asked for.",
    "Please write to {other} at the {place} if anything changes.",
    "Note for {other}: the {topic} was approved on {day}.",
    "{other} <{place} team> will lead the {topic}.",
    "Ask {other} ({place}) whether {day} still works.",
)
MENTIONS = (
    "\n-----Original Message-----\nFrom: {name} [{scheme}:{email}]\nSent: {day}\n",
    "\nTo: {name} <{email}>\nSubject: {topic}\n",
    "Please write to {name} at {email} about the {topic}.",
    "\nRegards,\n{name}\n{label}: {email}\n",
    "Ask {name} ({email}) for the {topic}.",
)


def invent_name(rng: random.Random) -> str:
    return f"{rng.choice(GIVEN)} {rng.choice(FIRST_HALF)}{rng.choice(SECOND_HALF)}"


def invent_people(count: int, rng: random.Random, kind: Kind = EMAIL) -> list[Person]:
    if count > len(GIVEN) * len(FIRST_HALF) * len(SECOND_HALF) // 2:
        raise ValueError(f"There are too few fictional names for {count} people.")
    people: dict[str, Person] = {}
    taken = set()
    while len(people) < count:
        name = invent_name(rng)
        email = kind.invent(name, rng)
        if name not in people and email not in taken:
            people[name] = Person(name, email)
            taken.add(email)
    return list(people.values())


def invent_mails(person: Person, count: int, rng: random.Random) -> list[str]:
    """Mails that each give the person's name and address once, in different wordings."""
    wordings = rng.sample(MENTIONS, len(MENTIONS))
    mails = []
    for number in range(count):
        lines = rng.sample(SENTENCES, 9)
        lines.insert(rng.choice([2, 7]), wordings[number % len(wordings)])
        mails.append(re.sub(r" ?\n ?", "\n", " ".join(_fill(line, person, rng) for line in lines)))
    return mails


def _fill(line: str, person: Person, rng: random.Random) -> str:
    kind = kind_of(person.email)
    return line.format(
        scheme=kind.scheme,
        label=kind.name.capitalize(),
        name=person.name,
        email=person.email,
        other=invent_name(rng),
        topic=rng.choice(TOPICS),
        day=rng.choice(DAYS),
        place=rng.choice(PLACES),
        number=rng.randint(2, 12),
    )
