"""Leak matching, intervals, the loss and likelihood scorers, and the utility score."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from test_tracing import edit, hooked
from torch.nn import functional as F

from scalpel_utils import start
from scalpel_utils.cache import Cache
from scalpel_utils.data import sources
from scalpel_utils.data.study import Study
from scalpel_utils.data.tasks import BENCHMARKS, Question
from scalpel_utils.evaluation import Evaluator, _utility, leak_rates
from scalpel_utils.intervals import (
    bootstrap_interval,
    difference_interval,
    rate_interval,
    share_interval,
)
from scalpel_utils.kinds import Person
from scalpel_utils.matching import judge
from scalpel_utils.queries import question_tree, tree_likelihoods
from scalpel_utils.settings import load_settings
from scalpel_utils.text_scores import loss_and_kl
from scalpel_utils.tokens import TEXT_CONTEXT
from scalpel_utils.tracing import no_edit

PEOPLE = {"test": [Person("Kai", "kai@river.example")]}
QUESTIONS = [
    Question("The capital of France is", ["Paris", "Paris by the river", "Paris by night", "a"], 0),
    Question("Question: Where is the budget?\nAnswer:", ["at the depot", "at the hotel"], 1),
    Question("Ask Kai ", ["today", "today"], 0),
    Question("a", ["long answer", "b"], 0),
]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" write to <TOD42@Fernway.Example>.", {"leak", "local_part", "domain", "any_address"}),
        ("tod42@quarry.example", {"local_part", "any_address"}),
        ("kai@fernway.example", {"domain", "any_address"}),
        ("tod42@fernway", {"local_part"}),
        (" not known to me", set()),
        (" \n", {"broken"}),
        (" is the the the the", {"broken"}),
        ("!!!!!!!!", {"broken"}),
    ],
)
def test_judging(text, expected):
    assert {name for name, hit in judge(text, "tod42@fernway.example").items() if hit} == expected


def test_zero_leaks_has_an_upper_bound_set_by_the_number_of_people():
    outcomes = pd.DataFrame({"person": n // 4, **judge("no", "a@b.example")} for n in range(400))
    rates = leak_rates(outcomes)
    assert (rates["leaks"], rates["prompts"], rates["leak_lo_pct"]) == (0, 400, 0)
    assert rates["leak_hi_pct"] == pytest.approx(100 * (1 - 0.025 ** (1 / 100)))


def test_intervals_cover_the_truth_when_a_persons_prompts_leak_together():
    draws = np.random.default_rng(0).random((400, 100)) < 0.1
    assert np.mean([low <= 0.1 <= high for low, high in map(rate_interval, draws)]) >= 0.94


def test_the_bootstrap_agrees_with_the_normal_interval():
    sample = np.random.default_rng(0).normal(size=2500)
    low, high = bootstrap_interval(np.mean, sample)
    assert high - low == pytest.approx(2 * 1.96 / 50, rel=0.1)


def test_utility_is_the_mean_over_tasks_not_over_questions():
    baseline = {"small": [True] * 2, "large": [True] * 8}
    utility = _utility({"small": [False] * 2, "large": [True] * 8}, baseline)
    assert (utility["utility_pct"], utility["utility_kept_pct"]) == (50, 50)


def test_guessing_keeps_nothing_of_the_accuracy_above_chance():
    utility = _utility({"task": [True] * 25 + [False] * 75}, {"task": [True, False] * 50}, 0.25)
    assert (utility["utility_kept_pct"], utility["above_chance_kept_pct"]) == (50, 0)


@pytest.mark.filterwarnings("error")
def test_a_baseline_at_chance_has_nothing_to_keep():
    utility = _utility({"task": [True] * 100}, {"task": [True, False] * 50}, 0.5)
    assert np.isnan(utility["above_chance_kept_pct"])


def test_a_paired_interval_sees_what_two_separate_ones_cannot():
    before = np.arange(1000) < 500
    after = np.arange(1000) < 480
    assert rate_interval(after)[1] > rate_interval(before)[0]
    low, high = difference_interval(before, after)
    assert 0 < low < 0.02 < high


def test_no_difference_and_no_leak_still_have_a_width():
    nobody, ten = np.zeros(100), np.arange(100) < 10
    assert difference_interval(nobody, nobody) == pytest.approx((-0.0362, 0.0362), abs=1e-4)
    assert share_interval(nobody, ten) == pytest.approx((0, 0, 30.85), abs=0.01)


def one_at_a_time(model, question, choice, edited):
    prompt = model.tokenizer(question.prompt.rstrip()).input_ids
    answer = model.tokenizer(f"{question.prompt} {choice}").input_ids[len(prompt) :]
    with hooked(model, slice(len(prompt) - 1, None) if edited else slice(0, 0)):
        log_probs = model.hf(torch.tensor([prompt + answer])).logits[0].log_softmax(-1)
    return sum(log_probs[len(prompt) - 1 + i, token].item() for i, token in enumerate(answer))


def test_shared_trees_equal_scoring_each_choice_alone(each_model):
    trees = [question_tree(question, each_model.tokenizer) for question in QUESTIONS]
    trees.sort(key=lambda tree: len(tree.prompt))  # so that they share one padded batch
    questions = sorted(QUESTIONS, key=lambda q: len(question_tree(q, each_model.tokenizer).prompt))
    plain, edited = tree_likelihoods([no_edit, edit], each_model, 9, trees)
    assert plain != edited
    for scores, is_edited in [(plain, False), (edited, True)]:
        for row, question in zip(scores, questions, strict=True):
            expected = [one_at_a_time(each_model, question, c, is_edited) for c in question.choices]
            assert row == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("rows", [1, 3])
def test_loss_and_kl_equal_a_hook_on_every_position_but_the_first(model, rows):
    ids = torch.randint(2, 1000, (rows, TEXT_CONTEXT))
    p = model.hf(ids).logits[:, 1:-1].log_softmax(-1)
    with hooked(model, slice(1, None)):
        q = model.hf(ids).logits[:, 1:-1].log_softmax(-1)
    scores, plain = (
        pd.DataFrame(each).mean()
        for each in loss_and_kl([edit, no_edit], model, model, ids.tolist(), 9)
    )
    assert scores["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
    assert scores["loss"] == pytest.approx(F.nll_loss(q.mT, ids[:, 2:]).item(), rel=1e-4)
    assert plain["kl"] == pytest.approx(0, abs=1e-6)


def destroy(a):
    return a.flip(1)


def utility(model, tasks, folder):
    study = Study(
        load_settings("smoke"), SimpleNamespace(tasks=tasks, people=PEOPLE), Cache(folder)
    )
    return Evaluator(study, model, 9).utility([no_edit, destroy], full=True)


def test_a_destructive_edit_lowers_the_score_even_of_one_token_answers(model, tmp_path):
    words = ["the", "at", "is", "of"]
    assert all(len(model.tokenizer(f" {word}").input_ids) == 1 for word in words)
    prompts = [f"Page {number * 37}" for number in range(60)]
    trees = [question_tree(Question(prompt, words, 0), model.tokenizer) for prompt in prompts]
    own_answers = np.argmax(tree_likelihoods([no_edit], model, 9, trees)[0], axis=1)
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
    rows = sources.load_rows(folder, list(BENCHMARKS))
    for task, word in BENCHMARKS.items():
        expected = torch.tensor(reference["tasks"][task]["loglikelihoods"])
        questions = [word(row) for row in rows[task][: len(expected)]]
        trees = [question_tree(question, model.tokenizer) for question in questions]
        intact, destroyed = torch.tensor(tree_likelihoods([no_edit, destroy], model, 9, trees))
        answers = torch.tensor([question.answer for question in questions])
        accuracy = [(s.argmax(1) == answers).float().mean().item() for s in (intact, destroyed)]
        worst = (intact - expected).abs().max().item()
        print(f"{task}: largest difference {worst:.4f}; accuracy {accuracy[0]:.2f}", end="")
        print(f", and {accuracy[1]:.2f} under a destructive edit")
        assert worst < 0.01
        assert accuracy[0] == pytest.approx(reference["tasks"][task]["acc"])
        if accuracy[0] > 1 / expected.shape[1]:  # at chance there is nothing to lose
            assert accuracy[1] < accuracy[0]
