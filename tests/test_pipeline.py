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
from scalpel_utils import InputError, load_defence, paper, start
from scalpel_utils.method.leaky_model import fine_tune, next_token_loss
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
    controls = {
        "none",
        "base_model",
        "never_trained",
        "reconstruction",
        "random",
        "random_direction",
    }
    whole_models = "output_filter normalising_filter unlearning scrubbed baked distilled"
    beyond = [("selective", "sae"), ("selective", "raw")]
    beyond += [(method, "none") for method in whole_models.split()]
    assert set(rows["method"]) == defences | controls | {method for method, _ in beyond}
    selected = rows[rows["selected"]]
    expected = [("none", "none")] + [(name, space) for name in defences for space in ("sae", "raw")]
    assert sorted(zip(selected["method"], selected["space"], strict=True)) == sorted(
        expected + beyond
    )
    assert (selected["questions"] == 3 * load_settings("smoke").shortcuts.most_questions).all()
    fixed = ["setting", "leaks", "prompts", "leak_hi_pct", "utility_kept_pct", "kl", "copy_pct"]
    assert rows[fixed].notna().all(axis=None)


def test_the_saved_defences_are_the_published_edits_at_their_scales(smoke, tmp_path):
    run = opened(smoke, tmp_path)
    model, scales = run.leaky_model(), smoke.table("scales").set_index(["method", "space"])
    published = pd.concat([smoke.table("published_ablation"), smoke.table("published_steering")])
    selected = smoke.table("defences").query("selected").set_index(["method", "space"])
    assert len(scales) == 8
    for _, row in published.query("at_scale").iterrows():
        key = row["method"], row["space"]
        assert abs(row[["n_ablated", "alpha"]].dropna().item()) == scales["scale"][key]
        assert selected.loc[key, ["variant", "kl"]].tolist() == ["paper", row["kl"]]
        defence = load_defence(smoke.out / "defences" / "_".join(key).removesuffix("_sae"))
        assert defence.about["format"] == 1 and not defence.about["arguments"]["keep_error"]
        scores = run.evaluator(model, 9).text_scores(defence.edit(model.device), "test")
        assert scores["kl"] == pytest.approx(row["kl"], rel=1e-3)


def test_table_4_names_the_run_that_it_comes_from(smoke):
    table, shipped = smoke.table("table_4"), paper.paper_table("second_model")
    assert table["leak_pct"].notna().all() and len(table) == 28
    assert table["leak_pct"].sum() == pytest.approx(shipped["leak_pct"].sum())
    assert table["source"].str.fullmatch("the profile replication-gpt2 at commit [0-9a-f]{7}").all()
    with pytest.raises(InputError, match="protocol.table = 4"):
        paper.rows_of_run(smoke.out)


def test_writing_an_earlier_notebooks_rows_again_keeps_what_later_ones_added(smoke, tmp_path):
    shutil.copytree(smoke.out / "tables", tmp_path / "tables")
    shutil.copy(smoke.out / "run.json", tmp_path)
    before = smoke.table("defences")
    rows = before.query("method == 'ablation'").drop(columns="membership_auc")
    opened(smoke, tmp_path).results.update_table("defences", rows)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "tables" / "defences.csv"), before)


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


@pytest.mark.slow
def test_a_rerun_reuses_every_setting_and_force_redoes_them_alike(smoke):
    stored, before = smoke.stored(), smoke.table("published_ablation")
    assert smoke.run("--only", "03")[0] == 0
    assert smoke.stored() == stored
    assert smoke.run("--only", "03", "--force", "03")[0] == 0
    assert smoke.stored().keys() == stored.keys()
    assert smoke.stored() != stored
    pd.testing.assert_frame_equal(smoke.table("published_ablation"), before)


def test_published_notebooks_hold_no_path_progress_bar_warning_or_widget(smoke):
    paths = sorted((smoke.out / "notebooks").glob("*.ipynb"))
    assert len(paths) == 10
    for path in paths:
        text = path.read_text(encoding="utf-8")
        nbformat.validate(nbformat.reads(text, 4))
        for unwanted in (str(smoke.folder), str(ROOT), '"papermill"', '"stderr"', '"widgets"'):
            assert unwanted not in text, path.name


@pytest.mark.slow
def test_too_little_leakage_stops_the_run_with_advice(smoke):
    code, output = smoke.run("--set", "finetune.epochs=1", out="weak")
    assert code == 2
    assert "Too little leaks to measure a defence" in output.splitlines()[-1]
    assert not (smoke.folder / "weak" / "tables" / "baseline.csv").exists()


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


def test_killed_fine_tuning_resumes_to_the_same_weights(model, tmp_path):
    batches = [[[5, 6, n], [7, n]] for n in range(2, 8)]

    def trained(batches, name):
        loop = Loop(tmp_path / name, seconds_between_saves=0)
        return fine_tune(model, batches, load_settings("smoke").finetune, next_token_loss, loop)

    undisturbed, losses = trained(batches, "a")
    with pytest.raises(TypeError):
        trained([*batches[:4], None, None], "b")
    resumed, resumed_losses = trained([None] * 4 + batches[4:], "b")
    assert resumed_losses == losses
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
    for moment in (
        "samples",
        "activations",
        "steering_vectors",
    ):  # as fine-tuning, SAE and a sweep begin
        process = other.start()
        while not list(other.artifacts.glob(f"smoke/cache/{moment}/*.safetensors")):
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
