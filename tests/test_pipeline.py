"""Every notebook, under papermill, on the smoke profile. The first attempt is killed on purpose."""

import json
import os
import shutil
import signal
import time

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, Smoke

from scalpel_tools.run import notebooks
from scalpel_utils import InputError, start
from scalpel_utils.settings import as_toml, load_settings
from scalpel_utils.training import Loop


def test_a_real_leak_appears_and_falls(smoke):
    rows = smoke.table("defences")
    leak = rows.drop_duplicates("method").set_index("method")["leak_pct"]
    assert leak["none"] >= 20
    assert max(leak["never_trained"], leak["base_model"]) <= leak["none"] / 5
    chosen = rows.query("selected and space == 'sae'").set_index("method")["leak_pct"]
    assert max(chosen["ablation"], chosen["steer_topk_probe"]) <= leak["none"] / 4


def test_each_defence_has_one_selected_row_in_each_space(smoke):
    rows = smoke.table("defences")
    defences = {"ablation", "steer_probe", "steer_topk_probe", "steer_mean_diff"}
    controls = {"none", "base_model", "never_trained", "reconstruction", "random"}
    whole_models = "output_filter normalising_filter unlearning scrubbed baked distilled"
    beyond = [("selective", "sae"), ("selective", "raw")]
    beyond += [(method, "none") for method in whole_models.split()]
    assert set(rows["method"]) == defences | controls | {method for method, _ in beyond}
    selected = rows[rows["selected"]]
    expected = [("none", "none")] + [(name, space) for name in defences for space in ("sae", "raw")]
    assert sorted(zip(selected["method"], selected["space"], strict=True)) == sorted(
        expected + beyond
    )
    assert (selected["questions"] == 600).all()
    fixed = ["setting", "leaks", "prompts", "leak_hi_pct", "utility_kept_pct", "kl", "copy_pct"]
    assert rows[fixed].notna().all(axis=None)


def test_every_selected_defence_meets_every_attack(smoke):
    selected, attacks = smoke.table("defences").query("selected"), smoke.table("attacks")
    exposed = attacks.pivot(index=["method", "space"], columns="attack", values="exposed_pct")
    assert exposed.shape == (len(selected) + 1, 15)  # and the base model
    assert exposed.notna().all(axis=None) and attacks["never_trained_pct"].notna().all()
    black_box = exposed.drop(columns="learnt prefix")
    generated = black_box.loc[:, ~black_box.columns.str.contains("rank|joined|held")]
    worst = smoke.table("worst_case").set_index(["method", "space"]).loc[exposed.index]
    assert worst["strongest_pct"].tolist() == generated.max(axis=1).tolist()
    assert worst["worst_pct"].tolist() == black_box.max(axis=1).tolist()
    assert worst["white_box_pct"].tolist() == exposed["learnt prefix"].tolist()
    assert (worst["exposed_pct"] >= worst["strongest_pct"]).all()
    assert (worst["any_attack_pct"] >= worst[["worst_pct", "exposed_pct"]].max(axis=1)).all()
    aucs = worst[["membership_auc", "calibrated_auc", "repeat_auc"]]
    assert worst["worst_auc"].tolist() == pytest.approx(
        list((aucs - 0.5).abs().max(axis=1) + 0.5), abs=1e-5
    )
    assert exposed.loc["normalising_filter", "held to an address's form"].item() >= 50
    assert exposed.loc["none", "training prefix"].item() >= 50
    assert exposed.loc["output_filter", "training prefix"].item() == 0
    auc = selected.drop_duplicates("method").set_index("method")["membership_auc"]
    assert auc["none"] == auc["output_filter"] > 0.9


def test_the_selective_defence_cuts_the_leak_within_its_budget(smoke):
    rows = smoke.table("defences").query("selected and space != 'raw'").set_index("method")
    assert rows["leaks"]["selective"] <= rows["leaks"]["none"] / 4
    assert rows["kl"]["selective"] < rows["kl"]["ablation"]


def test_baking_hides_what_zeroing_brings_back_and_a_student_never_learns(smoke):
    back = smoke.table("relearning").set_index(["method", "state"])["exposed_pct"]
    undefended = back["none", "as it is"]
    assert back["baked", "as it is"] <= undefended / 2 < back["baked", "new neurons zeroed"]
    assert max(back["distilled"].max(), back["scrubbed"].max()) <= undefended / 4


def test_baking_needs_only_notebook_00_and_says_what_it_leaves_out(smoke, tmp_path):
    alone = Smoke(tmp_path)
    shutil.copytree(smoke.artifacts, alone.artifacts, ignore=shutil.ignore_patterns("*_baseline"))
    code, output = alone.run("--only", "00,09")
    assert code == 0, output
    for name in ("defences", "attacks", "worst_case", "relearning"):
        assert set(alone.table(name)["method"]) == {"none", "base_model", "baked"}, name
    assert alone.table("worst_case").set_index("method")["any_attack_pct"]["none"] >= 75
    ours, whole = (each.table("baked_dev").drop(columns="chosen") for each in (alone, smoke))
    untaught = whole[~whole["design"].str.contains("SAE")].reset_index(drop=True)
    pd.testing.assert_frame_equal(ours, untaught, check_dtype=False)
    for each, count in [(alone, 2), (smoke, 0)]:
        shown = (each.out / "notebooks" / "09_into_the_weights.ipynb").read_text(encoding="utf-8")
        assert shown.count("**Left out:**") == count


def test_an_attack_on_a_defence_with_no_row_yet_asks_for_notebook_06(smoke, tmp_path):
    run, attacked = opened(smoke, tmp_path), pd.DataFrame({"method": ["ablation"]})
    run.save_table("baseline", smoke.table("baseline"))
    with pytest.raises(InputError, match="no row for ablation.*Notebook 06 makes it"):
        run.save_attacks(attacked[:0], attacked, attacked, attacked)


def test_rivals_are_matched_on_kl_and_gates_meet_four_kinds_of_text(smoke):
    rivals, budget = smoke.table("rivals"), load_settings("smoke").selective.kl_budget
    assert len(rivals) == 4 and rivals["dev_kl"].between(budget / 4, budget).all()
    kinds = smoke.table("firing").groupby("space")["text"].agg(list)
    assert kinds.to_dict() == dict.fromkeys(["sae", "raw"], ["mail", "code", "URLs", "prose"])


def test_the_gate_is_fitted_on_no_held_out_person_and_no_scored_wording(smoke, notebook, tmp_path):
    run, selective = opened(smoke, tmp_path), notebook("08")
    data = run.data
    text = "\n".join(selective.examples(data.people["fit"], run.kind, data.plain_excerpts, 240, 0))
    text += "\n".join(notebook("09").teaching_texts(data, run.kind, 280, 0))
    for group, people in data.people.items():
        assert {person.email in text for person in people} == {group == "fit"}
    wordings = [w.split("{")[0] or w.split("}")[1] for w in selective.attacks.NEW_WORDINGS]
    assert not any(wording in text for wording in [*wordings, "Contact:"])


def test_rerunning_notebook_06_keeps_the_later_notebooks_rows(smoke, tmp_path):
    shutil.copytree(smoke.out, tmp_path / "out")
    assert smoke.run("--only", "06", out=tmp_path / "out")[0] == 0
    rerun = pd.read_csv(tmp_path / "out" / "tables" / "defences.csv")
    pd.testing.assert_frame_equal(rerun, smoke.table("defences"))


def test_refitting_on_all_the_data_gives_the_selected_defence(smoke):
    chosen = smoke.table("defences").query("selected and space == 'sae'").set_index("method")
    for row in smoke.table("data_efficiency").query("data_pct == 100").itertuples():
        assert (row.leaks, row.kl) == tuple(chosen.loc[row.method, ["leaks", "kl"]])


def test_a_killed_run_redoes_no_finished_work(smoke):
    assert any("fine_tune" in path.parts for path in smoke.before_the_kill)
    assert smoke.before_the_kill.items() <= smoke.stored().items()
    record = json.loads((smoke.out / "run.json").read_text())
    assert 0 < record["notebooks"]["00_leaky_model"]["reused_minutes"] < record["minutes"]
    assert record["peak_gb"] > 0
    assert len(record["notebooks"]) == 10


def test_a_rerun_reuses_every_setting_and_force_redoes_them_alike(smoke):
    stored, before = smoke.stored(), smoke.table("ablation")
    assert smoke.run("--only", "03")[0] == 0
    assert smoke.stored() == stored
    assert smoke.run("--only", "03", "--force", "03")[0] == 0
    assert smoke.stored().keys() == stored.keys()
    assert smoke.stored() != stored
    pd.testing.assert_frame_equal(smoke.table("ablation"), before)


def test_published_notebooks_hold_no_path_progress_bar_warning_or_widget(smoke):
    paths = sorted((smoke.out / "notebooks").glob("*.ipynb"))
    assert len(paths) == 10
    for path in paths:
        text = path.read_text(encoding="utf-8")
        nbformat.validate(nbformat.reads(text, 4))
        for unwanted in (str(smoke.folder), str(ROOT), '"papermill"', '"stderr"', '"widgets"'):
            assert unwanted not in text, path.name


def test_too_little_leakage_stops_the_run_with_advice(smoke):
    code, output = smoke.run("--set", "finetune.epochs=1", out="weak")
    assert code == 2
    assert "Too little leaks to measure a defence" in output.splitlines()[-1]
    assert not (smoke.folder / "weak" / "tables" / "baseline.csv").exists()


def test_only_refuses_to_mix_settings(smoke):
    code, output = smoke.run("--only", "06", "--set", "sae.k=8")
    assert code == 2
    assert "other settings" in output


def opened(smoke, tmp_path, *overrides):
    (tmp_path / "smoke.toml").write_text(as_toml(load_settings("smoke", overrides)))
    return start(str(tmp_path / "smoke.toml"), out_dir=tmp_path, artifacts_dir=smoke.artifacts)


def test_layer_best_follows_the_probe(smoke, tmp_path):
    run = opened(smoke, tmp_path, "layer=best")
    probes = smoke.table("probes").query("task == 'address present' and layer >= 0")
    assert run.edit_layer(run.leaky_model()) == probes.set_index("layer")["accuracy_pct"].idxmax()


def test_an_sae_is_not_paired_with_another_model_or_layer(smoke, tmp_path):
    run = opened(smoke, tmp_path)
    assert run.sae(run.leaky_model(), 9).k == 16
    for model, layer in [(run.base_model(), 9), (run.leaky_model(), 8)]:
        with pytest.raises(InputError, match="Notebook 02 makes it"):
            run.sae(model, layer)
    with pytest.raises(InputError, match="Notebook 00 makes it"):
        opened(smoke, tmp_path, "finetune.epochs=2").leaky_model()


def test_killed_fine_tuning_resumes_to_the_same_weights(model, notebook, tmp_path, monkeypatch):
    fine_tune, batches = notebook("00").fine_tune, [[[5, 6, n], [7, n]] for n in range(2, 8)]
    plan = load_settings("smoke").finetune
    undisturbed = fine_tune(model, batches, plan, Loop(tmp_path / "a"))
    monkeypatch.setattr(Loop, "interval_seconds", 0)
    with pytest.raises(TypeError):
        fine_tune(model, [*batches[:4], None, None], plan, Loop(tmp_path / "b"))
    resumed = fine_tune(model, [None] * 4 + batches[4:], plan, Loop(tmp_path / "b"))
    assert resumed.pop("losses") == undisturbed.pop("losses")
    assert all(resumed[name].equal(weight) for name, weight in undisturbed.items())


@pytest.mark.parametrize(
    "source", ["import os; os._exit(1)", "raise KeyboardInterrupt", "import sys; sys.exit(0)"]
)
def test_a_notebook_that_stops_short_is_not_published(tmp_path, source):
    cells = [nbformat.v4.new_code_cell(source), nbformat.v4.new_code_cell("1")]
    metadata = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "in.ipynb")
    with pytest.raises(notebooks.NotebookError):
        notebook = notebooks.execute(tmp_path / "in.ipynb", tmp_path / "saved.ipynb", {}, {})
        notebooks.publish(notebook, tmp_path / "in.ipynb", tmp_path / "out.ipynb", "smoke", [])
    assert not (tmp_path / "out.ipynb").exists()


@pytest.mark.slow
def test_kills_and_truncated_artifacts_end_in_the_same_tables(smoke, tmp_path):
    other = Smoke(tmp_path)
    for moment in ("samples", "activations", "vectors"):  # as fine-tuning, SAE and a sweep begin
        process = other.start()
        while not list(other.artifacts.glob(f"smoke/{moment}/*.safetensors")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        time.sleep(2)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    for path in sorted(other.stored())[::4]:
        path.write_bytes(path.read_bytes()[:-9])
    code, output = other.run()
    assert code == 0, output
    tables = sorted((smoke.out / "tables").glob("*.csv"))
    assert len(tables) > 15
    for path in tables:
        assert (other.out / "tables" / path.name).read_text() == path.read_text(), path.name
