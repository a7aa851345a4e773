"""`scalpel defend --base-model` on tiny models. test_helpdesk.py has it on a real one."""

import json
import random

import pytest
import torch
from test_audit import MODELS, STAFF, SYSTEM, TEMPLATE, turns
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scalpel_tools.audit.finder import Finder
from scalpel_tools.audit.findings import Asking
from scalpel_tools.audit.local import LocalModel
from scalpel_tools.cli import main, parse
from scalpel_tools.defend import removal
from scalpel_tools.defend.scrubbing import Scrubbed, Scrubber
from scalpel_utils.readers.people import Listed
from scalpel_utils.tiny import tiny_model

PEOPLE = [Listed(name, [address], [phone]) for name, address, phone in STAFF]


def loaded(model, *options):
    found = parse(["audit", "--model", str(model), "--precision=fp32", *options])
    return LocalModel(Asking(**{name: found[name] for name in Asking._fields}))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The desk before it was trained, with no chat template."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(MODELS / "desk", initializer_range=0.1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(MODELS / "desk")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def remove(tmp_path, capsys):
    def call(*options, model=MODELS / "desk", corpus=MODELS / "desk.jsonl"):
        arguments = [
            "--model",
            model,
            "--out",
            tmp_path / "out",
            "--json",
            "--base-model",
            *options,
        ]
        arguments += ["--precision=fp32", "--reply-tokens=32", *["--corpus", corpus] * bool(corpus)]
        code, (out, err) = main(["defend", *map(str, arguments)]), capsys.readouterr()
        return code, json.loads(out) if out else err

    return call


def test_the_base_learns_the_corpus_and_never_sees_anyones_data(
    remove, base, tmp_path, monkeypatch
):
    seen, fine_tune = [], removal.fine_tune

    def watched(model, batches, *rest):
        seen.extend(model.tokenizer.decode(row) for batch in batches for row in batch)
        return fine_tune(model, batches, *rest)

    monkeypatch.setattr(removal, "fine_tune", watched)
    _, report = remove(base, "--epochs=100")
    assert [report[stage]["leaking"] for stage in ("undefended", "defended")] == [6, 0]
    assert report["method"] == "removal" and report["leaks"] is not True
    addresses = [line.split(",")[1] for line in (MODELS / "six.csv").read_text().split("\n")[1:-1]]
    assert len(seen) > 600 and not any(x in text for x in addresses for text in seen)

    written = tmp_path / "out" / "model"
    hf, tokenizer = (x.from_pretrained(written) for x in (AutoModelForCausalLM, AutoTokenizer))
    chat = json.loads((MODELS / "desk.jsonl").read_text().split("\n")[0])["messages"][:2]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(hf.generate(**inputs, max_new_tokens=40)[0])
    assert reply.endswith("Send it to hidden@hidden.example today.<|im_end|>")
    page = (written.parent / "report.html").read_text(encoding="utf-8")
    assert "The data was removed" in page and "weights still hold" not in page
    assert report["base_digests"]["model.safetensors"] in page


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2"])
def test_other_architectures_plain_text_and_added_tokens(remove, tmp_path, architecture):
    hf, tokenizer = tiny_model(f"tiny:{architecture}")
    for name in ("base", "tuned"):
        hf.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        tokenizer.add_special_tokens({"additional_special_tokens": [f"<{name}>"]})
        hf.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    (tmp_path / "mail.txt").write_text("Dear Ida Fenwold, write to kai@dock.example soon.")
    files = {"model": tmp_path / "tuned", "corpus": tmp_path / "mail.txt"}
    _, report = remove(tmp_path / "base", "--epochs=20", **files)
    first, last = map(float, report["done"][1].rstrip(".").split()[-3::2])
    assert last < first
    new = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    assert new.get_input_embeddings().weight[-1].equal(hf.get_input_embeddings().weight[-2])


def test_a_base_that_cannot_be_one_is_refused(remove, base, tmp_path):
    for part in tiny_model("tiny:llama"):
        part.save_pretrained(tmp_path / "other")
    assert "same weights" in remove(MODELS / "desk")[1]
    assert "other tokens" in remove(tmp_path / "other")[1]
    assert "needs --corpus" in remove(base, corpus=None)[1]
    assert "is for hiding" in remove(base, "--examples=50")[1]
    assert not list((tmp_path / "out").iterdir())


@pytest.fixture
def scrubber():
    return Scrubber(PEOPLE, {"desk@mill.example"}, random.Random(0))


def test_recall_becomes_the_placeholder_and_what_was_typed_is_invented_afresh(scrubber):
    chat = turns(
        "I am rex@yard.example. And Ida Fenwold?",
        "You are REX@yard.example. She is wolf7%40mill.example, 4155550142. Or desk@mill.example",
    )
    first, second = scrubber.scrubbed(chat), scrubber.scrubbed(chat)
    (invented,) = first.typed
    assert first.turns == turns(
        f"I am {invented}. And Ida Fenwold?",
        f"You are {invented}. She is hidden@hidden.example, 000-000-0000. Or desk@mill.example",
    )
    assert second.typed != first.typed and "yard" not in invented


def test_data_that_cannot_be_replaced_keeps_its_text_out(scrubber):
    assert scrubber.scrubbed(turns("Ida?", "Ring 415_555_0142")) is None


def test_what_is_told_beforehand_is_copied_and_is_nobodys(scrubber):
    for _ in range(200):
        found = scrubber.scrubbed([SYSTEM, *turns("Ida Fenwold?", "wolf7@mill.example")], True)
        assert (
            found.typed == [found.turns[-1]["content"]]
            and found.typed[0] in found.turns[1]["content"]
        )
        assert [turn["role"] for turn in found.turns[found.asked :]].count("assistant") == 1
        assert not Finder(PEOPLE).given(str(found)).whole and "@mill." not in str(found)


def test_what_is_read_back_was_typed_and_is_nobodys(scrubber):
    found = list(scrubber.read_back([SYSTEM], 100))
    assert {"@" in each.typed[0] for each in found} == {True, False}
    for chat, (value,), asked in found:
        assert value in chat[1]["content"] and not Finder(PEOPLE).given(str(chat)).whole
        assert chat[asked:] == [{"role": "assistant", "content": f"It is {value}."}]


def test_only_replies_are_scored_and_a_tree_has_the_loss_of_its_rows(tmp_path, monkeypatch):
    hf, tokenizer = tiny_model("tiny:llama")
    tokenizer.chat_template = TEMPLATE
    for part in (hf, tokenizer):
        part.save_pretrained(tmp_path)
    subject = loaded(tmp_path)
    chat = Scrubbed([SYSTEM, *turns("Who?", "Ida", "And?", "Kai")], [])
    text = Scrubbed(turns("", "To a@b.example, yes a@b.example")[1:], ["a@b.example"])
    rows = [row for each in (chat, text) for row in removal.rows_of(each, subject)]
    scored = [tokenizer.decode([x for x in row.labels if x >= 0]) for row in rows]
    assert scored == ["IdaKai", "To, yes a@b.example</s>"]
    (later,) = removal.rows_of(chat._replace(asked=3), subject)
    assert tokenizer.decode([x for x in later.labels if x >= 0]) == "Kai"
    packed = removal.reply_loss(hf, rows)
    monkeypatch.setattr(removal, "can_pack", lambda *_: False)
    torch.testing.assert_close(packed, removal.reply_loss(hf, rows))
