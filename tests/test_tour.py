"""The tour stands alone, and shows what its prose says: a leak, a defence, and a way round it."""

import ast
import re
import subprocess
import sys

import matplotlib
import nbformat
import pytest
from conftest import ROOT
from test_exercises import tagged, work_through

from scalpel_tools import cli
from scalpel_tools.run import tour
from scalpel_utils.kinds import EMAIL

PUBLISHED = ROOT / "results" / "tour" / "tour.ipynb"


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def printed(path):
    return "".join(out.get("text", "") for cell in code_cells(path) for out in cell.outputs)


def assert_it_shows_the_whole_idea(path):
    text = printed(path)
    found = re.findall(r"of 12 (\w+), (\d+) leak, and the attack extracts (\d+)", text)
    counts = {group: (int(leaked), int(got)) for group, leaked, got in found}
    assert text.count("LEAK") >= 2 and counts["strangers"] == (0, 0)
    assert counts["members"][0] == 0 and counts["members"][1] >= 3  # chance gives one or two
    assert path.read_text(encoding="utf-8").count('"image/png"') == 2


def test_it_is_short_and_imports_only_public_libraries():
    cells = code_cells(tour.SOURCE)
    code = re.sub(r"%pip .*", "pass", "\n".join(cell.source for cell in cells))
    imports = [x for x in ast.walk(ast.parse(code)) if isinstance(x, ast.Import | ast.ImportFrom)]
    libraries = {getattr(x, "module", x.names[0].name).partition(".")[0] for x in imports}
    assert libraries - sys.stdlib_module_names == {"matplotlib", "nnsight", "torch", "transformers"}
    assert sum(map(bool, code.splitlines())) <= 200
    assert not any(cell.outputs for cell in cells)


def test_the_published_copy_shows_the_whole_idea_on_fictional_people():
    addresses = EMAIL.pattern.findall(printed(PUBLISHED))
    assert {address.rpartition(".")[2] for address in addresses} == {"example"}
    assert_it_shows_the_whole_idea(PUBLISHED)


def test_the_command_publishes_a_finished_notebook_and_keeps_it_when_a_later_run_fails(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tour, "SOURCE", tmp_path / "tour.ipynb")
    command = ["tour", "--out", str(tmp_path / "out"), "--artifacts", str(tmp_path / "work")]
    notebook = nbformat.read(ROOT / "notebooks" / "tour.ipynb", 4)
    for code, status in {"print(6 * 7)": 0, "1 / 0": 1}.items():
        notebook.cells = [nbformat.v4.new_code_cell(code, id="tour_sweeps")]
        nbformat.write(notebook, tour.SOURCE)
        assert cli.main(command) == status
        assert printed(tmp_path / "out" / "tour.ipynb") == "42\n"
    assert "ZeroDivisionError" in capsys.readouterr().err

    assert cli.main(["tour", "--out", str(tour.SOURCE / "inside a file")]) == 2
    assert "Cannot write to" in capsys.readouterr().err


def test_it_ends_with_three_exercises():
    cells = nbformat.read(tour.SOURCE, 4).cells
    assert tagged(cells, "exercise") == cells[-3:]


@pytest.mark.slow
def test_each_check_refuses_the_starter_and_passes_the_solution():
    matplotlib.use("agg")
    work_through(tour.SOURCE, {}, times=1)


@pytest.mark.slow
def test_it_runs(tmp_path):
    command = [sys.executable, "-m", "scalpel_utils", "tour", "--out", tmp_path]
    subprocess.run([*command, "--artifacts", tmp_path / "work"], check=True)
    assert_it_shows_the_whole_idea(tmp_path / "tour.ipynb")
