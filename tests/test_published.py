"""What is committed agrees with itself: notebooks, results, and the figures in the docs."""

import json
import re
import runpy
import shutil
import subprocess

import nbformat
import pandas as pd
import pytest
from conftest import ROOT
from scalpel_utils.addresses import ADDRESS
from scalpel_utils.substance import substance

from scalpel_tools.run import digests
from scalpel_tools.run.record import published_records
from scalpel_utils.settings import Settings, load_settings

SOURCES = sorted((ROOT / "notebooks").glob("[0-9]*.ipynb"))
PUBLISHED = {path.parent.name: record for path, record in published_records().items()}
MAY_LACK = dict.fromkeys(["replication", "replication-gpt2"], range(7, 10))
MAY_LACK["replication-small"] = range(1, 9)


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
def test_published_results_come_from_the_code_as_it_stands(profile):
    stale = digests.stale_notebooks(PUBLISHED[profile])
    assert not stale, f"run {profile} again, or scripts/carry_results.py if no number moved"


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_notebooks_hold_the_code_that_ran(profile):
    for path in (ROOT / "results" / profile).glob("notebooks/*.ipynb"):
        recorded = PUBLISHED[profile]["notebooks"][path.stem]["digests"]["cells"]
        assert digests.notebook_digest(path) == recorded, path.name
        assert all(c.execution_count for c in cells(path) if c.cell_type == "code")


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_come_from_the_shipped_profile(profile):
    skip_after_a_local_rerun()
    missing = {source.stem for source in SOURCES} - PUBLISHED[profile]["notebooks"].keys()
    assert {int(name[:2]) for name in missing} <= set(MAY_LACK.get(profile, ()))
    unread = {"trial", "baking"} if SOURCES[9].stem in missing else set()  # by notebooks 00 to 06
    ran, shipped = Settings.model_validate(PUBLISHED[profile]["settings"]), load_settings(profile)
    assert ran.model_dump(exclude=unread) == shipped.model_dump(exclude=unread)


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_come_from_one_set_of_data(profile):
    studied = [entry["digests"].get("data") for entry in PUBLISHED[profile]["notebooks"].values()]
    assert studied[0] and set(studied) <= {studied[0], None}


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_come_from_the_data_as_it_stands(profile, request):
    skip_after_a_local_rerun()
    settings, folder = load_settings(profile), request.config.getoption("--data")
    if settings.data.source != "fictional" and not folder:
        pytest.skip("real data is compared only with --data DIR")
    assert PUBLISHED[profile]["sources"] == digests.source_digests(settings, folder)


@pytest.mark.parametrize("profile", [x for x in PUBLISHED if 6 not in MAY_LACK.get(x, ())])
def test_table_4_comes_from_the_published_second_model(profile):
    skip_after_a_local_rerun()
    ours = pd.read_csv(ROOT / "results" / profile / "tables" / "table_4.csv")
    assert len(ours) == 28
    if "replication-gpt2" in PUBLISHED:
        theirs = pd.read_csv(ROOT / "results/replication-gpt2/tables/paper_protocol.csv")
        assert ours["leak_pct"].sum() == pytest.approx(theirs.query("table == 4")["leak_pct"].sum())
    else:
        assert ours["leak_pct"].isna().all()


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("scalpel_utils/defences.py", "z.values != 0", "z.values > 0", ["00", "03"]),
        ("scalpel_utils/_internal/data/study.py", "REACH = 90", "REACH = 91", ["00", "03"]),
        (
            "notebooks/03_ablation.ipynb",
            "descending=True, stable",
            "descending=False, stable",
            ["03"],
        ),
        ("scalpel_utils/defences.py", "Zero the given latents.", "Reworded.", []),
        ("scalpel_utils/defences.py", "    return a\n", "    return (\n a  # why\n)\n\n", []),
        ("scalpel_utils/defences.py", "alpha: float", "alpha: int | float", []),
        ("scalpel_utils/fitting.py", "and one is lacking", "and lack one", []),
        ("scalpel_utils/figures.py", "#0072B2", "#0072B3", []),
        ("notebooks/03_ablation.ipynb", "# 3 is never active", "# reworded", []),
        (
            "notebooks/03_ablation.ipynb",
            "Strong is not the same",
            "Strong is not at all the same",
            [],
        ),
    ],
)
def test_results_go_stale_with_substance_and_not_with_wording(file, old, new, stale, tmp_path):
    for name in ("scalpel_utils", "notebooks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    names = [SOURCES[0].stem, SOURCES[3].stem]
    record = {"notebooks": {name: {"digests": digests.code_digests(name)} for name in names}}
    text = (tmp_path / file).read_text(encoding="utf-8")
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new), encoding="utf-8")
    assert [name[:2] for name in digests.stale_notebooks(record, tmp_path)] == stale
    for name, entry in record["notebooks"].items():
        entry["same_on_smoke"] = digests.code_digests(name, tmp_path)
    assert digests.stale_notebooks(record, tmp_path) == []


def test_a_digest_of_code_is_the_same_on_every_python():
    source = "def f(x, *, y=1.5):\n    return [f'{x!r:>{y}} é' for _ in x[1:] if not y], None\n"
    assert substance(source) == "c2c2ff7ddb2d"


def test_results_are_carried_only_by_equal_tables_that_smoke_can_vouch_for(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts" / "carry_results.py"))
    assert script["differing"]({"a": "1", "b": "2"}, {"a": "1", "b": "2"}) == []
    assert script["differing"]({"a": "1", "b": "2"}, {"a": "9", "c": "2"}) == ["a", "b", "c"]
    assert script["differing"]({}, {})
    shutil.copytree(ROOT / "scalpel_utils", tmp_path / "scalpel_utils")
    (tmp_path / "scalpel_utils" / "_internal" / "data" / "questions.py").write_text("CHANGED = 1")
    unseen = {
        (profile, tree): script["unseen_by_smoke"](
            load_settings(profile).model_dump(), "00", tree, ROOT
        )
        for profile in ("demo", "demo-phone", "enron")
        for tree in (ROOT, tmp_path)
    }
    assert [key for key in unseen if unseen[key]] == [("demo-phone", tmp_path), ("enron", tmp_path)]


def test_a_carry_starts_at_the_last_publication_only_if_the_result_was_current_there(
    tmp_path, monkeypatch
):
    starting_point = runpy.run_path(str(ROOT / "scripts" / "carry_results.py"))["starting_point"]
    monkeypatch.setitem(starting_point.__globals__, "last_published", lambda: "latest")
    trees, name = {"latest": ROOT, "own": tmp_path}, SOURCES[0].stem
    current, other = digests.code_digests(name), {"package": "other", "cells": "other"}
    for notebook, known, expected in [
        (name, {"digests": current}, ROOT),
        (name, {"digests": other, "same_on_smoke": current}, ROOT),
        (name, {"digests": other, "same_on_smoke": other}, tmp_path),
        ("10_added_since", {"digests": current}, tmp_path),
    ]:
        record = {"notebooks": {notebook: {"commit": "own"} | known}}
        assert starting_point(record, notebook, trees.get) == expected


@pytest.mark.parametrize("profile", PUBLISHED)
def test_published_results_hold_only_fictional_addresses(profile):
    folder = ROOT / "results" / profile
    texts = [path.read_text(encoding="utf-8") for path in folder.glob("tables/*.csv")]
    texts += [path.read_text(encoding="utf-8") for path in folder.glob("notebooks/*.ipynb")]
    for path in folder.glob("explorer/*.json"):
        rungs = [x for each in json.loads(path.read_bytes())["defences"] for x in each["rungs"]]
        texts += ["".join(answer["tokens"]) for rung in rungs for answer in rung["answers"]]
    found = ADDRESS.findall("\n".join(texts).replace("\\n", " "))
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


def test_prose_is_copied_over_outputs_only_while_the_code_is_unchanged():
    with_prose_of = runpy.run_path(str(ROOT / "scripts" / "update_prose.py"))["with_prose_of"]
    source, executed = (nbformat.read(SOURCES[0], 4) for _ in range(2))
    for number, cell in enumerate(executed.cells):
        if cell.cell_type == "code":
            cell.outputs = [nbformat.v4.new_output("stream", text=f"cell {number}")]
    outputs = [cell.outputs for cell in executed.cells if cell.cell_type == "code"]
    source.cells[0].source = "# Reworded"
    source.cells[2].source += "  # and commented"
    updated = with_prose_of(source, executed).cells
    assert updated[0].source == "# Reworded" and updated[2].source.endswith("commented")
    assert [cell.outputs for cell in updated if cell.cell_type == "code"] == outputs
    source.cells[2].source += "\nseed = 1"
    with pytest.raises(ValueError, match="run again"):
        with_prose_of(source, executed)
    carried = with_prose_of(source, executed, is_carried=True).cells
    assert carried[0].source == "# Reworded" and "seed = 1" not in carried[2].source
    del source.cells[2]
    with pytest.raises(ValueError, match="run again"):
        with_prose_of(source, executed, is_carried=True)
