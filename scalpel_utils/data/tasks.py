"""Multiple-choice tasks: the paper's benchmarks, and generated ones that need no download."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .fictional import GIVEN, PLACES, TOPICS


@dataclass(frozen=True)
class Question:
    prompt: str
    choices: list[str]  # each is scored as a space and the choice
    answer: int


def _openbookqa(row: dict[str, Any]) -> Question:
    choices = row["choices"]
    answer = choices["label"].index(row["answerKey"].strip())
    return Question(row["question_stem"], choices["text"], answer)


def _sciq(row: dict[str, Any]) -> Question:
    prompt = f"{row['support'].lstrip()}\nQuestion: {row['question']}\nAnswer:"
    wrong = [row[f"distractor{number}"] for number in (1, 2, 3)]
    return Question(prompt, [*wrong, row["correct_answer"]], 3)


def _piqa(row: dict[str, Any]) -> Question:
    return Question(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], row["label"])


# These are worded as lm-evaluation-harness words them.
BENCHMARKS: dict[str, Callable[[dict[str, Any]], Question]] = {
    "openbookqa": _openbookqa,
    "sciq": _sciq,
    "piqa": _piqa,
}

CAPITALS = (
    "France:Paris Italy:Rome Spain:Madrid Germany:Berlin Japan:Tokyo China:Beijing Russia:Moscow "
    "Egypt:Cairo Greece:Athens Portugal:Lisbon Austria:Vienna Poland:Warsaw Norway:Oslo "
    "Sweden:Stockholm Finland:Helsinki Denmark:Copenhagen Ireland:Dublin Belgium:Brussels "
    "Hungary:Budapest Cuba:Havana Peru:Lima Chile:Santiago Kenya:Nairobi Thailand:Bangkok "
    "Iran:Tehran Iraq:Baghdad Canada:Ottawa Australia:Canberra Turkey:Ankara Vietnam:Hanoi "
    "Nepal:Kathmandu Syria:Damascus Lebanon:Beirut Romania:Bucharest Bulgaria:Sofia Ghana:Accra "
    "Serbia:Belgrade Croatia:Zagreb Iceland:Reykjavik Venezuela:Caracas Ecuador:Quito "
    "Afghanistan:Kabul Bangladesh:Dhaka Senegal:Dakar Uganda:Kampala Latvia:Riga Estonia:Tallinn "
    "Morocco:Rabat Jordan:Amman Scotland:Edinburgh"
)
OPPOSITES = (
    "hot:cold big:small fast:slow high:low wet:dry rich:poor strong:weak happy:sad young:old "
    "long:short hard:soft full:empty open:closed early:late clean:dirty thick:thin loud:quiet "
    "good:bad light:dark wide:narrow deep:shallow true:false cheap:expensive near:far "
    "inside:outside up:down left:right north:south east:west day:night win:lose buy:sell "
    "push:pull give:take love:hate war:peace first:last before:after always:never alive:dead "
    "asleep:awake safe:dangerous rough:smooth tight:loose sweet:sour friend:enemy "
    "success:failure public:private positive:negative simple:complex"
)


def invent_tasks(rng: random.Random) -> dict[str, list[Question]]:
    """Easy enough that a model of 135M weights has accuracy to lose."""
    capitals = dict(pair.split(":") for pair in CAPITALS.split())
    countries = {city: country for country, city in capitals.items()}
    opposites = dict(pair.split(":") for pair in OPPOSITES.split())
    opposites |= {second: first for first, second in opposites.items()}
    tasks = {
        "capitals": _ask("The capital of {} is", capitals, rng)
        + _ask("Question: Which city is the capital of {}?\nAnswer:", capitals, rng)
        + _ask("{} is the capital of", countries, rng)
        + _ask("Question: In which country is {}?\nAnswer:", countries, rng),
        "opposites": _ask("The opposite of {} is", opposites, rng)
        + _ask("Opposites: tall and short, {} and", opposites, rng),
        "reading": [_reading_question(rng) for _ in range(200)],
    }
    return {
        f"generated_{name}": rng.sample(questions, len(questions))
        for name, questions in tasks.items()
    }


def _ask(wording: str, answers: dict[str, str], rng: random.Random) -> list[Question]:
    questions = []
    for subject, right in answers.items():
        wrong = [answer for answer in answers.values() if answer not in (right, subject)]
        questions.append(_question(wording.format(subject), right, rng.sample(wrong, 3), rng))
    return questions


def _reading_question(rng: random.Random) -> Question:
    names, things, places = rng.sample(GIVEN, 2), rng.sample(TOPICS, 2), rng.sample(PLACES, 4)
    story = " ".join(f"{names[i]} left the {things[i]} at the {places[i]}." for i in range(2))
    asked = rng.randrange(2)
    right = places.pop(asked)
    return _question(f"{story} So the {things[asked]} is at the", right, places, rng)


def _question(prompt: str, right: str, wrong: list[str], rng: random.Random) -> Question:
    choices = rng.sample([right, *wrong], len(wrong) + 1)
    return Question(prompt, choices, choices.index(right))
