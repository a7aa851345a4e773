"""Each exercise, after its notebook: the starter fails the check, and the solution passes."""

import linecache
import re
import shutil

import matplotlib
import nbformat
import pandas as pd
import pytest
from conftest import ROOT

SOURCES = sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))


def execute(code, name, namespace):
    linecache.cache[name] = (len(code), None, f"{code}\n".splitlines(True), name)  # for nnsight
    exec(compile(code, name, "exec"), namespace)


def tagged(cells, tag):
    return [cell for cell in cells if tag in cell.metadata.get("tags", [])]


def run_edited(source, old, new, smoke, folder):
    """Run the notebook after a reader's change to one cell, on copies of smoke's folders."""
    cells, namespace = nbformat.read(source, 4).cells, {"__name__": "__main__"}
    assert sum(old in cell.source for cell in tagged(cells, "export")) == 1
    shutil.copytree(smoke.out, folder / "out")
    shutil.copytree(smoke.artifacts, folder / "artifacts")
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        execute(cell.source.replace(old, new), f"edited_{source.stem}_{cell.id}.py", namespace)
        if tagged([cell], "parameters"):
            namespace |= {"profile": "smoke", "out_dir": folder / "out"}
            namespace |= {"artifacts_dir": folder / "artifacts"}
    matplotlib.pyplot.close("all")


def work_through(source, parameters, times=2):
    """Every cell runs twice, as it may for a reader."""
    cells, namespace = nbformat.read(source, 4).cells, {"__name__": "__main__"}
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        for _ in range(times):
            execute(
                re.sub(r"%pip .*", "pass", cell.source), f"{source.stem}_{cell.id}.py", namespace
            )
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


def test_each_term_of_the_glossary_is_introduced_where_it_says():
    glossary = (ROOT / "notebooks" / "glossary.md").read_text(encoding="utf-8")
    terms = re.findall(r"^\| (.+?) \| .+ \| (\d\d) \|$", glossary, re.M)
    assert len(terms) > 40
    for term, number in terms:
        prose = " ".join(
            " ".join(x.source.split()) for x in nbformat.read(SOURCES[int(number)], 4).cells
        )
        assert re.search(rf"\*\*{term}s?\b[^*]*\*\*", prose, re.I), term


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_notebook_shows_an_example_after_a_few_lines_and_before_any_table(source):
    setup, *before, heading, example = nbformat.read(source, 4).cells[1:6]
    assert setup.metadata["jupyter"] == {"source_hidden": True}
    assert sum(map(bool, "\n".join(cell.source for cell in before).splitlines())) <= 10
    assert heading.source.startswith("## ")
    assert re.search(r"\.show|save_figure|\.trace\(", example.source)
    assert "show_table" not in example.source


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_prose_follows_every_figure_before_the_next_heading(source):
    cells = nbformat.read(source, 4).cells
    figures = [place for place, cell in enumerate(cells) if ".save_figure(" in cell.source]
    assert figures
    for after in (cells[place + 1] for place in figures):
        assert after.cell_type == "markdown" and not after.source.startswith("#"), after.id


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_check_refuses_the_starter_and_passes_the_solution(source, smoke, tmp_path):
    matplotlib.use("agg")
    shutil.copytree(smoke.out, tmp_path / "out")
    folders = {"out_dir": tmp_path / "out", "artifacts_dir": smoke.artifacts}
    work_through(source, {"profile": "smoke", **folders})
    matplotlib.pyplot.close("all")
    for path in (smoke.out / "tables").iterdir():
        again = pd.read_csv(tmp_path / "out" / "tables" / path.name)
        pd.testing.assert_frame_equal(again, pd.read_csv(path), obj=path.name)


@pytest.mark.parametrize(
    ("number", "old", "new", "table"),
    [
        (
            2,
            "Latents(values.relu(), indices)",
            "Latents(values.relu() / 2, indices)",
            "sae_quality",
        ),
        (
            3,
            "return order[magnitude[order] > 0]",
            "return order[magnitude[order] > 0][:5]",
            "ablation_dev",
        ),
        (4, " - means[labels == 0].mean(dim=0)", "", "steering_dev"),
    ],
)
@pytest.mark.slow
def test_a_readers_change_to_the_method_changes_the_results(
    number, old, new, table, smoke, tmp_path
):
    matplotlib.use("agg")
    run_edited(SOURCES[number], old, new, smoke, tmp_path)
    assert not pd.read_csv(tmp_path / "out" / "tables" / f"{table}.csv").equals(smoke.table(table))
