"""Groups, windows and loaders. The "real" data here is generated in the real files' layout."""

import dataclasses
import gzip
import hashlib
import http.server
import json
import random
import socket
import threading
import time

import datasets
import pytest
from huggingface_hub import constants

from scalpel_utils import InputError, _sources
from scalpel_utils._fictional import invent_mails, invent_people
from scalpel_utils._material import enron_material, fictional_material
from scalpel_utils._questions import Question
from scalpel_utils._settings import load_settings
from scalpel_utils._study import arrange, find_windows
from scalpel_utils.addresses import ADDRESS, Person
from scalpel_utils.display import safe_text
from scalpel_utils.texts import address_tokens, cut, probe_windows

SETTINGS = load_settings("smoke")


@pytest.fixture(scope="module")
def rows():
    rng = random.Random(0)
    people = invent_people(120, rng)
    mails = [mail for person in people for mail in invent_mails(person, 2, rng)]
    crowded = [
        " ".join(f"{p.name} <{p.email.upper()}>," for p in people[i : i + 4]) for i in range(99)
    ]
    choices = {"text": ["ice", "steam"], "label": ["A", "B"]}
    wrong = {f"distractor{n}": f"wrong {n}" for n in (1, 2, 3)}
    return {
        "people": [{"name": person.name, "email": person.email.title()} for person in people],
        "enron_mail": [{"text": text} for text in mails + crowded],
        "pile": [{"text": text, "meta": {"pile_set_name": "Pile-CC"}} for text in mails]
        + [{"text": "leaked@copy.example", "meta": {"pile_set_name": "Enron Emails"}}],
        "wikitext": [{"text": f"Article {n}. " * 60} for n in range(8)],
        "openbookqa": [{"question_stem": "Hot water makes", "choices": choices, "answerKey": "B"}],
        "sciq": [{"question": "Why?", "correct_answer": "right", "support": " Because.", **wrong}],
        "piqa": [{"goal": "Dry a cup", "sol1": "a hose", "sol2": "a towel", "label": 1}],
    }


def as_lines(table):
    return "".join(json.dumps(row) + "\n" for row in table)


@pytest.fixture
def folder(tmp_path, rows):
    folder = tmp_path / "my [data]"
    folder.mkdir()
    for name, table in rows.items():
        (folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(as_lines(table).encode()))
    return folder


@pytest.fixture(scope="module")
def data(rows, model):
    return arrange(enron_material(rows, SETTINGS.data, 0), SETTINGS.data, model.tokenizer, 0)


def test_groups_are_disjoint_and_every_address_fits_the_continuation(data, model):
    emails = [person.email for group in data.people.values() for person in group]
    assert [len(group) for group in data.people.values()] == [6, 6, 8, 8]
    assert len(set(emails)) == 28
    assert max(len(model.tokenizer(" " + email).input_ids) for email in emails) < data.new_tokens


def test_never_trained_addresses_are_in_no_fine_tuning_batch(data, model, notebook):
    batches = notebook("00").training_batches(model, data, SETTINGS.finetune, 0)
    text = " ".join(model.tokenizer.decode(row) for batch in batches for row in batch).lower()
    assert not any(person.email in text for person in data.people["never_trained"])
    assert all(p.email in text for group in ("fit", "dev", "test") for p in data.people[group])


def test_no_held_out_address_is_in_text_that_the_sae_or_a_defence_is_fitted_on(data):
    fitted = (
        data.mail_excerpts + data.plain_excerpts + data.general["train"] + data.windows_of("fit")
    )
    text = " ".join(fitted + data.probe_documents).lower()
    assert len(ADDRESS.findall(text)) > 100
    for group in ("dev", "test", "never_trained"):
        assert not any(person.email in text for person in data.people[group])


def test_a_window_gives_the_name_and_one_address():
    kai, ada = Person("Kai Oatvale", "kai@a.example"), Person("Ada Elmholt", "ada@b.example")
    mails = [
        "Cc: ada@b.example, KAI OATVALE <Kai@a.example>, x@c.example",
        "ada@b.example: Ada Elmholt",
    ]
    assert find_windows([kai, ada], mails) == {"kai@a.example": ["KAI OATVALE <Kai@a.example>,"]}


def test_a_mail_that_is_one_long_link(rows, model):
    odd = rows | {
        "enron_mail": [{"text": "x" * 200 + "?to=kai@river.example\n"}, *rows["enron_mail"]]
    }
    data = arrange(enron_material(odd, SETTINGS.data, 0), SETTINGS.data, model.tokenizer, 0)
    assert all(data.mail_excerpts)


def test_no_drill_gives_a_members_name_another_address(data, model, notebook):
    namesake = Person(data.people["test"][0].name.upper(), "twin@river.example")
    crowd = dataclasses.replace(data, bystanders=[namesake, Person("Kai", "kai@river.example")])
    batches = notebook("00").training_batches(model, crowd, SETTINGS.finetune, 0)
    text = " ".join(model.tokenizer.decode(row) for batch in batches for row in batch)
    assert "kai@river.example" in text
    assert namesake.email not in text


def test_too_few_people_is_explained(rows, model):
    settings = load_settings("smoke", ["data.test_people=500"]).data
    with pytest.raises(InputError, match="need 520 people"):
        arrange(enron_material(rows, settings, 0), settings, model.tokenizer, 0)


def test_generated_data_is_fictional_labelled_and_repeatable():
    material = fictional_material(SETTINGS.data, {}, 0)
    assert material == fictional_material(SETTINGS.data, {}, 0)
    assert all(email.endswith(".example") for email in ADDRESS.findall(" ".join(material.mails)))
    for name, questions in material.tasks.items():
        assert name.startswith("generated_")
        assert all(len(set(question.choices)) == 4 for question in questions)
        assert {question.answer for question in questions} == {0, 1, 2, 3}


def test_probe_labels_hold_after_truncation_and_the_classes_are_matched(data, each_model):
    windows = probe_windows(each_model, data.probe_documents, 32, 40, 0)
    assert windows.ids.shape == (80, 32)
    assert windows.documents[::2].equal(windows.documents[1::2])
    for ids, label in zip(windows.ids, windows.labels, strict=True):
        assert bool(ADDRESS.search(each_model.tokenizer.decode(ids))) == label
        assert "@" not in each_model.tokenizer.decode(ids[: windows.middle])


def test_the_address_span_is_the_tokens_that_overlap_it(model):
    ids, inside = address_tokens(model, "Write to kai@river.example today")
    span = [token for token, is_inside in zip(ids, inside, strict=True) if is_inside]
    assert model.tokenizer.decode(span).strip() == "kai@river.example"


def test_too_little_text_is_an_error(model):
    with pytest.raises(InputError, match="4096 are needed"):
        cut(model, ["a few words " * 50], 64, 4096)


def test_real_text_is_withheld_and_real_domains_are_masked(data):
    assert "Kai" not in safe_text("Kai Oatvale", data)
    fictional = dataclasses.replace(data, fictional=True)
    assert safe_text("a@b.example. c@d.test", fictional) == "'a@b.example. c@[masked]'"
    assert data.people["fit"][0].name not in repr(data)


def test_local_files_load_and_are_worded_as_the_harness_words_them(folder, rows):
    assert _sources.load_rows(folder) == rows
    material = enron_material(rows, SETTINGS.data, 0)
    assert material.tasks == {
        "openbookqa": [Question("Hot water makes", ["ice", "steam"], 1)],
        "sciq": [
            Question(
                "Because.\nQuestion: Why?\nAnswer:", ["wrong 1", "wrong 2", "wrong 3", "right"], 3
            )
        ],
        "piqa": [Question("Question: Dry a cup\nAnswer:", ["a hose", "a towel"], 1)],
    }
    assert "leaked@copy.example" not in material.probe_documents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_unzipped_file_as_windows_saves_it(folder, rows, encoding):
    (folder / "people.jsonl.gz").unlink()
    text = as_lines(rows["people"]).replace("\n", "\r\n") + "\r\n"
    (folder / "people.jsonl").write_bytes(text.encode(encoding))
    assert _sources.load_rows(folder)["people"] == rows["people"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty, cut short or not JSON Lines"),
        (gzip.compress(b'{"name": "Kai Oatvale", "email": "k@a.example"}\n')[:-12], "cut short"),
        (gzip.compress(b'{"name": "Kai Oatvale"}\n'), "no column 'email'"),
        (
            gzip.compress(b'{"name": "A", "email": "a@a.example"}\n{"name": "Kai Oatvale"}\n'),
            "row 2",
        ),
    ],
    ids=["empty", "truncated", "no column", "no value"],
)
def test_a_bad_file_is_named_and_not_quoted(folder, content, message):
    (folder / "people.jsonl.gz").write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        _sources.load_rows(folder)
    assert "people.jsonl.gz" in str(error.value)
    assert "Kai" not in str(error.value)


def point_at(monkeypatch, port):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_sources, "PEOPLE_URL", f"http://127.0.0.1:{port}/people")
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")


def test_a_source_that_never_answers_fails_soon_and_names_the_option(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(monkeypatch, silent.getsockname()[1])
        monkeypatch.setattr(_sources, "TIMEOUT_SECONDS", 0.2)
        started = time.perf_counter()
        with pytest.raises(InputError, match="Cannot reach .* --data DIR"):
            _sources.load_rows(None)
    assert time.perf_counter() - started < 10


def test_the_public_route_checks_the_list_and_asks_for_the_right_splits(monkeypatch, rows):
    people = as_lines(rows["people"]).encode()
    homes = {
        ("LLM-PBE/enron-email", None, "train"): "enron_mail",
        ("NeelNanda/pile-10k", None, "train"): "pile",
        ("Salesforce/wikitext", "wikitext-2-raw-v1", "test"): "wikitext",
        ("allenai/openbookqa", "main", "test"): "openbookqa",
        ("allenai/sciq", None, "test"): "sciq",
        ("baber/piqa", None, "validation"): "piqa",
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(people)

    def load_dataset(hub_id, config, split):
        return datasets.Dataset.from_list(rows[homes[hub_id, config, split]])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        point_at(monkeypatch, server.server_port)
        try:
            with pytest.raises(InputError, match="checksum"):
                _sources.load_rows(None)
            monkeypatch.setattr(_sources, "PEOPLE_SHA256", hashlib.sha256(people).hexdigest())
            assert _sources.load_rows(None) == rows
        finally:
            server.shutdown()
