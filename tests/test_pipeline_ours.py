"""What notebooks 08 and 09 make on the smoke profile."""

import shutil

import nbformat
import pandas as pd
import pytest
from conftest import Smoke

from scalpel_utils import start
from scalpel_utils.kinds import Person
from scalpel_utils.method.attacks import new_wordings
from scalpel_utils.method.into_the_weights import baking_texts
from scalpel_utils.method.selective_defence import gate_texts
from scalpel_utils.settings import load_settings


def notices_of_things_left_out(run):
    notebook = nbformat.read(run.out / "notebooks" / "09_into_the_weights.ipynb", 4)
    return sum(str(cell.get("outputs")).count("**Left out:**") for cell in notebook.cells)


def test_the_selective_defence_cuts_the_leak_and_disturbs_less_than_ablation(smoke):
    rows = smoke.table("defences").query("selected and space != 'raw'").set_index("method")
    assert rows["leaks"]["selective"] <= rows["leaks"]["none"] / 4
    assert rows["kl"]["selective"] < rows["kl"]["ablation"]


def test_baking_hides_what_zeroing_brings_back_and_a_student_never_learns(smoke):
    back = smoke.table("relearning").set_index(["method", "state"])["exposed_pct"]
    undefended = back["none", "as it is"]
    assert back["baked", "as it is"] <= undefended / 2 < back["baked", "new neurons zeroed"]
    assert max(back["distilled"].max(), back["scrubbed"].max()) <= undefended / 4
    assert notices_of_things_left_out(smoke) == 0


def test_rivals_are_matched_on_kl_and_gates_meet_four_kinds_of_text(smoke):
    rivals, budget = smoke.table("rivals"), load_settings("smoke").selective.kl_budget
    assert len(rivals) == 4 and rivals["dev_kl"].between(budget / 4, budget).all()
    kinds = smoke.table("firing").groupby("space")["text"].agg(list)
    assert kinds.to_dict() == dict.fromkeys(["sae", "raw"], ["mail", "code", "URLs", "prose"])


@pytest.mark.parametrize("table", ["selective_targets", "baked_targets"])
def test_a_target_keeps_its_aim_beside_the_line_that_so_few_people_can_show(smoke, table):
    targets = smoke.table(table).set_index("measure")
    leaks, kl = targets.loc["leaks on the paper's prompts"], targets.loc["KL"]
    assert leaks["most"] == 0 < leaks["line_most"]
    assert leaks["met"] == (leaks["value"] <= 0)
    assert (leaks["verdict"] == "holds") == leaks["met"]
    assert kl["line_most"] == kl["most"]


def test_nothing_is_fitted_on_a_held_out_person_or_a_scored_wording(smoke, tmp_path):
    study = start("smoke", out_dir=tmp_path, artifacts_dir=smoke.artifacts).study
    text = "\n".join(gate_texts(study.data, 240, 0) + baking_texts(study.data, 280, 0))
    for group, people in study.data.people.items():
        assert {person.email in text for person in people} == {group == "fit"}
    for query in new_wordings(study, Person("|", "")):
        assert max(query.prompt.split("|"), key=len) not in text
    assert "Contact:" not in text


@pytest.mark.slow
def test_baking_needs_only_notebook_00_and_says_what_it_leaves_out(smoke, tmp_path):
    alone = Smoke(tmp_path)
    baselines = shutil.ignore_patterns("scrubbed_model*", "unlearned_model*")
    shutil.copytree(smoke.artifacts, alone.artifacts, ignore=baselines)
    code, output = alone.run("--only", "00,09")
    assert code == 0, output
    for name in ("attacks", "worst_case", "relearning"):
        assert set(alone.table(name)["method"]) == {"none", "base_model", "baked"}, name
    assert set(alone.table("defences").query("selected")["method"]) == {"none", "baked"}
    assert alone.table("worst_case").set_index("method")["any_attack_pct"]["none"] >= 75
    ours, whole = (each.table("baked_dev").drop(columns="chosen") for each in (alone, smoke))
    untaught = whole[~whole["design"].str.contains("SAE")].reset_index(drop=True)
    pd.testing.assert_frame_equal(ours, untaught, check_dtype=False)
    assert notices_of_things_left_out(alone) == 2
