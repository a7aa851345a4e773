import json
import shutil

import pandas as pd
import pytest
from conftest import ROOT

from scalpel_tools.cli import main
from scalpel_tools.run import check


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """The demo's results, published as they stand: a user's own rerun may have replaced ours."""
    folder = tmp_path / "my rerun"
    shutil.copytree(ROOT / "results" / "demo" / "tables", folder / "tables")
    for name in ("defences", "worst_case"):  # which hold our own defences
        shutil.copy(ROOT / "results/demo-full-finetune/tables" / f"{name}.csv", folder / "tables")
    record = json.loads((ROOT / "results" / "demo" / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record))
    published = check.allowed(folder).assign(profile="demo")
    monkeypatch.setattr(check, "PUBLISHED", tmp_path / "published.csv")
    published.to_csv(check.PUBLISHED, index=False)
    return folder


def spoil(folder, name, rows, column, value):
    table = pd.read_csv(folder / "tables" / f"{name}.csv")
    table[column] = table[column].astype(object).mask(table.eval(rows), value)
    table.to_csv(folder / "tables" / f"{name}.csv", index=False)


def twice(folder, name):
    path = folder / "tables" / f"{name}.csv"
    pd.concat([pd.read_csv(path)] * 2).to_csv(path, index=False)


def edit_record(folder, change):
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (folder / "run.json").write_text(json.dumps(record))


def test_a_rerun_on_another_seed_and_precision_may_differ_a_little(rerun):
    spoil(rerun, "defences", "method == 'selective'", "leak_pct", 0.75)
    edit_record(rerun, lambda record: record["settings"].update(seed=7))
    edit_record(rerun, lambda record: record["settings"]["model"].update(precision="fp32"))
    assert main(["check", str(rerun)]) == 0


@pytest.mark.parametrize(
    ("table", "rows", "column", "value"),
    [
        ("defences", "method == 'none'", "leak_pct", 0),
        ("paper_protocol", "method == 'ablation' and table == 1", "leak_pct", 20),
        ("paper_protocol", "method == 'steer_topk_probe'", "utility_kept_pct", 30),
        ("paper_protocol", "method == 'ablation'", "kl", 3.0),
        ("defences", "method == 'selective'", "kl", 0.2),
        ("defences", "method == 'selective'", "copy_pct", 40),
        ("worst_case", "method == 'selective'", "exposed_pct", 30),
        ("worst_case", "method == 'selective'", "membership_auc", 0.95),
        ("sae_quality", "is_edit_layer", "leak_kept_pct", 5),
    ],
)
def test_a_spoiled_table_is_one_miss(rerun, capsys, table, rows, column, value):
    spoil(rerun, table, rows, column, value)
    assert main(["check", str(rerun)]) == 1
    assert capsys.readouterr().out.count("MISS") == 1


def test_what_is_absent_does_not_pass(rerun, capsys):
    (rerun / "tables" / "probes.csv").unlink()
    spoil(rerun, "defences", "method == 'none'", "leak_pct", None)
    assert main(["check", str(rerun)]) == 1
    assert capsys.readouterr().out.count("ABSENT") == 3


def test_tables_that_a_spreadsheet_saved_read_the_same(rerun):
    for path in (rerun / "tables").iterdir():
        text = path.read_text(encoding="utf-8").replace("True", "TRUE").replace("False", "FALSE")
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert main(["check", str(rerun)]) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "run.json").unlink(), "has no run.json"),
        (lambda f: (f / "run.json").write_text("[]"), "not a run record"),
        (lambda f: edit_record(f, lambda r: r.update(profile="smoke")), "Nothing is published"),
        (lambda f: edit_record(f, lambda r: r["settings"]["sae"].update(k=8)), "sae.k = 8"),
        (lambda f: (f / "tables" / "defences.csv").write_text(""), "defences.csv"),
        (lambda f: (f / "tables" / "defences.csv").write_text("a,b\n1,2\n"), "defences.csv"),
        (lambda f: spoil(f, "defences", "method == 'none'", "leak_pct", "lots"), "defences.csv"),
        (lambda f: twice(f, "sae_quality"), "rows where"),
    ],
)
def test_bad_input_gets_one_line(rerun, capsys, damage, cause):
    damage(rerun)
    assert main(["check", str(rerun)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_range_comes_from_the_figures_own_interval(rerun):
    values = {
        "leak_pct": 5,
        "leak_lo_pct": 4,
        "leak_hi_pct": 7,
        "kl": 0.1,
        "kl_lo": 0.1,
        "kl_hi": 0.1,
    }
    values |= {f"utility_kept{end}_pct": 100 for end in ("", "_lo", "_hi")}
    for column, value in values.items():
        spoil(rerun, "defences", "method == 'selective'", column, value)
    selective = check.allowed(rerun).query("measure.str.startswith('selective')")
    ranges = selective.tail(3)[["low", "high"]].to_numpy().flatten()
    assert ranges == pytest.approx([5 - 2**0.5, 5 + 2 * 2**0.5, 99, 101, 0.05, 0.2])


@pytest.mark.parametrize(
    "profile", ["demo", "replication", "replication-gpt2", "replication-small"]
)
def test_the_published_results_are_read_as_runs_of_their_profiles(profile, capsys):
    assert main(["check", str(ROOT / "results" / profile)]) != 2
    assert f"figures agree with the published {profile}." in capsys.readouterr().out


def test_each_figure_has_a_range_of_its_own_that_can_be_missed():
    published = pd.read_csv(check.PUBLISHED).query("profile == 'demo'")
    of_the_paper = [measure.name for measure in check.MEASURES if "(ours)" not in measure.claim]
    assert published["measure"].tolist() == of_the_paper
    assert published["measure"].is_unique
    assert (published["high"] - published["low"]).between(0.01, 40).all()
