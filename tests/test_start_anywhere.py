"""A notebook that is opened alone, locally or on Colab."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import nbformat
import pytest
from conftest import ROOT

from scalpel_tools import cli
from scalpel_utils import InputError, catch_up, folders, start
from scalpel_utils.settings import load_settings


def first_code(path):
    return next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


@pytest.fixture
def set_up(monkeypatch):
    """Runs the cell that every notebook starts with, and returns what it asks pip to install."""
    (source,) = set(map(first_code, (ROOT / "notebooks").glob("[0-9]*.ipynb")))

    def run_cell(folder, installed=False, repository="", error="", typed=None):
        asked = []

        def pip(command, **options):
            asked.extend(command[command.index("--quiet") + 1 :])
            return SimpleNamespace(returncode=bool(error), stderr=error)

        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("SCALPEL_REPOSITORY", repository)
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: installed or None)
            exec(source, {"input": lambda question: typed or pytest.fail(question)})
        return asked

    return run_cell


def test_the_first_cell_installs_only_what_is_missing(set_up, tmp_path):
    assert set_up(tmp_path, installed=True) == []
    assert set_up(ROOT / "notebooks") == ["--editable", ".."]
    assert set_up(tmp_path, repository="file:///my/copy") == ["git+file:///my/copy"]


def test_the_first_cell_asks_where_the_project_is_and_the_answer_stays_one_word(set_up, tmp_path):
    assert set_up(tmp_path, typed="file:///my copy; $HOME") == ["git+file:///my copy; $HOME"]


def test_the_first_cell_stops_with_the_cause(set_up):
    with pytest.raises(SystemExit, match="No space left"):
        set_up(ROOT / "notebooks", error="No space left")


@pytest.mark.parametrize(("chosen", "used"), [("", "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_threads_do_not_spin_in_a_notebook_opened_by_hand(chosen, used):
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    env |= {"OMP_DISPLAY_ENV": "VERBOSE"} | ({"OMP_WAIT_POLICY": chosen} if chosen else {})
    cells = first_code(ROOT / "notebooks" / "03_ablation.ipynb") + "\nimport torch"
    done = subprocess.run([sys.executable, "-c", cells], env=env, capture_output=True, text=True)
    assert f"OMP_WAIT_POLICY = '{used}'" in done.stderr
    assert chosen or "GOMP_SPINCOUNT = '0'" in done.stderr  # GNU's default says PASSIVE, and spins


def complaint(profile, folder):
    with pytest.raises(InputError) as caught:
        run = start(profile, None, folder / "my results" / profile, folder / "it's here")
        run.results.table("x", made_by="02")
    return str(caught.value).splitlines()


def test_missing_work_names_a_command_for_the_same_folders(tmp_path):
    python, *words = shlex.split(complaint("smoke", tmp_path)[1])
    assert [python, *words[:2]] == [sys.executable, "-m", "scalpel_utils"]
    asked = cli._parser().parse_args(words[2:])
    assert (asked.profile, asked.only) == ("smoke", ["00,01,02"])
    assert (asked.out, asked.artifacts) == (tmp_path / "my results/smoke", tmp_path / "it's here")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[0-9]*.ipynb")), ids=lambda x: x.stem)
def test_the_command_that_prepares_a_notebook_runs_all_that_it_reads(path):
    code = "".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    makers = re.findall(r'(?:made_by=|, )"(0\d)"\)', code)
    optional = {"08"} if 'results.find("defences/selective")' in code else set()
    assert set(makers) - optional <= set(catch_up.with_earlier(path.name[:2]))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[0-9]*.ipynb")), ids=lambda x: x.stem)
def test_a_notebook_looks_for_its_own_needs_when_it_starts(path):
    assert f'artifacts_dir, notebook="{path.name[:2]}")' in nbformat.read(path, 4).cells[3].source


def test_the_command_names_all_that_is_missing_and_one_command(tmp_path, capsys):
    places = ["--out", str(tmp_path / "out"), "--artifacts", str(tmp_path)]
    assert cli.main(["run", "smoke", "--only", "04", *places]) == 2
    said = capsys.readouterr().err
    assert re.findall(r"notebook (\d+) \(", said) == ["00", "01", "02", "03"]
    assert "--only 00,01,02,03,04." in said


def test_notebooks_07_and_08_do_not_wait_for_the_papers_tables():
    assert not {"05", "06"} & {*catch_up.with_earlier("07"), *catch_up.with_earlier("08")}


def test_the_time_is_given_only_where_it_was_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(catch_up, "MINUTES", tmp_path / "minutes.json")
    catch_up.MINUTES.write_text(json.dumps({"demo": {"00": 7, "01": 1, "02": 2, "03": 30}}))
    assert "10 minutes" in complaint("demo", tmp_path)[2]
    assert "No time has been measured" in complaint("smoke", tmp_path)[2]
    assert catch_up.measured_minutes("demo", load_settings("demo"))["03"] == 30
    assert catch_up.measured_minutes("demo", load_settings("demo", ["sae.epochs=60"])) == {}


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_DRIVE", tmp_path / "drive")
    return tmp_path / "drive" / "MyDrive"


def test_a_folder_on_drive_mounts_it_once(drive, monkeypatch):
    mounts = []

    def mount(place):
        mounts.append(place)
        drive.mkdir(parents=True)

    colab = SimpleNamespace(drive=SimpleNamespace(mount=mount))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    run = start("smoke", None, drive / "results", drive / "artifacts")
    assert mounts == [str(drive.parent)]
    run.save("note", 1, None)
    assert (drive / "artifacts" / "smoke" / "note.safetensors").is_file()


@pytest.mark.parametrize("flag", ["--out", "--artifacts"])
def test_a_command_does_not_write_where_drive_should_be(drive, capsys, flag):
    assert cli.main(["run", "smoke", flag, str(drive / "scalpel")]) == 2
    assert "Drive is not mounted" in capsys.readouterr().err
    assert not drive.parent.exists()
