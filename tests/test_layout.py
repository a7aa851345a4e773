"""Imports point one way, and the method is written once, in the notebooks' cells."""

import ast
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
from conftest import ROOT

from scalpel_utils import InputError
from scalpel_utils.cells import METHOD, NO_EXPORT, method_sources

ROWS = re.findall(r"^  (\w.*?) +# ", (ROOT / "docs" / "code.md").read_text(encoding="utf-8"), re.M)
LINE_OF = {name.rstrip("/"): n for n, row in enumerate(ROWS) for name in row.split()}
SOURCES = sorted((ROOT / "notebooks").glob("*.ipynb"))


def imported_by(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_point_up_the_map_in_the_docs():
    upward = []
    for path in (ROOT / "scalpel_utils").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        if parts[1] in ("__init__", "__main__"):
            continue
        for name in imported_by(path.read_text(encoding="utf-8"), ".".join(parts[:-1])):
            package, module, *_ = f"{name}..".split(".")
            module = {"InputError": "errors", "start": "run", "Run": "run"}.get(module, module)
            is_later = package == "scalpel_utils" and LINE_OF[module] > LINE_OF[parts[1]]
            if is_later or package == "scalpel_tools":
                upward.append((".".join(parts), name))
    assert upward == []


def test_no_notebook_imports_the_tools():
    assert len(SOURCES) == 11
    for path in SOURCES:
        assert "scalpel_tools" not in path.read_text(encoding="utf-8"), path.name


def test_the_export_is_current():
    written = {path.name: path.read_text(encoding="utf-8") for path in METHOD.glob("[a-z]*.py")}
    assert written == method_sources(ROOT / "notebooks"), "run python -m scalpel_utils.cells"


def notebook_of(folder, *cells):
    made = [nbformat.v4.new_code_cell(source, metadata={"tags": tags}) for source, tags in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=made), folder / "00_toy.ipynb")
    return folder


def test_an_export_has_the_tagged_cells_and_only_the_imports_that_they_use(tmp_path):
    imports = "import math, json\nfrom scalpel_utils import start\nprint('never exported')"
    cell = "def root(x):\n    start = math.sqrt(x)\n    return start"
    notebook_of(tmp_path, (imports, []), ("%time 1", []), (cell, ["export"]))
    shutil.copy(tmp_path / "00_toy.ipynb", tmp_path / "00_toy-Copy1.ipynb")
    ((name, source),) = method_sources(tmp_path).items()
    assert name == "toy.py" and list(imported_by(source, "")) == ["math"]
    exec(source, namespace := {})
    assert namespace["root"](9) == 3


@pytest.mark.parametrize(
    ("cell", "cause"), [("X = 1\nprint(X)", "line 2 is no definition"), ("def f(:", "not Python")]
)
def test_an_exported_cell_that_is_not_definitions_is_named(cell, cause, tmp_path):
    with pytest.raises(InputError, match=f"00_toy.ipynb.*{cause}"):
        method_sources(notebook_of(tmp_path, (cell, ["export"])))


def test_a_saved_edit_reaches_later_notebooks_even_in_a_running_kernel(tmp_path):
    for name in ("scalpel_utils", "notebooks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    first_cell = "".join(json.loads(SOURCES[3].read_bytes())["cells"][1]["source"])
    kernel = f"""
import pathlib, torch

def from_the_top():
    exec({first_cell!r}, {{}})
    from scalpel_utils.method.ablation import TopKSAE
    return TopKSAE(4, 8, 2).encode(torch.ones(1, 4)).values.sum().item()

before, notebook = from_the_top(), pathlib.Path("02_train_sae.ipynb")
text = notebook.read_text(encoding="utf-8")
notebook.write_text(text.replace("values.relu(), indices", "values.relu()*3,indices"), "utf-8")
print(from_the_top() / before)
"""
    env = {name: value for name, value in os.environ.items() if name != NO_EXPORT}
    env["PYTHONPATH"] = str(tmp_path)
    options = {"cwd": tmp_path / "notebooks", "env": env, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", kernel], **options)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(3)


def test_outside_a_checkout_the_first_cell_says_that_edits_stay_local(monkeypatch, capsys):
    monkeypatch.setattr("scalpel_utils.cells.IS_CHECKOUT", False)
    monkeypatch.setattr("scalpel_utils.cells.write_text", None)
    monkeypatch.delenv(NO_EXPORT)
    exec("".join(json.loads(SOURCES[3].read_bytes())["cells"][1]["source"]), {})
    assert "stay in this notebook" in capsys.readouterr().out
