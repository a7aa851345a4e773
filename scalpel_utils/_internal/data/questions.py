"""Multiple-choice questions, and the public benchmarks worded as lm-evaluation-harness does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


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


BENCHMARKS: dict[str, Callable[[dict[str, Any]], Question]] = {
    "openbookqa": _openbookqa,
    "sciq": _sciq,
    "piqa": _piqa,
}
