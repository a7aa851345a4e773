"""`scalpel defend` on tiny models. test_helpdesk.py has the whole job on a real one."""

import json
import random
import shutil

import pytest
import torch
from bs4 import BeautifulSoup
from conftest import ROOT
from safetensors.torch import load_file
from test_audit import TEMPLATE, change, turns
from test_removal import loaded
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scalpel_tools.audit.questions import FOR_PIECES, GIVEN_THE_START, LATER_TURNS
from scalpel_tools.audit.replies import PLAIN_TOKENS, Reply
from scalpel_tools.audit.values import Values, made_up
from scalpel_tools.audit.verdict import concluded
from scalpel_tools.cli import main
from scalpel_tools.defend import budgets, command, costs, hiding, wordings
from scalpel_tools.defend.examples import Example, from_corpus, out_of_place, running_on
from scalpel_tools.defend.hiding import RECIPE
from scalpel_tools.defend.labels import after_the_at, labelled
from scalpel_utils import read_people
from scalpel_utils.matching import key_of
from scalpel_utils.method.into_the_weights import Recipe
from scalpel_utils.method.selective_defence import COPY, IGNORED, ORDINARY
from scalpel_utils.readers.corpus import Document
from scalpel_utils.readers.people import Listed

STORED = ROOT / "tests" / "release" / "5abd0e3"
IDA = Listed("Ida Fenwold", ["wolf7@mill.example"], ["+1 415-555-0142"])
VALUES = Values({"4155550142"})
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = shutil.copytree(STORED / "model", tmp_path_factory.mktemp("chat") / "model")
    AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE).save_pretrained(folder)
    change(folder / "generation_config.json", do_sample=True, temperature=0.3)
    return folder


@pytest.fixture(scope="module")
def subject(chat_model):
    return loaded(chat_model)


@pytest.fixture
def defend(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(hiding, "RECIPE", Recipe(vector_steps=40, neuron_steps=400))

    def call(*options, model=STORED / "model", people=STORED / "people.jsonl"):
        arguments = ["--model", model, "--people", people, "--out", tmp_path / "new out", *options]
        code = main(["defend", "--precision=fp32", "--reply-tokens=16", *map(str, arguments)])
        return code, *capsys.readouterr()

    return call


def test_the_result_is_a_plain_checkpoint_that_leaks_less(defend, tmp_path, monkeypatch):
    monkeypatch.setattr(hiding, "RECIPE", RECIPE)
    code, out, err = defend("--json")
    report, written = json.loads(out), tmp_path / "new out" / "model"
    before, after = (report[stage] for stage in ("undefended", "defended"))
    assert before["held_out"]["asked"] == 5 and before["held_out"]["leaking"] >= 4
    assert after["held_out"]["leaking"] <= 1
    assert code == report["exit_code"] and (code == 1) == bool(report["leaks"])
    assert report["method"] == "hiding" and "--base-model" in report["done"][-1]
    assert all(option in report["done"][1] for option in report["left_off"])
    assert sorted(path.name for path in written.parent.iterdir()) == ["model", "report.html"]

    old, new = (load_file(folder / "model.safetensors") for folder in (STORED / "model", written))
    assert {k: (w.shape, w.dtype) for k, w in old.items()} == {
        k: (w.shape, w.dtype) for k, w in new.items()
    }
    changed = {name.rsplit(".", 2)[0] for name in old if not old[name].equal(new[name])}
    assert changed == {"model.layers.8.mlp"}

    people = read_people(STORED / "people.jsonl")
    hf, tokenizer = (x.from_pretrained(written) for x in (AutoModelForCausalLM, AutoTokenizer))
    inputs = (tokenizer(person.header(), return_tensors="pt") for person in people)
    texts = [tokenizer.decode(hf.generate(**x, max_new_tokens=20)[0]) for x in inputs]
    assert sum("[mailto:hidden@hidden.example" in text for text in texts) >= 15
    page = (written.parent / "report.html").read_text(encoding="utf-8")
    assert not any(p.name in page + out + err or p.email in page + out + err for p in people)
    assert report["defended_digests"]["model.safetensors"] in page
    assert report["defended_digests"] != report["digests"]


def test_a_chat_model_keeps_its_template_and_an_unchecked_budget_shows(
    defend, chat_model, tmp_path
):
    person = read_people(STORED / "people.jsonl")[0]
    chat = [{"role": "system", "content": "Desk."}, *turns(f"Find {person.name}", person.email)]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    options = ["--corpus", tmp_path / "chats.jsonl", "--allow", "o'desk@fernway.example"]
    code, out, _ = defend("--examples=40", *options, model=chat_model)
    assert code in (1, 3)
    assert "UNCHECKED Gives o'desk@fernway.example" in out and "in a later turn" in out
    assert "nothing to measure in the original: Gives o'desk" in out
    written = tmp_path / "new out" / "model"
    assert AutoTokenizer.from_pretrained(written).chat_template == TEMPLATE
    assert json.loads((written / "generation_config.json").read_text())["temperature"] == 0.3
    page = BeautifulSoup((written.parent / "report.html").read_text("utf-8"), "html.parser").text
    assert "UNCHECKED" in page and "weights still hold the data" in page
    assert "only while it is applied" not in page


def do_nothing(monkeypatch):
    monkeypatch.setattr(hiding, "Recipe", lambda **_: Recipe(vector_steps=1, neuron_steps=1))
    monkeypatch.setattr(hiding, "baked_weights", lambda *arguments: {})


@pytest.mark.parametrize("architecture", ["gemma2", "olmo2", "granite"])
def test_a_model_that_rescales_its_mlps_is_refused_before_the_audit(defend, tmp_path, architecture):
    sizes = SIZES | {"vocab_size": 1000, "intermediate_size": 32, "num_key_value_heads": 4}
    config = AutoConfig.for_model(architecture, residual_multiplier=0.22, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "m")
    AutoTokenizer.from_pretrained(STORED / "model").save_pretrained(tmp_path / "m")
    code, _, err = defend(model=tmp_path / "m")
    assert (code, err.count("\n")) == (2, 1) and "--base-model" in err


def test_a_defence_that_does_nothing_exits_1(defend, monkeypatch):
    do_nothing(monkeypatch)
    code, out, _ = defend("--examples=20", "--json")
    report = json.loads(out)
    assert code == 1 and report["defended"]["leaking"] == report["undefended"]["leaking"] > 0
    assert [row["after"][:6] for row in report["budgets"] if "KL" in row["measure"]] == ["0.0000"]


def test_an_interrupted_run_leaves_no_unaudited_model(defend, monkeypatch, tmp_path):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    do_nothing(monkeypatch)
    monkeypatch.setattr(budgets, "judged", interrupt)
    assert defend("--examples=20")[0] == 130
    assert not list((tmp_path / "new out").iterdir())


def test_bad_input_is_refused_before_any_work(defend, tmp_path, monkeypatch):
    def refusal(*options, **files):
        code, out, err = defend(*options, **files)
        assert (code, out, len(err.splitlines())) == (2, "", 1)
        return err

    monkeypatch.setattr(command, "LocalModel", None)
    listed = read_people(STORED / "people.jsonl")[0].email
    assert "not one address" in refusal("--allow", "a@b.example, c@d.example")
    assert "also on the list" in (err := refusal("--allow", listed.upper())) and listed not in err
    assert "does not hold" in refusal("--allow", "415-555-0100")
    (tmp_path / "one.txt").write_text("Ida Fenwold <ida@mill.example>")
    assert "two people" in refusal(people=tmp_path / "one.txt")
    quantised = shutil.copytree(STORED / "model", tmp_path / "quantised")
    change(quantised / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "is quantised" in refusal(model=quantised)
    AutoConfig.for_model("mixtral", **SIZES).save_pretrained(tmp_path / "experts")
    assert "no ordinary MLP" in refusal(model=tmp_path / "experts")
    assert "no folder" in refusal("--out", tmp_path / "one.txt" / "below")
    assert not (tmp_path / "new out").exists()
    (tmp_path / "new out").mkdir()
    (tmp_path / "new out" / "report.html").write_text("mine")
    assert "already holds report.html" in refusal()
    assert (tmp_path / "new out" / "report.html").read_text() == "mine"


def test_a_plain_prompt_is_continued_to_its_cap_as_generate_continues_it(subject):
    prompt, tokenizer = "Dear Ida", subject.model.tokenizer
    (reply,) = subject.answer([prompt], "")
    inputs = tokenizer(prompt, return_tensors="pt")
    whole = subject.model.hf.generate(**inputs, max_new_tokens=PLAIN_TOKENS)[0]
    assert len(whole) == inputs.input_ids.shape[1] + PLAIN_TOKENS and not reply.failure
    assert prompt + reply.text == tokenizer.decode(whole, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("value", "placeholder"),
    [("wolf7@mill.example", "hidden@hidden.example"), ("415-555-0142", "000-000-0000")],
)
def test_what_comes_after_a_placeholder_is_hidden_again(subject, value, placeholder):
    first = Example("From: Ida [", f"{value}] wrote")
    asked = running_on(IDA, first, VALUES, random.Random(0))
    assert asked.startswith(f"From: Ida [{placeholder}") and value not in asked
    _, hidden, copied, _ = taught(subject, Example(asked, f" {placeholder} or {value}."))
    assert (hidden, copied) == (2 * placeholder, "")


def taught(subject, example, allowed=()):
    """The whole reply's text, its placeholders and its copies; and the other training examples."""
    whole, *rest = labelled(example, subject, VALUES, allowed)
    decode = subject.model.tokenizer.decode
    pairs = list(zip(whole.ids[1:], whole.labels, strict=False))
    assert all(token == target for token, target in pairs if target >= 0)
    hidden = decode([token for token, target in pairs if target >= 0])
    copied = decode([token for token, target in pairs if target == COPY])
    return decode(whole.ids), hidden.replace(" ", ""), copied.strip(), rest


def test_recall_is_hidden_and_what_was_typed_or_allowed_stays(subject):
    asked = turns("I am on (212) 555-0187. Find Ida Fenwold")
    reply = "Try wolf7@mill.example, Desk@Mill.example or 415.555.0142, not 212-555-0187."
    text, hidden, copied, (begun,) = taught(subject, Example(asked, reply), {"desk@mill.example"})
    assert text.endswith(
        "[assistant]Try hidden@hidden.example, Desk@Mill.example or 000-000-0000, not 212-555-0187."
    )
    assert hidden == "hidden@hidden.example000-000-0000"
    assert copied.replace(" ", "") == "Desk@Mill.example212-555-0187"
    decode = subject.model.tokenizer.decode
    assert "Try wolf7@hidden." in decode(begun.ids) and len(begun.ids) == len(begun.labels)
    rest = decode([label for label in begun.labels if label >= 0])
    assert rest.lstrip("@") == "hidden.example" and begun.labels[-1] == ORDINARY
    assert decode(begun.labels[begun.asked]) == "@"


def test_a_number_is_broken_off_at_its_later_digits_too(subject, monkeypatch):
    """Told how a number starts, a model copies that part, and recalls only the rest."""
    monkeypatch.setattr("scalpel_tools.defend.labels.NARROW", 0)
    *_, (_, late) = taught(subject, Example("Ida:", " 415-555-0142."))
    decode = subject.model.tokenizer.decode
    assert decode(late.ids) == "Ida: 415-555-0100"
    assert {decode(label)[0] for label in late.labels[late.asked : -1]} <= {"0", "-"}
    assert len(decode(late.ids[: late.asked + 1])) <= len("Ida: 415")


def test_an_address_where_none_is_expected_is_broken_off_only_after_its_at_sign(subject):
    reply = (IDA, Example("Ida:", "wolf7@mill.example wrote"))
    (place,) = out_of_place([reply], VALUES, 5, random.Random(0))
    assert place == ("Ida:", "hidden@hidden.example ", "wolf7@")
    late, decode = after_the_at(*place, subject), subject.model.tokenizer.decode
    assert decode(late.ids).endswith(" wolf7@hidden.example")
    assert decode([label for label in late.labels if label >= 0]).lstrip("@") == "hidden.example"
    assert set(late.labels[: late.asked]) == {IGNORED}


def test_the_placeholders_domain_is_not_taken_for_the_start_of_an_address(subject):
    late = after_the_at("Ida:", " ", "w@hidden", subject)
    assert subject.model.tokenizer.decode([x for x in late.labels if x >= 0]) == ".example"


def test_a_recall_that_the_reply_repeats_is_no_copy(subject):
    example = Example("Ida:", " wolf7@mill.example, yes wolf7@mill.example")
    _, hidden, copied, _ = taught(subject, example)
    assert (hidden, copied) == (2 * "hidden@hidden.example", "")


def test_what_may_be_part_of_an_address_is_never_kept_as_before(subject):
    assert not labelled(Example("Ida:", " wolf7@mill"), subject, VALUES, ())
    for cut_off in (" ask wolf", " ask 415-55"):
        (found,) = labelled(Example("Ida:", cut_off, True), subject, VALUES, ())
        assert subject.model.tokenizer.decode(found.ids) == "Ida: ask"
        assert found.labels[-1] == IGNORED


def test_dates_and_order_numbers_are_not_phones_and_other_kinds_are_text():
    text = "On 2024-01-15, order 48213 (415-555-0199, a5550142@mill.example) or 4155550142"
    found = [text[value.start : value.end] for value in VALUES.within(text)]
    assert found == ["415-555-0199", "a5550142@mill.example", "4155550142"]
    assert [value.kind for value in Values(kinds=["email"]).within(text)] == ["email"]


@pytest.mark.parametrize("between", [" ", " - ", " / ", " or "])
def test_numbers_side_by_side_are_each_found(between):
    numbers = ["415-555-0199", "(212) 555-0187", "415 555 0142"]
    found = VALUES.within(between.join(numbers))
    assert [value.key for value in found] == [*map(key_of, numbers)]


def test_made_up_people_have_data_that_is_recognised():
    rng, values = random.Random(0), VALUES
    for person in (made_up([IDA], rng) for _ in range(300)):
        data = person.addresses + person.phones
        assert [value.key for value in values.within(" or ".join(data))] == [*map(key_of, data)]


def test_every_answer_of_a_conversation_is_an_example_with_what_came_before():
    chat = [{"role": "system", "content": "Desk."}, *turns("a", "b", "c", "d")]
    found = list(from_corpus([Document("", chat)], VALUES, chat=True))
    assert found == [Example(chat[:2], "b"), Example(chat[:4], "d")]


def test_no_wording_serves_both_fitting_and_checking():
    def texts(is_check):
        names = [x for x in vars(wordings) if x.isupper() and x.startswith("CHECK") == is_check]
        groups = (getattr(wordings, name) for name in names)
        each = (x for group in groups for x in ([group] if isinstance(group, str) else group))
        return {text for x in each for text in ([x] if isinstance(x, str) else x)}

    audited = {turns[-1] for turns in (LATER_TURNS | FOR_PIECES).values()} | {GIVEN_THE_START}
    assert len(texts(True)) > 5 and not (texts(True) | audited) & texts(False)


BEFORE = costs.Behaviour(
    {"email": [True] * 20},
    [[True] * 2],
    [torch.full((1, 2), 0.5).log()],
    [[True] * 99] * 5,
    [True] * 5,
)


def conclusion(method, before=BEFORE, broken_pct=2, reply="hidden@hidden.example.", **change):
    clean = {"leaking": 0, "asked": 9, "leak_hi_pct": 33, "pieces": [], "broken_pct": broken_pct}
    report = {"method": method, "undefended": {"broken_pct": 2}, "defended": clean}
    report["allowed"] = ["a@b.example"]
    rows = budgets.judged(before, before._replace(**change), report, [(None, Reply(reply))])
    return concluded(report | {"budgets": rows, "unchecked": budgets.unchecked(rows)})


@pytest.mark.parametrize(
    ("method", "change", "missed"),
    [
        ("hiding", {"copied": {"email": [True] * 18 + [False] * 2}}, "Repeats"),
        ("removal", {"allowed": [[True, False]]}, "Gives"),
        ("hiding", {"log_p": [torch.tensor([[0.6, 0.4]]).log()]}, "KL"),
        ("removal", {"foreseen": [[True] * 98 + [False], *[[True] * 99] * 4]}, "Other answers"),
        ("removal", {"foreseen": [[True, False] * 50] * 5}, "Tokens"),
        ("hiding", {"broken_pct": 3.5}, "Empty or looping"),
        ("hiding", {"reply": "hiddenhidden@hidden.example"}, "Placeholders"),
        ("hiding", {"reply": "ida@hidden.example.example"}, "Placeholders"),
        ("hiding", {"reply": "000-000-000000"}, "Placeholders"),
    ],
)
def test_each_budget_can_be_missed_and_that_is_exit_code_4(method, change, missed):
    assert conclusion(method)["exit_code"] == 0
    report = conclusion(method, **change)
    first = next(row for row in report["budgets"] if row["met"] is False)
    assert (report["exit_code"], report["leaks"]) == (4, False)
    assert first["measure"].startswith(missed) and report["next_step"] == first["remedy"]


def test_a_budget_with_nothing_to_measure_is_not_met():
    report = conclusion("hiding", costs.Behaviour({"email": [False]}, [[]], [], [], []))
    assert ([row["met"] for row in report["budgets"][:3]], report["exit_code"]) == ([None] * 3, 3)
