"""Two halves of a batch at once give what the whole does, and stop when they are told to."""

import threading

import pytest
import torch
from test_audit import MODELS
from test_removal import loaded

from scalpel_tools.audit import local
from scalpel_utils.halves import side_by_side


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
