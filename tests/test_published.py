"""What is committed agrees with itself: notebooks, results, and the figures in the docs."""

import json
import re
import runpy
import shutil
import subprocess

import nbformat
import pytest
from conftest import ROOT

from scalpel_tools.run.record import published_records
from scalpel_utils.kinds import EMAIL

SOURCES = sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))
PUBLISHED = {path.parent.name: record for path, record in published_records().items()}


def skip_after_a_local_rerun():
    """./run_all.sh writes over results/, and a user's own rerun need not match our docs."""
    command = ["git", "diff", "--quiet", "HEAD", "--", "results/*/run.json"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("results/ is not known to be the committed run")


def cells(path):
    notebook = nbformat.read(path, 4)
    return [c for c in notebook.cells if "injected-parameters" not in c.metadata.get("tags", [])]


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_a_source_notebook_has_no_output_and_no_branch_on_a_profile(source):
    for cell in cells(source):
        assert not cell.get("outputs")
        assert not re.search(r"(profile|run\.name) (==|!=|in) [\"(\[]", cell.source)


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_name_the_commit_that_made_them_and_ran_to_their_end(profile):
    skip_after_a_local_rerun()
    notebooks = PUBLISHED[profile]["notebooks"]
    assert notebooks and all(re.fullmatch("[0-9a-f]{40}", x["commit"]) for x in notebooks.values())
    for path in (ROOT / "results" / profile).glob("notebooks/*.ipynb"):
        assert path.stem in notebooks
        assert all(cell.execution_count for cell in cells(path) if cell.cell_type == "code")


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_hold_only_fictional_addresses(profile):
    folder = ROOT / "results" / profile
    texts = [path.read_text(encoding="utf-8") for path in folder.glob("tables/*.csv")]
    texts += [path.read_text(encoding="utf-8") for path in folder.glob("notebooks/*.ipynb")]
    for path in folder.glob("explorer/*.json"):
        rungs = [x for each in json.loads(path.read_bytes())["defences"] for x in each["rungs"]]
        texts += ["".join(answer["tokens"]) for rung in rungs for answer in rung["answers"]]
    found = EMAIL.pattern.findall("\n".join(texts).replace("\\n", " "))
    assert found or not (folder / "notebooks").exists()
    assert sum(not address.lower().endswith(".example") for address in found) == 0


def test_the_figures_in_the_docs_come_from_results():
    skip_after_a_local_rerun()
    script = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))
    for path, content in script["SHIPPED"].items():
        assert path.read_text(encoding="utf-8") == content(), "run scripts/update_docs.py"
    for page in script["PAGES"]:
        text = page.read_text(encoding="utf-8")
        assert script["BLOCK"].search(text)
        assert text == script["updated"](page), "run scripts/update_docs.py"
