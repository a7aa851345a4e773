"""What is committed agrees with itself: notebooks, results, and the figures in the docs."""

import json
import re
import runpy
import shutil
import subprocess

import nbformat
import pytest
from conftest import ROOT

from scalpel_utils._settings import load_settings
from scalpel_utils.addresses import ADDRESS

SOURCES = sorted((ROOT / "notebooks").glob("*.ipynb"))
PUBLISHED = ("demo", "enron")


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
def test_published_notebooks_are_the_sources_executed(profile):
    for source in SOURCES:
        executed = cells(ROOT / "results" / profile / "notebooks" / source.name)
        assert [c.source for c in executed] == [c.source for c in cells(source)], source.name
        assert all(c.execution_count for c in executed if c.cell_type == "code")


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_come_from_the_shipped_profile(profile):
    skip_after_a_local_rerun()
    record = json.loads((ROOT / "results" / profile / "run.json").read_text())
    assert record["settings"] == load_settings(profile).model_dump()
    assert list(record["notebooks"]) == [source.stem for source in SOURCES]


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_hold_only_fictional_addresses(profile):
    folder = ROOT / "results" / profile
    texts = [path.read_text(encoding="utf-8") for path in folder.glob("tables/*.csv")]
    texts += [path.read_text(encoding="utf-8") for path in folder.glob("notebooks/*.ipynb")]
    found = ADDRESS.findall("\n".join(texts).replace("\\n", " "))
    assert found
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


def test_prose_is_copied_over_outputs_only_while_the_code_is_unchanged():
    with_prose_of = runpy.run_path(str(ROOT / "scripts" / "update_prose.py"))["with_prose_of"]
    source = nbformat.read(SOURCES[0], 4)
    executed = nbformat.read(ROOT / "results" / "demo" / "notebooks" / SOURCES[0].name, 4)
    outputs = [cell.outputs for cell in executed.cells if cell.cell_type == "code"]
    source.cells[0].source = "# Reworded"
    updated = with_prose_of(source, executed).cells
    assert updated[0].source == "# Reworded"
    assert [cell.outputs for cell in updated if cell.cell_type == "code"] == outputs
    source.cells[2].source += "\nseed = 1"
    with pytest.raises(ValueError, match="run again"):
        with_prose_of(source, executed)
