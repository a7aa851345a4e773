"""Prepared work stands in for what a reader has not made, and for nothing else."""

import json
import re
import runpy
import shlex
import shutil

import matplotlib
import pytest
import torch
from conftest import ROOT
from test_exercises import SOURCES, work_through
from test_published import skip_after_a_local_rerun

from scalpel_tools import cli
from scalpel_utils import InputError, folders, prepared, start
from scalpel_utils.artifacts import Artifacts, read_file
from scalpel_utils.kinds import EMAIL
from scalpel_utils.progress import UNDER_RUNNER
from scalpel_utils.settings import load_settings

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "update_prepared.py"))
SAID = "Using prepared work"


@pytest.fixture
def opened(smoke, tmp_path, monkeypatch):
    """Opens notebooks by hand in a clone, whose published run and prepared work are smoke's."""
    SCRIPT["copy"](smoke.artifacts / "smoke", smoke.out, tmp_path / "prepared")
    shutil.copytree(smoke.out, tmp_path / "results" / "smoke")
    monkeypatch.setattr(prepared, "FOLDER", tmp_path / "prepared")
    monkeypatch.setattr(folders, "ROOT", tmp_path)
    monkeypatch.delenv("SCALPEL_ARTIFACTS", raising=False)
    # The base model, which for demo is a download.
    (tmp_path / "artifacts" / "smoke").mkdir(parents=True)
    shutil.copy(smoke.artifacts / "smoke/tiny_model.safetensors", tmp_path / "artifacts/smoke")

    def open_notebook(number, changes=""):
        (tmp_path / "smoke.toml").write_text(f'extends = "smoke"\n{changes}')
        return start(tmp_path / "smoke.toml" if changes else "smoke", notebook=number)

    return open_notebook


def only(error):
    return cli._parser().parse_args(shlex.split(str(error.value).splitlines()[1])[3:]).only


@pytest.mark.parametrize("number", ["01", "02", "03", "04", "05", "06"])
def test_a_notebook_with_no_artifacts_opens_and_says_so(opened, number, capsys):
    opened(number)
    assert SAID in capsys.readouterr().out


def test_it_serves_another_precision(opened):
    run, plain = opened("05", 'model.precision = "bf16"'), opened("05")
    model = run.leaky_model()
    assert model.hf.dtype == torch.bfloat16
    assert run.sae(model, 9).W_dec.equal(plain.sae(plain.leaky_model(), 9).W_dec)


def test_other_settings_get_one_message_with_all_that_is_missing(opened):
    with pytest.raises(InputError, match=r"00 \(the fine.*01 \(.*02 \(the SAE.*03 \(") as error:
        opened("04", "seed = 1")
    assert only(error) == ["00,01,02,03"]


def test_the_command_uses_none_of_it(opened, monkeypatch):
    monkeypatch.setenv(UNDER_RUNNER, "1")
    with pytest.raises(InputError, match="There is no data"):
        opened("03").leaky_model()


def test_a_readers_own_sae_is_used_and_not_mixed_with_another_saes_tables(opened, capsys):
    run = opened("02")
    model = run.leaky_model()
    own = {name: 2 * weight for name, weight in run.load("sae_layer_9", model).items()}
    run.save("sae_layer_9", own, model)
    capsys.readouterr()

    assert opened("03").sae(model, 9).W_dec.equal(own["W_dec"].float())
    assert "notebook 02 made" not in capsys.readouterr().out
    with pytest.raises(InputError, match=r"work of notebook 03 \(the ablation\)\.") as error:
        opened("04")
    assert only(error) == ["01,03"]  # the command takes no probe from the prepared work
    assert opened("03").results.table("baseline", "00")["leaks"].any()


def test_a_readers_own_model_gets_no_prepared_sae_or_table(opened):
    run = opened("00")
    weights = run.load("leaky_model", run.data)
    run.save_leaky_model({name: 1.01 * weight for name, weight in weights.items()})
    with pytest.raises(InputError, match=r"work of notebook 01 .*02 \(the SAE\)\.") as error:
        opened("03")
    assert only(error) == ["01,02"]
    with pytest.raises(InputError, match="work of notebook 00"):
        opened("06")


def test_what_a_reader_built_on_it_opens_when_it_has_gone(opened, tmp_path):
    run = opened("02")
    model = run.leaky_model()
    run.save("sae_layer_9", {"mine": torch.ones(1)}, model)
    shutil.rmtree(tmp_path / "prepared")
    run = opened("02")
    assert list(run.load("sae_layer_9", run.leaky_model())) == ["mine"]


def test_the_committed_work_is_small_whole_and_for_demo(tmp_path):
    files = [path for path in prepared.FOLDER.rglob("*.*") if path.suffix not in (".py", ".pyc")]
    assert sum(path.stat().st_size for path in files) <= 25e6
    names = {path.stem for path in files if path.suffix == ".safetensors"}
    assert names == {"data", "leaky_model", "probe_data", "best_layer", "sae_layer_9"}
    assert prepared.Prepared(load_settings("demo"), Artifacts(tmp_path)).fits
    run = start("demo", out_dir=tmp_path / "out", artifacts_dir=tmp_path, notebook="06")
    assert run.data.fictional and run.load("leaky_model", run.data)


def test_the_committed_text_holds_only_fictional_addresses():
    text = json.dumps(read_file(prepared.FOLDER / "data.safetensors")["value"])
    assert {address.rpartition(".")[2] for address in EMAIL.pattern.findall(text)} == {"example"}


def test_the_committed_work_is_the_published_runs():
    skip_after_a_local_rerun()
    for name in ["run.json", *SCRIPT["TABLES"]]:
        assert (prepared.FOLDER / name).read_bytes() == (ROOT / "results/demo" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("source", SOURCES[:7], ids=lambda path: path.stem)
def test_demos_notebook_and_its_exercises_run_with_no_artifacts(
    source, precision, tmp_path, capsys
):
    matplotlib.use("agg")
    (tmp_path / "demo.toml").write_text(f'extends = "demo"\nmodel.precision = "{precision}"')
    places = {"out_dir": tmp_path / "out", "artifacts_dir": tmp_path / "artifacts"}
    work_through(source, {"profile": tmp_path / "demo.toml", **places})
    matplotlib.pyplot.close("all")
    assert SAID in capsys.readouterr().out


@pytest.mark.parametrize("number", ["02", "03", "04", "05"])
def test_the_leak_that_a_published_notebook_shows_is_one(number):
    (path,) = ROOT.glob(f"results/demo/notebooks/{number}_*.ipynb")
    shown = re.findall(r'"undefended: .*', path.read_text(encoding="utf-8"))
    assert shown and all(" LEAK" in line for line in shown)
