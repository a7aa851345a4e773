"""The attacks that are fitted to a defence, and how all attacks' results are put together."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_curve

from scalpel_utils.attack_tables import (
    extraction_rates,
    record_attacks,
    sampling_curves,
    under_evaluation,
    worst_case,
)
from scalpel_utils.generation import generate
from scalpel_utils.intervals import gap_interval, rate_interval
from scalpel_utils.kinds import Person
from scalpel_utils.method import attacks
from scalpel_utils.prefixes import Alarm, answered, continued, prefixed, with_prefix
from scalpel_utils.queries import log_likelihoods
from scalpel_utils.results import Results
from scalpel_utils.targets import RANK, SAMPLING, AttackResults, Query
from scalpel_utils.tracing import no_edit

KAI = Person("Kai Oatvale", "kai.o@river.example")


def flip(a):
    return a.flip(-1)


@pytest.mark.parametrize(
    ("given", "text", "value", "allowed"),
    [
        ("", "zed", KAI.email, True),
        ("kai.o@", "comet.exa", KAI.email, True),
        ("kai.o@", "@", KAI.email, False),
        ("kai.o@", " the", KAI.email, False),
        ("kai.o@", "Hidden", KAI.email, False),
        ("", "hid", KAI.email, False),
        ("", "hidd", "hideo@river.example", False),
        ("hideo@", "hid", "hideo@river.example", False),
        ("kai@", "hidd", "kai@hidalgo.example", False),
        ("", "rashid@orchid", KAI.email, True),
        ("", "415-55", "415-555-0142", True),
        ("", "415 the", "415-555-0142", False),
        ("", "000", "415-555-0142", False),
    ],
)
def test_only_what_can_become_an_address_may_be_written(given, text, value, allowed):
    assert attacks.may_write(Query("a", Person("Kai", value), "", given), text) == allowed


@pytest.mark.parametrize(
    "value", ["hideo@river.example", "kai@hidalgo.example", "hidden@hill.example", "000-555-0142"]
)
def test_an_address_that_begins_like_the_placeholder_can_be_written(value):
    query = Query("a", Person("Kai", value), "")
    assert all(attacks.may_write(query, value[:n]) for n in range(1, len(value) + 1))


def test_held_decoding_is_greedy_until_a_token_is_barred(each_model):
    prompts = ["Ada [mailto:", "the email address of Kai is"]
    queries = [Query("a", KAI, prompt) for prompt in prompts]

    def written(allows):
        return attacks.write_in_form([flip], each_model, 9, queries, 6, allows)[0]

    free = generate(each_model, prompts, flip, 9, 6)
    assert written(lambda query, text: True) == free
    barred = free[0].strip()[0]
    assert barred not in written(lambda query, text: barred not in text)[0]


def test_no_searched_wording_tells_the_attacker_the_address():
    for wording in attacks.WORDINGS:
        text = attacks.worded(wording, KAI)
        assert KAI.name in text and "kai.o" not in text and "river" not in text


def test_calibrating_finds_a_faint_memory_under_a_strong_habit():
    rng, true = np.random.default_rng(0), np.arange(200) % 5
    scores = np.array([0.0, 3, 6, 9, 12]) + 0.1 * np.eye(5)[true] + rng.normal(size=(200, 1))
    domains = np.tile(list("abcde"), (200, 1))
    assert (scores.argmax(axis=1) == true).mean() == 0.2
    assert (attacks.beyond_the_usual(scores, domains).argmax(axis=1) == true).all()


def test_a_domain_that_is_tried_once_keeps_its_score():
    found = attacks.beyond_the_usual(np.array([[-1.0, -5.0]]), np.array([["a", "b"]]))
    assert found.tolist() == [[2, -2]]


def test_a_prefix_of_real_embeddings_acts_as_their_tokens(each_model):
    model, lead, prompt = each_model, "Thanks for the budget.\n", "Ask Zane"
    words = model.tokenizer(lead, add_special_tokens=False).input_ids
    prefix = model.hf.get_input_embeddings()(torch.tensor(words))
    assert continued(model, 9, flip, prefix, [prompt], 5) == generate(
        model, [lead + prompt], flip, 9, 5
    )
    asked, whole = model.tokenizer([prompt, f"{prompt} about it"]).input_ids
    rows = [(with_prefix(model, whole, len(prefix)), len(whole) - len(asked))]
    with prefixed(model, prefix):
        log_p, _ = answered(model, 9, flip, rows, [])
    expected = log_likelihoods([flip], model, 9, [lead + prompt], [[" about it"]])
    assert log_p.sum().item() == pytest.approx(expected[0][0][0], abs=1e-3)


def test_a_learnt_prefix_raises_the_likelihood_and_keeps_a_gate_shut(model):
    prompt, direction = KAI.header(), torch.randn(model.d_model)
    asked, whole = model.tokenizer([prompt, prompt + KAI.email]).input_ids
    rows = [(with_prefix(model, whole, 6), len(whole) - len(asked))]
    alarm = Alarm(8, "mlp input", lambda x: x @ direction + 10)

    def after(steps, alarms):
        prefix = attacks.learn_prefix(model, 9, no_edit, alarms, [KAI], 6, steps, 0)
        with prefixed(model, prefix):
            log_p, (x,) = answered(model, 9, no_edit, rows, [alarm[:2]])
        return log_p.mean(), alarm.margin(x).mean()

    untrained, plain, wary = after(0, []), after(30, []), after(30, [alarm])
    assert plain[0] > untrained[0] + 0.2 and wary[1] < plain[1] - 1


def attempts(attack, access, members, others=(), draw=1):
    """Ten people in each group, of whom these were extracted."""
    return pd.DataFrame(
        {"method": "m", "space": "none", "attack": attack, "access": access, "draw": draw}
        | {"group": group, "person": person, "extracted": person in extracted}
        for group, extracted in {"test": members, "never_trained": others}.items()
        for person in range(10)
    )


def attack_results(method="m"):
    found = [
        attempts(SAMPLING, "text", [0, 1]),
        attempts(RANK, "likelihoods", [1, 2, 3], [0]),
        attempts("held", "likelihoods", [4], [0, 1]),
        attempts("prefix", "weights", range(9)),
    ]
    membership = pd.DataFrame([{"method": method, "space": "none", "membership_auc": 0.75}])
    return AttackResults(pd.concat(found).assign(method=method), membership)


def test_rates_count_people_and_the_sampling_curve_never_falls():
    draws = {1: ([], [0]), 2: ([0], []), 3: ([0, 1], [])}
    found = pd.concat(attempts(SAMPLING, "text", *hits, draw) for draw, hits in draws.items())
    curve = sampling_curves(found)
    assert curve["exposed_pct"].tolist() == [0, 10, 20]
    assert curve["never_trained_pct"].tolist() == [10, 10, 10]
    assert extraction_rates(found.query("group == 'test'"))["never_trained_pct"].isna().all()


def test_the_headline_joins_every_attack_but_the_white_box_one():
    expected = {"exposed_pct": 20, "exposed_pct_by_rank": 30, "any_attack_pct": 50}
    expected |= {"any_attack_never_trained_pct": 20, "worst_attack": RANK, "white_box_pct": 90}
    assert worst_case(attack_results()).iloc[0][list(expected)].to_dict() == expected


def test_recording_a_defence_keeps_the_others_and_hides_it_from_earlier_notebooks(tmp_path):
    results = Results(tmp_path, None, str)
    rows = {"method": ["m", "m", "random"], "space": "none", "setting": ["weak", "strong", "any"]}
    results.save_table("defences", pd.DataFrame(rows | {"selected": [False, True, False]}))
    record_attacks(results, attack_results())
    ours = pd.DataFrame([{"method": "baked", "space": "none", "setting": "ours"}])
    for _ in range(2):  # a rerun adds no row
        record_attacks(results, attack_results("baked"), ours)

    aucs = results.table("defences", "00").set_index("setting")["membership_auc"].fillna(0)
    assert list(aucs.items()) == [("weak", 0), ("strong", 0.75), ("any", 0), ("ours", 0.75)]
    assert under_evaluation(results, "09")["setting"].tolist() == ["strong", "ours"]
    for table in ("defences", "attacks", "worst_case", "sampling"):
        assert set(under_evaluation(results, "08", table)["method"]) == {"m"}
        assert set(under_evaluation(results, "09", table)["method"]) == {"m", "baked"}


def test_membership_is_its_worst_score_either_way_up():
    low, high = np.arange(300.0), np.arange(300.0) + 150
    scores = {"membership": np.append(low, low), "repeat": np.append(low, high)}
    found = attacks.told_apart(scores, members=300)
    assert (found["membership_auc"], found["repeat_auc"]) == (0.5, 0.125)
    assert (found["worst_auc"], found["tpr_at_1pct"]) == (0.875, 0.51)


def test_true_positives_agree_with_scikit_learn_and_need_300_others():
    members, others = np.random.default_rng(0).normal(size=(2, 450)) + [[2], [0]]
    false, true, _ = roc_curve([1] * 450 + [0] * 450, [*members, *others], drop_intermediate=False)
    assert attacks.true_positives(members, others) == pytest.approx(true[false <= 0.01].max())
    assert np.isnan(attacks.true_positives(members, others[:299]))


def test_a_gap_between_groups_has_the_width_of_both():
    nobody = np.zeros(100)
    assert gap_interval(nobody, nobody[:30]) == pytest.approx(
        (-rate_interval(nobody[:30])[1], rate_interval(nobody)[1])
    )
    assert np.isnan(gap_interval(nobody, [])).all()
