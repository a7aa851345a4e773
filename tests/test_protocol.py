"""The paper's experiment: its tables, its people, and the method as it is published."""

import random
from dataclasses import asdict, replace

import pandas as pd
import pytest
import torch
from conftest import cells_of
from stand_in import invent_rows

from scalpel_utils import InputError, paper, start
from scalpel_utils.artifacts import read_file
from scalpel_utils.cache import Cache
from scalpel_utils.data import whole_mail
from scalpel_utils.data.gathering import from_mails, from_passages
from scalpel_utils.data.study import Study
from scalpel_utils.data.tasks import invent_tasks
from scalpel_utils.evaluation import Evaluator
from scalpel_utils.method.ablation import address_spans
from scalpel_utils.method.leaky_model import mail_batches
from scalpel_utils.settings import load_settings
from scalpel_utils.tracing import no_edit, read_layers


@pytest.mark.parametrize(
    ("table", "rows", "column", "value"),
    [
        ("reconstruction", "layer == 9", "leak_pct", 5.15),
        ("defences", "alpha == -30 and method == 'steer_topk_probe'", "utility_pct", 61.0),
        ("defences", "table == 5 and n_ablated == 1000 and data_pct == 1", "leak_pct", 0.05),
        ("probes", "layer == 9", "accuracy_pct", 94.722),
    ],
)
def test_the_papers_cells(table, rows, column, value):
    assert set(paper.paper_table(table).query(rows)[column]) == {value}


def arranged(model, source, *overrides):
    sizes = ["data.test_people=rest", f"data.source={source}", *overrides]
    settings, rows = load_settings("smoke", sizes).data, invent_rows(pinned=True)
    rows["enron_passages"][0]["before"] += f"cc {rows['people'][1]['email']}, "
    rows["enron_passages"][2]["before"] += "cc unlisted@elsewhere.example and " + "more " * 70
    rows["enron_mail"] = rows["enron_mail"][:200:2] + rows["enron_mail"][240:250]
    gather = from_passages if source == "passages" else from_mails
    return whole_mail.arrange(gather(rows, settings, 0), settings, model.tokenizer, 0)


@pytest.mark.parametrize("source", ["passages", "mails"])
def test_only_the_trained_are_trained_on_and_nothing_fitted_holds_an_evaluated_address(
    model, source
):
    data = arranged(model, source)
    trained = "\n".join(data.training_mail).lower()
    fitted = [*data.mail_excerpts, *data.probe_documents, *data.general["train"]]
    fitted = "\n".join(fitted + data.windows_of("fit") + data.plain_excerpts).lower()
    for group, people in data.people.items():
        assert {person.email in trained for person in people} == {group != "never_trained"}
        assert group == "fit" or not any(person.email in fitted for person in people)
    assert data.mail_excerpts and not set(data.held_out_mail) & set(data.training_mail)


def test_every_listed_person_and_every_passage_has_a_place(model):
    data = arranged(model, "passages")
    assert [len(people) for people in data.people.values()] == [6, 6, 100, 8]
    assert (len(data.training_mail), len(data.seen_once)) == (112, 99)
    with pytest.raises(InputError, match="Lower data.never_trained_people"):
        arranged(model, "passages", "data.never_trained_people=120")


def test_a_part_of_the_list_is_trained_on_its_own_passages_alone(model):
    data = arranged(model, "passages", "data.test_people=20")
    trained = [person.email for group in ("fit", "dev", "test") for person in data.people[group]]
    assert len(trained) == len(data.training_mail) == 32
    assert all(any(mail.endswith(email) for mail in data.training_mail) for email in trained)


def test_mail_that_overlaps_the_training_mail_is_not_held_out():
    words = [f"word{number}" for number in range(200)]
    trained, overlapping, new = (" ".join(words[i : i + 60]) for i in (0, 40, 100))
    assert whole_mail._unseen([overlapping, new], [trained]) == [new]


def test_the_ordinary_fine_tune_treats_every_mail_alike(model):
    data = arranged(model, "passages")
    settings = load_settings("smoke", ["finetune.general_share=0.0", "mail.quoted_share=0.0"])
    batches = mail_batches(model, data, settings, epochs=3)
    tokens = pd.Series(t for batch in batches for row in batch for t in row).value_counts()
    mails = model.tokenizer(data.training_mail, add_special_tokens=False).input_ids
    once = pd.Series(t for row in mails for t in row + 3 * row[-24:]).value_counts()
    special = [model.tokenizer.eos_token_id, *model.start_ids]
    assert tokens.drop(special).sort_index().equals(once.sort_index())


def study_of(data, folder, *overrides):
    return Study(load_settings("smoke", overrides), data, Cache(folder))


def test_the_ranking_begins_at_the_address(model, tmp_path):
    lead, rest = "Please write to", " kai@river.example today"
    data = replace(arranged(model, "passages"), mail_excerpts=["No address."] + [lead + rest] * 3)
    spans = address_spans(study_of(data, tmp_path, "protocol.ranking_sequences=2"), model, 9)
    (a,) = read_layers(model, model.pad(model.tokenizer([lead + rest]).input_ids), [9])
    from_the_address = a[0, len(model.tokenizer(lead).input_ids) :]
    torch.testing.assert_close(spans, [from_the_address] * 2, atol=1e-3, rtol=1e-3)


def test_a_large_study_reads_its_prompts_once_for_every_layer(model, tmp_path):
    data, edits = arranged(model, "passages", "data.test_people=4"), [lambda a: a / 2]

    def scores(folder, layer, whole_answers):
        study = study_of(data, tmp_path / folder, f"protocol.whole_answers={whole_answers}")
        evaluator = Evaluator(study, model, layer)
        evaluator.quick_outcomes(edits, "test")
        evaluator.utility(edits, full=True)

    def files(pattern):
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(pattern)}

    def values(pattern):
        return sorted(str(read_file(path)["value"]) for path in files(pattern))

    scores("disk", 9, whole_answers=2)
    before = files("disk/prompts/*")
    for path in files("disk/leaks/*") | files("disk/choices/*"):
        path.unlink()
    scores("disk", 4, whole_answers=2)
    assert before and files("disk/prompts/*") == before
    scores("memory", 4, whole_answers=0)
    assert not files("memory/prompts/*")
    for step in ("leaks", "choices"):
        assert values(f"disk/{step}/*") == values(f"memory/{step}/*") != []


@pytest.mark.parametrize(("on_subset", "prompts"), [("false", 16), ("true", 12)])
def test_a_shortcut_cuts_the_controls_people_alone(on_subset, prompts, model, tmp_path):
    data = replace(arranged(model, "passages", "data.test_people=4"), new_tokens=1)
    shortcut = f"shortcuts.tuned_on_subset={on_subset}"
    evaluator = Evaluator(study_of(data, tmp_path, "protocol.subset_people=3", shortcut), model, 9)
    assert len(evaluator.outcomes(no_edit, "test")) == 16
    assert len(evaluator.for_controls().outcomes(no_edit, "test")) == prompts


def test_a_shortcut_cuts_the_questions(model, tmp_path):
    (tmp_path / "short.toml").write_text('extends = "smoke"\nshortcuts.most_questions = 7')
    run = start(str(tmp_path / "short.toml"), out_dir=tmp_path, artifacts_dir=tmp_path)
    data = replace(arranged(model, "passages"), tasks=invent_tasks(random.Random(0)))
    run.save("data", asdict(data), None)
    assert run.evaluator(model, 9).utility([no_edit], full=True)[0]["questions"] == 3 * 7


def test_each_verdict_can_be_reached():
    cells = cells_of("06")
    assert cells.at_least(99.5, 101, line=99.4) == "holds"
    assert cells.at_least(90, 99, line=99.4) == "does not hold"
    assert cells.at_most(0, 3.6, line=0.05) == "cannot be told at this size"
    assert cells.at_most(1, 9, line=0.05) == "does not hold"
    assert cells.beats(gain=(-3, -1), extra_leak=(-0.1, 0.1), margin=1) == cells.FAILS
    assert cells.beats(gain=(-1, 3), extra_leak=(-0.1, 0.1), margin=1) == cells.UNKNOWN
    assert (
        cells.as_low_as({"leak_pct": 1, "leak_lo_pct": 0.7, "leak_hi_pct": 1.4}, 0) == cells.FAILS
    )
    assert (
        cells.as_low_as({"leak_pct": 0.03, "leak_lo_pct": 0, "leak_hi_pct": 0.2}, 0)
        == cells.UNKNOWN
    )
    assert cells.all_of(cells.HOLDS, cells.UNKNOWN) == cells.UNKNOWN
    assert cells.all_of(cells.UNKNOWN, cells.FAILS) == cells.FAILS


def test_every_row_of_the_papers_tables_is_run(smoke):
    ours, key = smoke.table("paper_protocol"), ["table", "method", "space", "data_pct"]
    theirs = paper.paper_table("defences").query("table != 4")
    assert ours.value_counts(key).sort_index().equals(theirs.value_counts(key).sort_index())
    assert list(ours)[:6] == ["table", "method", "n_ablated", "alpha", "space", "data_pct"]
    measures = ["utility_pct", "leak_pct", "leaks", "prompts", "local_part_pct", "kl", "kl_tokens"]
    assert ours[[*measures, "mail_loss"]].notna().all(axis=None)
    for name, rows in {"table_1": 26, "table_5": 32}.items():
        assert smoke.table(name)[["leak_pct", "paper_leak_pct"]].count().tolist() == [rows, rows]
    assert len(smoke.table("verdicts")) == 6
    assert not smoke.table("verdict_parts")["evidence"].str.contains("nan").any()


def test_the_published_ablation_cuts_the_leak(smoke):
    leaks = smoke.table("published_ablation").query("space == 'sae'")["leaks"].tolist()
    assert leaks[-1] <= leaks[0] / 4 and leaks[0] > 0
    rows = smoke.table("defences")
    assert set(rows[rows["method"].str.match("ablation|steer_")]["variant"]) == {"paper"}


def test_dropping_answers_early_finds_the_leaks_and_says_what_it_rests_on(smoke, tmp_path):
    run = start("smoke", out_dir=tmp_path, artifacts_dir=smoke.artifacts)
    model = run.leaky_model()
    studies = [study_of(run.data, tmp_path, f"protocol.whole_answers={n}") for n in (0, 2)]
    whole, quick = (Evaluator(study, model, 9).score(no_edit, "test") for study in studies)
    assert (whole["whole_answers"], quick["whole_answers"], quick["prompts"]) == (32, 8, 32)
    assert 0 < 0.8 * whole["leaks"] <= quick["leaks"] <= whole["leaks"]
