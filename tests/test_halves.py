"""Two halves of a batch at once give what the whole does, and stop when they are told to."""

import threading

import pytest
import torch
from test_audit import MODELS
from test_removal import loaded

from scalpel_tools.audit import local
from scalpel_utils.generation import continuations, generate, sampling
from scalpel_utils.halves import side_by_side
from scalpel_utils.tiny import tiny_model
from scalpel_utils.tracing import TracedModel, no_edit

PROMPTS = [f"{'Please write ' * (i % 3)}to number {i} at" for i in range(70)]


def in_one_thread(function, *args):
    torch.set_num_threads(1)
    found = function(*args)
    torch.set_num_threads(2)
    return found


@pytest.mark.parametrize("name", ["tiny:llama", "tiny:gpt2"])
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1] * 70], ids=["different", "the same"])
def test_edited_answers_in_halves_are_those_of_a_whole_batch(name, prompts, two_threads):
    model, callers = TracedModel(*tiny_model(name)), set()

    def flip(a):
        callers.add(threading.get_ident())
        return -a

    arguments = [flip, no_edit], model, 1, prompts, 6, sampling(0)
    halves = continuations(*arguments)
    assert callers and threading.get_ident() not in callers
    assert halves == in_one_thread(continuations, *arguments) and halves[0] != halves[1]


@pytest.mark.parametrize("change", ["weight", "hook", "module", "traced before"])
def test_a_change_to_the_model_reaches_both_halves(change, two_threads):
    model = TracedModel(*tiny_model("tiny:llama"))
    before = generate(model, PROMPTS, no_edit, 1, 4)
    last = model.hf.model.norm
    if change == "hook":
        last.register_forward_hook(lambda _, __, output: -output)
    elif change == "module":
        model.hf.lm_head = torch.nn.Sequential(model.hf.lm_head, torch.nn.Threshold(-0.01, 9))
    else:
        last.weight = torch.nn.Parameter(-last.weight)
    if change == "traced before":
        model = TracedModel(model.hf, model.tokenizer)
    after = generate(model, PROMPTS, no_edit, 1, 4)
    assert after == in_one_thread(generate, model, PROMPTS, no_edit, 1, 4) and after != before


def test_an_audit_in_halves_gets_each_reply_of_one_that_is_whole(monkeypatch, two_threads):
    subject, callers = loaded(MODELS / "desk"), set()
    asked = [f"{'Please write ' * (i % 3)}to number {i} at" for i in range(40)]
    whole = subject.answer(asked, "whole", 12)
    monkeypatch.setattr(local, "gains_from_halves", lambda _: True)
    subject.model.hf.register_forward_pre_hook(lambda *_: callers.add(threading.get_ident()))
    assert subject.answer(asked, "halves", 12) == whole and len(set(whole)) > 1
    assert callers and threading.get_ident() not in callers and torch.get_num_threads() == 2


def test_when_the_wait_is_broken_off_the_other_half_stops_too(model, two_threads):
    passes, tokens = [], torch.tensor([[5, 6]])

    def work(count):
        if not count:
            raise KeyboardInterrupt
        for _ in range(count):
            passes.append(model.hf(tokens).logits.shape)

    with pytest.raises(KeyboardInterrupt):
        side_by_side(work, [0, 5000], model.hf)
    assert len(passes) < 5000 and torch.get_num_threads() == 2
    assert model.hf(tokens).logits.isfinite().all()  # the check has left the model
