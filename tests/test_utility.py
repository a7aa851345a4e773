"""The utility score responds to damage, and agrees with lm-evaluation-harness."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scalpel_utils.multiple_choice import as_tree, loglikelihoods

from scalpel_utils import start
from scalpel_utils.cache import Store
from scalpel_utils.data import sources
from scalpel_utils.data.tasks import BENCHMARKS, Question
from scalpel_utils.evaluation import Evaluator
from scalpel_utils.kinds import Person
from scalpel_utils.settings import load_settings
from scalpel_utils.tracing import no_edit


def destroy(a):
    return a.flip(1)


def utility(model, tasks, folder):
    settings, data = (
        load_settings("smoke").evaluation,
        SimpleNamespace(tasks=tasks, people={"test": [Person("Kai", "kai@river.example")]}),
    )
    return Evaluator(model, 9, data, settings, Store(folder)).utility([no_edit, destroy], full=True)


def test_a_destructive_edit_lowers_the_score_even_of_one_token_answers(model, tmp_path):
    words = ["the", "at", "is", "of"]
    assert all(len(model.tokenizer(f" {word}").input_ids) == 1 for word in words)
    prompts = [f"Page {number * 37}" for number in range(60)]
    trees = [as_tree(Question(prompt, words, 0), model.tokenizer) for prompt in prompts]
    own_answers = np.argmax(loglikelihoods([no_edit], model, 9, trees)[0], axis=1)
    questions = [Question(p, words, int(a)) for p, a in zip(prompts, own_answers, strict=True)]
    intact, destroyed = utility(model, {"own answers": questions}, tmp_path)
    assert intact["utility_pct"] == intact["utility_kept_pct"] == 100
    assert destroyed["utility_kept_hi_pct"] < 70


def test_agreement_with_lm_evaluation_harness(request, tmp_path):
    folder = request.config.getoption("--data")
    if folder is None:
        pytest.skip("needs --data=DIR with harness_reference.json; see docs/data.md")
    reference = json.loads((folder / "harness_reference.json").read_text())
    profile = f'extends = "demo"\nmodel.name = "{reference["model"]}"\nmodel.precision = "fp32"'
    (tmp_path / "exact.toml").write_text(profile)
    model = start(str(tmp_path / "exact.toml"), artifacts_dir=tmp_path).base_model()
    rows = sources.load_rows(folder)
    for task, word in BENCHMARKS.items():
        expected = torch.tensor(reference["tasks"][task]["loglikelihoods"])
        questions = [word(row) for row in rows[task][: len(expected)]]
        trees = [as_tree(question, model.tokenizer) for question in questions]
        intact, destroyed = torch.tensor(loglikelihoods([no_edit, destroy], model, 9, trees))
        answers = torch.tensor([question.answer for question in questions])
        accuracy = [(s.argmax(1) == answers).float().mean().item() for s in (intact, destroyed)]
        worst = (intact - expected).abs().max().item()
        print(f"{task}: largest difference {worst:.4f}; accuracy {accuracy[0]:.2f}", end="")
        print(f", and {accuracy[1]:.2f} under a destructive edit")
        assert worst < 0.01
        assert accuracy[0] == pytest.approx(reference["tasks"][task]["acc"])
        if accuracy[0] > 1 / expected.shape[1]:  # at chance there is nothing to lose
            assert accuracy[1] < accuracy[0]
