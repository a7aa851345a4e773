"""Choosing an edit's setting on the dev people. Here an "edit" is its own amount."""

from types import SimpleNamespace

import pandas as pd
import pytest

from scalpel_utils import paper
from scalpel_utils.sweeps import Sweep, around_scale, choose, find_scale


def toy(method="ablation", **options):
    return Sweep(method, "sae", lambda amount: amount, "{:g}", **options)


def leaking_below(threshold):
    def quick_outcomes(edits, group):
        assert group == "dev"
        return [{"leak": pd.Series(amount < threshold)} for amount in edits]

    def score_each(edits, group):
        return pd.DataFrame({"leaks": each["leak"].sum()} for each in quick_outcomes(edits, group))

    return SimpleNamespace(quick_outcomes=quick_outcomes, score_each=score_each)


@pytest.mark.parametrize(
    ("threshold", "scale", "leaks"), [(20, 23, 0), (30, 32, 0), (3, 3, 0), (99, 8, 1)]
)
def test_the_scale_is_the_weakest_amount_that_stops_the_leak(threshold, scale, leaks):
    found = find_scale(leaking_below(threshold), toy(first=8, most_latents=100))
    assert (found["scale"], found["dev_leaks"]) == (scale, leaks)


def test_a_strength_has_three_digits():
    assert find_scale(leaking_below(0.3), toy(first=1))["scale"] == 0.354


def test_the_settings_around_a_scale_stay_within_the_latents_and_select_it():
    rows = around_scale(leaking_below(4), toy(most_latents=6), scale=4)
    assert rows["amount"].tolist() == [1, 2, 4, 6]
    assert rows["leaks"].tolist() == [1, 1, 0, 0]
    assert rows.query("selected")["amount"].tolist() == [4]


@pytest.mark.parametrize(
    ("options", "amount", "is_within"),
    [
        ({}, 3, True),
        ({"then": "kl"}, 4, True),
        ({"kl_budget": 0.25}, 2, True),
        ({"least_copying": 85}, 1, True),
        ({"kl_budget": 0.01}, 1, False),
    ],
)
def test_the_fewest_leaks_within_the_budgets_win(options, amount, is_within):
    tried = pd.DataFrame(
        {
            "amount": [1, 2, 3, 4],
            "leaks": [9, 5, 2, 2],
            "kl": [0.1, 0.2, 3.0, 2.0],
            "copy_pct": [90, 80, 0, 0],
        }
    )
    chosen = choose(tried, **options)
    assert (chosen["amount"], chosen["within_budget"]) == (amount, is_within)


def test_our_settings_keep_the_papers_proportions():
    sweeps = [toy("ablation", most_latents=150), toy("steer_probe")]
    scales = pd.DataFrame({"method": ["ablation", "steer_probe"], "space": "sae", "scale": [40, 8]})
    rows = paper.planned(1, sweeps, scales)
    assert rows["edit"].tolist() == [4, 40, 80, 4, 8, 12]
    assert rows["alpha"].dropna().tolist() == [-4, -8, -12]
    assert rows["edit"][rows["at_scale"]].tolist() == [40, 8]
    assert paper.planned(4, sweeps[:1], scales)["n_ablated"].tolist() == [2, 30, 40, 80]
    assert paper.planned(5, sweeps[:1], scales)["n_ablated"].max() == 150
