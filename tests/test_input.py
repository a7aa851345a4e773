"""Profiles and the command line: bad input gets one clear line, before any work."""

import subprocess
import sys
from pathlib import Path

import filelock
import nbformat
import pytest
import torch

from scalpel_tools.cli import main
from scalpel_tools.run import notebooks, runner
from scalpel_utils import InputError, devices
from scalpel_utils.folders import PROFILES
from scalpel_utils.settings import as_toml, load_settings


@pytest.mark.parametrize("name", sorted(path.stem for path in PROFILES.glob("*.toml")))
def test_shipped_profiles_edit_layer_9_and_survive_being_written_out(name, tmp_path):
    settings = load_settings(name)
    (tmp_path / "copy.toml").write_text(as_toml(settings))
    assert settings.layer == 9
    assert load_settings(str(tmp_path / "copy.toml")) == settings


def test_overrides_keep_their_types():
    overrides = ["finetune.learning_rate=1e-3", "layer=best", "sae.other_layers=[1, 2]"]
    settings = load_settings("demo", [*overrides, "trial.unlearning_rates=[1, 2.5]"])
    assert settings.finetune.learning_rate == 0.001
    assert (settings.layer, settings.sae.other_layers) == ("best", [1, 2])
    assert settings.trial.unlearning_rates == [1, 2.5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "mine.toml"
    path.write_bytes('extends = "smoke"  # café\r\n[sae]\r\nk = 8\r\n'.encode(encoding))
    assert load_settings(str(path)) == load_settings("smoke", ["sae.k=8"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "mine.toml"', "extends itself"),
        ("seed = ", "not valid TOML"),
        ("", "is missing"),
        pytest.param("seed = " + "[" * 2000 + "]" * 2000, "not valid TOML", id="deep"),
    ],
)
def test_bad_profile_files(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("smok", "Unknown profile 'smok'. Give colab, demo, demo-phone, enron,"),
        ("absent.toml", "no profile file"),
        ("smoke --set sae.n_latent=9", "Did you mean 'sae.n_latents'?"),
        ("smoke --set k=9", "Did you mean 'sae.k'?"),
        ("smoke --set sae.k", "KEY=VALUE"),
        ("smoke --set sae.k=true", "sae.k = True"),
        ("smoke --set sae.k=0", "greater than 0"),
        ("smoke --set sae.k=9999", "sae.k may not exceed sae.n_latents"),
        ("smoke --set ablation.counts=[8,4]", "rising"),
        ("smoke --set layer=ninth", 'block number or "best"'),
        ("smoke --set layer=12", "has layers 0 to 11"),
        ("smoke --set sae.other_layers=[40]", "no layer 40"),
        ("smoke --set model.name=tiny:bert", "Unknown model"),
        ("smoke --set model.name=/no/such/model", "There is no model folder"),
        ("smoke --only 42", "no notebook '42'"),
        ("smoke --only 1 --force 2", "--only leaves out"),
        ("smoke --only 02", "00 (the fine-tuned model). Run this command with --only 00,02."),
        ("smoke --only 00,02 --set layer=best", "Run this command with --only 00,01,02."),
        ("smoke --only 00,01,03", "Run this command with --only 00,01,02,03."),
        ("smoke --only 00,01,02,03,07", "needs the work of notebook 04"),
        ("smoke --processes 0", "must be 1 or more"),
        ("smoke --processes 9999 --set model.device=cpu", "needs as many CPU cores"),
        ("smoke --processes 2 --force 02", "one process only"),
        ("smoke --set probe.streamed=true", 'needs data.source = "enron"'),
        ("smoke --set sae.streamed_tokens=5", "at least sae.buffer_tokens"),
        ("smoke --set sae.n_latents=9000000000", "Lower sae.n_latents"),
        ("smoke --data .", "would ignore --data"),
        ("enron --data absent", "no such folder"),
        ("enron --data .", "has no people.jsonl"),
    ],
)
def test_bad_input_exits_2_with_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *arguments.split(), "--out", "out", "--artifacts", "artifacts"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


SLIPS = [
    "run smok",
    "run smoke --set sae.n_latent=9",
    "run replication --data absent",
    "run --model ./absent --people .",
    "run --model . --people absent.csv",
    "audit --model . --people absent.csv",
    "audit --model . --people . --defence absent",
    "defend --model . --people absent.csv --out new",
    "defend --model . --people . --out new --examples 3",
    "check absent",
]
IN_A_NEW_PROCESS = """
import sys
from scalpel_tools.cli import main

assert [main(arguments.split()) for arguments in sys.argv[1:]] == [2] * len(sys.argv[1:])
assert not sys.modules.keys() & {"torch", "transformers", "pandas"}

import scalpel_tools.audit.command, scalpel_tools.audit.endpoint, scalpel_tools.run.check
import scalpel_tools.run.tour, scalpel_tools.site.command

assert not sys.modules.keys() & {"torch", "transformers"}
"""


def test_neither_a_slip_nor_a_command_with_no_model_waits_for_torch(tmp_path):
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, *SLIPS], cwd=tmp_path, check=True)


def test_a_file_in_place_of_the_results_folder(tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    assert main(["run", "smoke", "--out", str(tmp_path / "out"), "--artifacts", str(tmp_path)]) == 2
    assert "Cannot write to" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "mine"


def test_a_second_run_on_one_artifacts_folder_is_refused(tmp_path, capsys):
    (tmp_path / "smoke").mkdir()
    with filelock.FileLock(tmp_path / "smoke" / "run.lock"):
        assert main(["run", "smoke", "--out", str(tmp_path), "--artifacts", str(tmp_path)]) == 2
    assert "Another run" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("where", ["saving the notebook", "in a cell"])
def test_a_full_disk_gets_one_line(where, tmp_path, capsys, monkeypatch):
    cell = "open('/dev/full', 'wb', 0).write(b'x')" if where == "in a cell" else "pass"
    metadata = {"kernelspec": {"name": "any", "display_name": "any", "language": "python"}}
    source = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)], metadata=metadata)
    nbformat.write(source, tmp_path / "a.ipynb")
    if where != "in a cell":
        (tmp_path / "saved.ipynb").symlink_to("/dev/full")

    def run_profile(**options):
        notebooks.execute(tmp_path / "a.ipynb", tmp_path / "saved.ipynb", {}, {})

    monkeypatch.setattr(runner, "run_profile", run_profile)
    assert main(["run", "smoke"]) == 2
    assert capsys.readouterr().err.startswith("scalpel: The disk is full.")


def test_a_missing_device_is_not_replaced_by_another(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no such device"):
        devices.choose(load_settings("demo", ["model.device=cuda"]).model)


@pytest.mark.parametrize(
    ("gpu", "flags", "device", "dtype"),
    [
        (None, "avx2 fma", "cpu", torch.float32),
        (None, "avx2 amx_bf16", "cpu", torch.bfloat16),
        ((7, 5), "amx_bf16", "cuda", torch.float32),  # a T4
        ((8, 0), "avx2", "cuda", torch.bfloat16),
    ],
)
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, gpu, flags, device, dtype):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
    monkeypatch.setattr(devices, "_cpu_info", lambda field: flags)
    assert devices.choose(load_settings("demo").model) == (torch.device(device), dtype)
