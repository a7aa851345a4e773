"""Each exercise, after its notebook: the starter fails the check, and the solution passes."""

import linecache
import re
import shutil

import matplotlib
import nbformat
import pandas as pd
import pytest
from conftest import ROOT

SOURCES = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(code, name, namespace):
    linecache.cache[name] = (len(code), None, f"{code}\n".splitlines(True), name)  # for nnsight
    exec(compile(code, name, "exec"), namespace)


def tagged(cells, tag):
    return [cell for cell in cells if tag in cell.metadata.get("tags", [])]


def work_through(source, parameters):
    """Every cell runs twice, as it may for a reader."""
    cells, namespace = nbformat.read(source, 4).cells, {"__name__": "__main__"}
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        for _ in range(2):
            execute(cell.source, f"{source.stem}_{cell.id}.py", namespace)
        if tagged([cell], "parameters"):
            namespace |= parameters
    for cell in tagged(cells, "exercise"):
        shown, folded = cell.source.split("<details><summary>Solution</summary>")
        (task,), (solution,) = (
            re.findall(r"```python\n(.*?)```", x, re.S) for x in (shown, folded)
        )
        with pytest.raises(AssertionError):
            execute(task, f"{source.stem}_{cell.id}_task.py", namespace)
        _, check = task.split("# Check\n")
        execute(solution + check, f"{source.stem}_{cell.id}_solution.py", namespace)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_notebook_opens_with_its_aims_and_closes_with_exercises(source):
    cells = nbformat.read(source, 4).cells
    exercises = tagged(cells, "exercise")
    assert "**You will learn**" in cells[0].source
    assert len(exercises) in (2, 3) and cells[-len(exercises) :] == exercises


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_the_check_refuses_the_starter_and_passes_the_solution(source, smoke, tmp_path):
    matplotlib.use("agg")
    shutil.copytree(smoke.out, tmp_path / "out")
    folders = {"out_dir": tmp_path / "out", "artifacts_dir": smoke.artifacts}
    work_through(source, {"profile": "smoke", **folders})
    matplotlib.pyplot.close("all")
    for path in (smoke.out / "tables").iterdir():
        again = pd.read_csv(tmp_path / "out" / "tables" / path.name)
        pd.testing.assert_frame_equal(again, pd.read_csv(path), obj=path.name)
