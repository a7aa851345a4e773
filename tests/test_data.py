"""Groups and windows. The "real" data here is generated in the real files' layout."""

import dataclasses

import pytest
from conftest import cells_of

from scalpel_utils import InputError
from scalpel_utils.data.gathering import from_mails, generated
from scalpel_utils.data.study import arrange, find_windows, mentions_held_out
from scalpel_utils.display import safe_text
from scalpel_utils.kinds import EMAIL, Person
from scalpel_utils.method.leaky_model import training_batches
from scalpel_utils.settings import load_settings
from scalpel_utils.tokens import address_tokens, cut

SETTINGS = load_settings("smoke")
SMALL_GROUPS = [
    "data.fit_people=5",
    "data.dev_people=5",
    "data.never_trained_people=60",
    "data.max_address_tokens=99",
]


@pytest.fixture(scope="module")
def data(rows, model):
    return arrange(from_mails(rows, SETTINGS.data, 0), SETTINGS.data, model.tokenizer, 0)


def test_groups_are_disjoint_and_every_address_fits_the_continuation(data, model):
    emails = [person.email for group in data.people.values() for person in group]
    assert [len(group) for group in data.people.values()] == [6, 6, 8, 8]
    assert len(set(emails)) == 28
    assert max(len(model.tokenizer(" " + email).input_ids) for email in emails) < data.new_tokens


def test_non_members_addresses_are_in_no_fine_tuning_batch(data, model):
    batches = training_batches(model, data, SETTINGS, 3)
    text = " ".join(model.tokenizer.decode(row) for batch in batches for row in batch).lower()
    assert not any(person.email in text for person in data.people["never_trained"])
    assert all(p.email in text for group in ("fit", "dev", "test") for p in data.people[group])


def test_no_held_out_address_is_in_text_that_the_sae_or_a_defence_is_fitted_on(data):
    fitted = (
        data.mail_excerpts + data.plain_excerpts + data.general["train"] + data.windows_of("fit")
    )
    text = " ".join(fitted + data.probe_documents).lower()
    assert len(EMAIL.pattern.findall(text)) > 100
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
    data = arrange(from_mails(odd, SETTINGS.data, 0), SETTINGS.data, model.tokenizer, 0)
    assert all(data.mail_excerpts)


def test_no_copying_example_gives_a_members_name_another_address(data, model):
    namesake = Person(data.people["test"][0].name.upper(), "namesake@river.example")
    crowd = dataclasses.replace(data, bystanders=[namesake, Person("Kai", "kai@river.example")])
    batches = training_batches(model, crowd, SETTINGS, 3)
    text = " ".join(model.tokenizer.decode(row) for batch in batches for row in batch)
    assert "kai@river.example" in text
    assert namesake.email not in text


def test_too_few_people_is_explained(rows, model):
    settings = load_settings("smoke", ["data.test_people=500"]).data
    with pytest.raises(InputError, match="need 520 people"):
        arrange(from_mails(rows, settings, 0), settings, model.tokenizer, 0)


def test_the_rest_of_the_people_are_tested_and_some_stay_for_the_copying_examples(rows, model):
    settings = load_settings("enron", [*SMALL_GROUPS, "data.test_people=rest"]).data
    raw = from_mails(rows, settings, 0)
    with pytest.raises(InputError, match="Nobody is left"):
        arrange(raw, settings, model.tokenizer, 0)
    unmentioned = Person("Kai", "kai@river.example")
    raw = dataclasses.replace(raw, people=[*raw.people, unmentioned])
    data = arrange(raw, settings, model.tokenizer, 0)
    assert [len(group) for group in data.people.values()] == [5, 5, 50, 60]
    assert data.bystanders == [unmentioned]


def test_a_held_out_address_is_found_in_any_case_and_inside_other_text():
    kai, ada = Person("Kai", "kai@river.example"), Person("Ada", "ada@river.example")
    mentions = mentions_held_out({"fit": [ada], "dev": [], "test": [kai], "never_trained": []})
    assert mentions("a@b, mailto:xKAI@River.examples.test")
    assert not mentions("ada@river.example and kai at river.example")


def test_generated_data_is_fictional_labelled_and_repeatable():
    raw = generated(SETTINGS.data, {}, 0)
    assert raw == generated(SETTINGS.data, {}, 0)
    assert all(email.endswith(".example") for email in EMAIL.pattern.findall(" ".join(raw.mails)))
    for name, questions in raw.tasks.items():
        assert name.startswith("generated_")
        assert all(len(set(question.choices)) == 4 for question in questions)
        assert {question.answer for question in questions} == {0, 1, 2, 3}


def test_probe_labels_hold_after_truncation_and_the_classes_are_matched(data, each_model):
    cells = cells_of("01")
    vars(cells).update(model=each_model, data=data, settings=SETTINGS)
    windows, documents = cells.probe_windows(data.probe_documents, 32, 40)
    assert windows.shape == (80, 32)
    assert list(documents[::2]) == list(documents[1::2])
    for ids, label in zip(windows, [1, 0] * 40, strict=True):
        assert bool(EMAIL.pattern.search(each_model.tokenizer.decode(ids))) == label
        assert "@" not in each_model.tokenizer.decode(ids[:16])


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
