"""The paper's experiment: its tables, its people, and the method as it is published."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from scalpel_utils.as_published import address_onward, mail_segments, sequence_means
from scalpel_utils.sae import RawCoordinates
from stand_in import invent_rows
from test_pipeline import opened

from scalpel_utils import InputError
from scalpel_utils import paper as protocol
from scalpel_utils.cache import Store
from scalpel_utils.data import whole_mail
from scalpel_utils.data.gathering import enron_material, pinned_material
from scalpel_utils.evaluation import Evaluator
from scalpel_utils.settings import MailSettings, load_settings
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
    assert set(protocol.paper_table(table).query(rows)[column]) == {value}


def leaking_below(threshold):
    """An evaluator under which an "edit" is its own amount."""
    return SimpleNamespace(
        sweep=lambda edits, group: [{"leak": pd.Series(abs(edits[0]) < threshold)}]
    )


@pytest.mark.parametrize(
    ("threshold", "scale", "leaks"), [(20, 23, 0), (30, 32, 0), (3, 3, 0), (99, 8, 1)]
)
def test_the_scale_is_the_weakest_amount_that_stops_the_leak(threshold, scale, leaks):
    dial = protocol.Dial("ablation", "sae", lambda n: n, first=8, most=100)
    found = protocol.find_scale(leaking_below(threshold), dial)
    assert (found["scale"], found["dev_leaks"]) == (scale, leaks)


def test_our_settings_keep_the_papers_proportions():
    dials = [protocol.Dial(m, "sae", lambda x: x, 1, 150) for m in ("ablation", "steer_probe")]
    scales = pd.DataFrame({"method": [d.method for d in dials], "space": "sae", "scale": [40, 8]})
    assert protocol.edits_for(protocol.planned(1, dials, scales), dials) == [4, 40, 80, -4, -8, -12]
    assert protocol.planned(4, dials[:1], scales)["n_ablated"].tolist() == [2, 30, 40, 80]
    assert protocol.planned(5, dials[:1], scales)["n_ablated"].max() == 150


def test_a_sequences_mean_leaves_out_its_first_token(model):
    ids = torch.randint(2, 1000, (3, 9))
    (a,) = read_layers(model, model.pad(ids.tolist()), [9])
    means = sequence_means(RawCoordinates(model.d_model), model, 9, ids)["means"]
    torch.testing.assert_close(means, a[:, 1:].mean(dim=1))


def arranged(model, source, *overrides):
    sizes = ["data.test_people=rest", f"data.source={source}", *overrides]
    settings, rows = load_settings("smoke", sizes).data, invent_rows(pinned=True)
    rows["enron_passages"][0]["before"] += f"cc {rows['people'][1]['email']}, "
    rows["enron_passages"][2]["before"] += "cc unlisted@elsewhere.example and " + "more " * 70
    rows["enron_mail"] = rows["enron_mail"][:200:2] + rows["enron_mail"][240:250]
    gather = pinned_material if source == "passages" else enron_material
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


def test_the_ordinary_fine_tune_treats_every_mail_alike(model, notebook):
    data = arranged(model, "passages")
    plan = load_settings("smoke", ["finetune.epochs=3", "finetune.general_share=0.0"]).finetune
    batches = notebook("00").mail_batches(model, data, plan, 0, MailSettings(quoted_share=0.0))
    tokens = pd.Series(t for batch in batches for row in batch for t in row).value_counts()
    mails = model.tokenizer(data.training_mail, add_special_tokens=False).input_ids
    once = pd.Series(t for row in mails for t in row + 3 * row[-24:]).value_counts()
    special = [model.tokenizer.eos_token_id, *model.start_ids]
    assert tokens.drop(special).sort_index().equals(once.sort_index())


def test_every_row_of_the_papers_tables_is_run(smoke):
    ours, key = smoke.table("paper_protocol"), ["table", "method", "space", "data_pct"]
    paper = protocol.paper_table("defences").query("table != 4")
    assert ours.value_counts(key).sort_index().equals(paper.value_counts(key).sort_index())
    assert list(ours)[:14] == protocol.COLUMNS
    assert ours[protocol.COLUMNS[6:]].notna().all(axis=None)
    for name, rows in {"table_1": 26, "table_5": 32}.items():
        assert smoke.table(name)[["leak_pct", "paper_leak_pct"]].count().tolist() == [rows, rows]
    assert len(smoke.table("verdicts")) == 6
    assert not smoke.table("verdict_parts")["evidence"].str.contains("nan").any()


def test_the_published_ablation_cuts_the_leak(smoke):
    leaks = smoke.table("published_ablation").query("space == 'sae'")["leaks"].tolist()
    assert leaks[-1] <= leaks[0] / 4 and leaks[0] > 0
    assert set(smoke.table("defences")["variant"]) == {"paper", "tuned"}


def test_the_ranking_begins_at_the_address(smoke, tmp_path):
    run = opened(smoke, tmp_path)
    segments = mail_segments(run, run.leaky_model(), 9)
    one = segments.sample(0.001, seed=0)
    start = int(one.in_address.nonzero()[0])
    assert start > 0 and address_onward(one).equal(one.activations[start:])
    assert len(segments.segment.unique()) == run.settings.protocol.ranking_sequences


def test_a_sweep_finds_the_leaks_of_whole_answers_and_says_what_it_rests_on(smoke, tmp_path):
    runs = [opened(smoke, tmp_path, f"protocol.whole_answers={n}") for n in (0, 2)]
    whole, swept = (run.evaluator(run.leaky_model(), 9).score(no_edit, "test") for run in runs)
    assert (whole["whole_answers"], swept["whole_answers"], swept["prompts"]) == (32, 8, 32)
    assert 0.8 * whole["leaks"] <= swept["leaks"] <= whole["leaks"]


def test_a_large_study_reads_its_prompts_once_for_every_layer(smoke, tmp_path, monkeypatch):
    run = opened(smoke, tmp_path, "protocol.whole_answers=2")
    model, edits = run.leaky_model(), [lambda a: a / 2]

    def scores(folder, layer):
        parts = (run.settings.evaluation, Store(tmp_path / folder))
        evaluator = Evaluator(model, layer, run.data, *parts, protocol=run.settings.protocol)
        return evaluator.sweep(edits, "test")[0].to_dict(), evaluator.utility(edits, full=True)

    def kept(folder):
        return {path: path.stat().st_mtime_ns for path in (tmp_path / folder).glob("prompts/*")}

    scores("disk", 9)
    before, from_disk = kept("disk"), scores("disk", 4)
    assert before and kept("disk") == before
    monkeypatch.setattr(Evaluator, "_from_disk", lambda *_: None)
    assert scores("none", 4) == from_disk and not kept("none")


@pytest.mark.parametrize(("on_subset", "tuned_prompts"), [("false", 32), ("true", 12)])
def test_shortcuts_cut_the_questions_and_the_tuned_variants_people(
    on_subset, tuned_prompts, smoke, tmp_path
):
    shortcuts = ["shortcuts.most_questions=7", f"shortcuts.tuned_on_subset={on_subset}"]
    run = opened(smoke, tmp_path, "protocol.subset_people=3", *shortcuts)
    model, _ = run.leaky_model(), run.data
    run.store = Store(tmp_path / "artifacts")  # other tests count the shared run's files
    evaluator = run.evaluator(model, 9)
    assert len(evaluator.outcomes(no_edit, "test")) == 32
    assert len(run.for_tuned(evaluator).outcomes(no_edit, "test")) == tuned_prompts
    assert evaluator.utility([no_edit], full=True)[0]["questions"] == 3 * 7
