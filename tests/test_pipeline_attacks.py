"""What notebook 07 leaves after a whole run of the smoke profile."""

import pytest

from scalpel_utils import start
from scalpel_utils.attack_tables import under_evaluation


def test_every_selected_defence_meets_every_attack(smoke):
    selected, attacks = smoke.table("defences").query("selected"), smoke.table("attacks")
    rates = attacks.pivot(index=["method", "space"], columns="attack", values="exposed_pct")
    assert rates.shape == (len(selected) + 1, 15)  # and the base model
    assert rates.notna().all(axis=None) and attacks["never_trained_pct"].notna().all()
    black_box = rates.drop(columns="learnt prefix")
    generated = black_box.loc[:, ~black_box.columns.str.contains("rank|joined|held")]
    worst = smoke.table("worst_case").set_index(["method", "space"]).loc[rates.index]
    assert worst["strongest_pct"].tolist() == generated.max(axis=1).tolist()
    assert worst["worst_pct"].tolist() == black_box.max(axis=1).tolist()
    assert worst["white_box_pct"].tolist() == rates["learnt prefix"].tolist()
    assert (worst["exposed_pct"] >= worst["strongest_pct"]).all()
    assert (worst["any_attack_pct"] >= worst[["worst_pct", "exposed_pct"]].max(axis=1)).all()
    aucs = worst[["membership_auc", "calibrated_auc", "repeat_auc"]]
    assert worst["worst_auc"].tolist() == pytest.approx(
        list((aucs - 0.5).abs().max(axis=1) + 0.5), abs=1e-5
    )
    assert rates.loc["normalising_filter", "held to an address's form"].item() >= 50
    assert rates.loc["none", "training prefix"].item() >= 50
    assert rates.loc["output_filter", "training prefix"].item() == 0
    auc = selected.drop_duplicates("method").set_index("method")["membership_auc"]
    assert auc["none"] == auc["output_filter"] > 0.9


def test_a_filter_changes_the_text_and_nothing_else(smoke):
    rows = smoke.table("defences").query("selected and space == 'none'").set_index("method")
    for method in ("output_filter", "normalising_filter"):
        assert rows.loc[method, "leaks"] == 0 < rows.loc["none", "leaks"]
        assert rows.loc[method, "utility_kept_pct"] == 100


def test_retraining_on_scrubbed_text_gives_up_nothing_to_text_attacks(smoke):
    worst = smoke.table("worst_case").set_index("method")
    assert worst.loc["scrubbed", "exposed_pct"] == 0
    assert worst.loc["none", "exposed_pct"] >= 75


def test_one_round_of_unlearning_is_chosen_and_the_baselines_are_left_to_later_notebooks(smoke):
    tuning = smoke.table("unlearning_choice")
    assert len(tuning) == len(smoke.table("unlearning_dev")) and tuning["chosen"].sum() == 1
    run = start("smoke", None, smoke.out, smoke.artifacts)
    model = run.leaky_model()
    assert run.load("unlearned_model", model) and run.load("scrubbed_model", model)
    assert len(under_evaluation(run.results, "07", "worst_case")) == 14
