"""No command replaces what another run, an earlier release or the user made."""

import gzip
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from conftest import ROOT
from nbformat.v4 import new_code_cell, new_notebook
from safetensors.torch import load_file, save_file

from scalpel_tools.cli import main
from scalpel_tools.replacing import move_in
from scalpel_tools.run import launch, notebooks, runner, tour
from scalpel_utils import InputError, folders, start
from scalpel_utils.errors import NotebookError
from scalpel_utils.records import read_record
from scalpel_utils.results import STAGING

STORED = ROOT / "tests" / "release" / "5abd0e3"
METADATA = {"kernelspec": {"name": "any", "display_name": "any", "language": "python"}}
SAVES = """
import pandas as pd
from scalpel_utils import start
run = start(profile, None, out_dir, artifacts_dir)
run.results.save_table("defences", pd.DataFrame({"seed": [run.settings.seed]}))
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files_in(folder)}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def execute_here(source, saved, parameters, env):
    """What a kernel would do, without the seconds that it takes to start."""
    notebook = nbformat.read(source, 4)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        exec(notebook.cells[0].source, dict(parameters))
    notebook.cells[0].execution_count = 1
    return notebook


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    """A checkout in a temporary folder, whose one notebook is the code that a test gives."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCALPEL_ARTIFACTS", raising=False)
    monkeypatch.setattr(folders, "ROOT", tmp_path)
    monkeypatch.setattr(runner, "NOTEBOOKS", tmp_path / "notebooks")
    (tmp_path / "notebooks").mkdir()

    def run(*arguments, code=SAVES, execute=execute_here):
        notebook = new_notebook(cells=[new_code_cell(code)], metadata=METADATA)
        nbformat.write(notebook, tmp_path / "notebooks" / "00_first.ipynb")
        with monkeypatch.context() as patch:
            patch.setattr(notebooks, "execute", execute)
            status = main(["run", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    def folder_of(*arguments):
        status, said = run(*arguments)
        assert status == 0, said
        return Path(said.partition("Results go to ")[2].splitlines()[0])

    return SimpleNamespace(run=run, folder_of=folder_of, results=tmp_path / "results")


def test_other_settings_and_a_users_profile_of_the_same_name_get_folders_of_their_own(project):
    shipped = project.folder_of("smoke")
    before = contents(shipped)
    Path("smoke.toml").write_text('extends = "smoke"\nseed = 1')
    mine, changed = project.folder_of("smoke.toml"), project.folder_of("smoke", "--set=seed=2")
    assert shipped == project.results / "smoke" and len({shipped, mine, changed}) == 3
    assert contents(shipped) == before
    assert (mine / "tables" / "defences.csv").read_text() == "seed\n1\n"
    assert project.folder_of("smoke.toml") == mine


def test_a_shipped_profiles_folder_is_kept_for_it_even_while_it_is_empty(project):
    assert project.folder_of("smoke", "--set=seed=2") != project.results / "smoke"


def test_settings_that_no_finished_notebook_has_read_may_still_change(project):
    out = project.folder_of("smoke", "--out=mine")
    changed = ["smoke", "--out=mine", "--set=baking.steps=7"]
    assert project.folder_of(*changed) == out
    record = json.loads((out / "run.json").read_text())
    record["notebooks"]["09_into_the_weights"] = record["notebooks"]["00_first"]
    write(out, {"run.json": json.dumps(record)})
    assert "baking.steps = 7, not" in project.run("smoke", "--out=mine")[1]


def test_a_second_model_in_the_same_place_leaves_the_first_ones_results(project):
    model = shutil.copytree(STORED / "model", Path("model"))
    own = ["smoke", "--model", "./model", "--people", STORED / "people.jsonl"]
    first = project.folder_of(*own)
    before = contents(first)
    weights = load_file(model / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, model / "model.safetensors")
    second = project.folder_of(*own)
    assert first.name == "own-smoke" and second != first and contents(first) == before
    assert read_record(first / "run.json")["inputs"] != read_record(second / "run.json")["inputs"]
    assert (second / ".gitignore").read_text() == "*\n"
    assert "another version of the model's files" in project.run(*own, "--out", first)[1]


def test_the_kernel_keeps_its_artifacts_where_the_runner_does(project):
    own = ["--model", STORED / "model", "--people", STORED / "people.jsonl"]
    assert project.run("smoke", *own, code=SAVES + "run.save('note', 1, None)")[0] == 0
    assert os.listdir("artifacts") == ["own-smoke"]
    assert Path("artifacts/own-smoke/note.safetensors").exists()


def test_another_corpus_gets_a_folder_of_its_own(project):
    own = ["smoke", "--model", STORED / "model", "--people", STORED / "people.jsonl"]
    found = set()
    for text in ("One mail.", "Another mail."):
        found.add(project.folder_of(*own, "--corpus", write(Path("mail"), {"a.txt": text})))
    assert len(found) == 2


def test_other_data_files_get_a_folder_of_their_own(project, folder):
    real = ["smoke", "--set=data.source=enron", "--data", folder]
    first = project.folder_of(*real)
    assert project.folder_of(*real) == first
    with gzip.open(folder / "people.jsonl.gz", "at") as file:
        file.write("\n")
    second = project.folder_of(*real)
    checksums = [read_record(each / "run.json")["sources"]["people"] for each in (first, second)]
    assert checksums[0] != checksums[1]


def test_an_out_that_holds_other_settings_results_is_refused_by_the_key(project):
    before = contents(project.folder_of("smoke", "--out=mine"))
    status, said = project.run("smoke", "--out=mine", "--set=sae.k=4")
    assert status == 2 and "sae.k = 16, not 4" in said and "[1/1]" not in said
    assert contents(Path("mine")) == before


@pytest.mark.parametrize("out", [".", "unrecorded", "artifacts/smoke"])
def test_an_out_whose_files_no_run_has_recorded_is_refused(project, out):
    write(Path("unrecorded"), {"tables/defences.csv": "mine"})
    assert project.run("smoke", "--out", out)[0] == 2
    assert Path("unrecorded/tables/defences.csv").read_text() == "mine"
    assert nbformat.read("notebooks/00_first.ipynb", 4).cells[0].execution_count is None


def test_a_folder_that_other_settings_take_during_the_run_is_left_to_them(project):
    theirs = project.folder_of("smoke", "--set=seed=2")
    taken = SAVES + f"import shutil; shutil.copytree({str(theirs)!r}, out_dir, dirs_exist_ok=True)"
    assert project.run("smoke", "--out=both", code=taken)[0] == 2
    assert contents(Path("both")) == contents(theirs)


def test_an_interrupted_notebook_leaves_the_earlier_results_whole(project):
    out = project.folder_of("smoke")
    before = contents(out)
    unfinished = SAVES.replace('"seed"', '"other"') + "raise KeyboardInterrupt"
    assert project.run("smoke", code=unfinished)[0] == 130
    assert contents(out) == before
    assert project.run("smoke", code="pass")[0] == 0
    assert (out / "tables" / "defences.csv").read_text() == "seed\n0\n"


def test_a_real_kernel_that_fails_leaves_the_earlier_results_whole(project):
    out = project.folder_of("smoke")
    before = contents(out)
    fails = f"import os; open(os.environ[{STAGING!r}] + '/half.csv', 'w').close(); 1 / 0"
    status, said = project.run("smoke", code=fails, execute=notebooks.execute)
    assert status == 1 and "ZeroDivisionError" in said
    assert contents(out) == before


def test_processes_that_share_a_notebook_write_no_results(project, monkeypatch, tmp_path):
    out = project.folder_of("smoke")
    before = contents(out)

    def share(source, saved, parameters, env, processes):
        for rank in range(processes):
            monkeypatch.setenv("RANK", str(rank))
            launch._work(source, saved, parameters, env, tmp_path)
        raise NotebookError("a process died")

    monkeypatch.setattr(launch, "share", share)
    monkeypatch.setattr(launch, "check", lambda *given: None)  # this machine may have one GPU
    other = SAVES.replace('"seed"', '"other"')
    assert project.run("smoke", "--processes=2", code=other)[0] == 1
    assert contents(out) == before
    assert len(list(Path("artifacts").rglob("defences.csv"))) == 2


@pytest.fixture
def staged(tmp_path):
    names = ["run.json", "tables/a.csv", "tables/b.csv"]
    return [write(tmp_path / text, dict.fromkeys(names, text)) for text in ("new", "old")]


def test_ctrl_c_cannot_split_the_move(staged, monkeypatch, request):
    # A shell starts a background job with Ctrl-C ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    new, out = staged
    wanted, rename = contents(new), Path.replace

    def interrupted(path, target):
        signal.raise_signal(signal.SIGINT)
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        move_in(new, out)
    assert contents(out) == wanted
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_another_file_system_that_fills_up_keeps_the_earlier_results(staged, monkeypatch):
    new, out = staged
    before, copy = contents(out), shutil.copyfile

    def across_file_systems(source, target):
        raise OSError(18, "Invalid cross-device link")

    def fills_up(source, target):
        copy(source, target)
        if source.name == "b.csv":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "rename", across_file_systems)
    monkeypatch.setattr(shutil, "copyfile", fills_up)
    with pytest.raises(InputError, match="No space left"):
        move_in(new, out)
    assert contents(out) == before


@pytest.fixture
def old_results(project):
    """Results of these settings, recorded as the release with tuned defences recorded them."""
    out = project.folder_of("smoke")
    record = json.loads((out / "run.json").read_text())
    record["settings"]["steering"]["strengths"] = [8.0]
    entry = record["notebooks"]["00_first"] | {"commit": "earlier", "digests": {"cells": "0"}}
    record["notebooks"] = {"03_ablation": entry}
    write(out, {"run.json": json.dumps(record), "tables/defences.csv": "tuned"})
    shutil.copytree(STORED / "defences" / "ablation", out / "defences" / "ablation")
    return out


def test_an_earlier_releases_results_are_copied_once_before_they_change(project, old_results):
    before = contents(old_results)
    status, said = project.run("smoke")
    (copy,) = old_results.glob("before-upgrade-*")
    assert status == 0 and str(copy) in said
    assert "before-upgrade" not in project.run("smoke")[1]
    assert contents(copy) == before | {Path(".gitignore"): b"*\n"}
    assert (old_results / "tables" / "defences.csv").read_text() == "seed\n0\n"


def test_each_notebooks_entry_names_its_commit_and_holds_no_digest(project, old_results):
    project.folder_of("smoke")
    entries = read_record(old_results / "run.json")["notebooks"]
    assert entries["03_ablation"]["commit"] == "earlier"
    assert "digests" not in entries["00_first"] | entries["03_ablation"]
    if (ROOT / ".git").exists() and shutil.which("git"):
        commit = entries["00_first"]["commit"].removesuffix("+changes")
        subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, check=True)


def test_a_notebook_opened_by_hand_keeps_out_of_the_runners_results(project, capsys):
    out = project.folder_of("smoke")
    before = contents(out)
    by_hand = {"profile": "smoke", "out_dir": None, "artifacts_dir": None}
    exec(SAVES.replace('"seed"', '"other"'), by_hand)
    assert contents(out) == before
    assert str(project.results / "smoke-by-hand") in capsys.readouterr().out
    assert (project.results / "smoke-by-hand" / "tables" / "defences.csv").exists()


def test_a_notebook_opened_by_hand_also_copies_an_earlier_releases_results(old_results):
    start("smoke", out_dir=old_results).results.save_json("tables/defences.csv", "new")
    (copy,) = old_results.glob("before-upgrade-*")
    assert (copy / "tables" / "defences.csv").read_text() == "tuned"


def saved_by_jupyter(path):
    notebook = nbformat.read(path, 4)
    notebook.metadata.language_info = {"name": "python", "version": "3.12.0"}
    nbformat.write(notebook, path)


def assert_refused(arguments, folder, capsys):
    before = contents(folder)
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    said, (line,) = (each.splitlines() for each in capsys.readouterr())
    assert "is not replaced" in line and not said
    assert contents(folder) == before


@pytest.fixture
def site(tmp_path):
    executed = new_notebook(cells=[new_code_cell("1", execution_count=1)])
    write(tmp_path / "results", {"notebooks/00_first.ipynb": nbformat.writes(executed)})
    return ["site", str(tmp_path / "results"), "--out", str(tmp_path / "site")]


@pytest.mark.parametrize("name", ["index.html", "00_first.html", "00_first.ipynb"])
def test_the_site_replaces_no_file_of_the_users(site, tmp_path, capsys, name):
    assert_refused(site, write(tmp_path / "site", {name: "mine"}), capsys)


def test_the_site_replaces_its_own_pages_and_not_a_notebook_edited_there(site, tmp_path, capsys):
    out = write(tmp_path / "site", {"about.html": "mine"})
    assert main(site) == 0
    page = (out / "index.html").read_text(encoding="utf-8")
    as_released = page.replace('<meta name="generator" content="scalpel site">', "")
    write(out, {"index.html": as_released})
    assert as_released != page and main(site) == 0
    assert (out / "index.html").read_text(encoding="utf-8") == page
    assert (out / "about.html").read_text() == "mine"
    saved_by_jupyter(out / "00_first.ipynb")
    assert_refused(site, out, capsys)


def test_a_report_replaces_only_an_audits_report(tmp_path, capsys):
    page = tmp_path / "report.html"
    audit = ["audit", "--model", STORED / "model", "--people", STORED / "people.jsonl"]
    audit = [*map(str, audit), "--report", str(page)]
    assert_refused(audit, write(tmp_path, {page.name: "<p>mine</p>"}), capsys)
    page.unlink()
    assert main(audit) == 1
    assert main([*audit, "--show-people"]) == 1
    report = page.read_text(encoding="utf-8")
    assert "This page holds personal data" in report

    costs = "<h2>What the defence costs</h2>"
    assert costs in (ROOT / "scalpel_tools" / "audit" / "report.html").read_text(encoding="utf-8")
    assert_refused(audit, write(tmp_path, {page.name: report + costs}), capsys)


@pytest.mark.parametrize("name", ["report.html", "model/config.json"])
def test_defend_replaces_nothing(tmp_path, capsys, name):
    own = ["--model", STORED / "model", "--people", STORED / "people.jsonl"]
    assert main(["defend", *map(str, own), "--out", str(write(tmp_path, {name: "mine"}))]) == 2
    assert "already holds" in capsys.readouterr().err


def test_the_tour_replaces_only_a_tour_that_it_executed(tmp_path, capsys, monkeypatch):
    out, published = tmp_path / "out", ROOT / "results" / "tour" / "tour.ipynb"
    command = ["tour", "--out", str(out), "--artifacts", str(tmp_path)]
    for text in ("mine", tour.SOURCE.read_text(encoding="utf-8")):
        assert_refused(command, write(out, {"tour.ipynb": text}), capsys)

    shutil.copy(published, out)
    monkeypatch.setattr(notebooks, "execute", lambda *given: nbformat.read(published, 4))
    assert [main(command), main(command)] == [0, 0]
    saved_by_jupyter(out / "tour.ipynb")
    assert_refused(command, out, capsys)
