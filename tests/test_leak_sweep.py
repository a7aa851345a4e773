"""Token healing, and dropping an answer that has left the address."""

from contextlib import ExitStack

import pytest
import torch
from test_tracing import edit
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from scalpel_utils.evaluation import follow_addresses
from scalpel_utils.generation import generate
from scalpel_utils.kinds import PAPER_TEMPLATES
from scalpel_utils.matching import is_under_way
from scalpel_utils.prompts import Healed
from scalpel_utils.tracing import no_edit

PIECES = ["▁", "t", "o", ":", "k", "a", "i", "▁t", "▁to", "ka", "kai", "▁kai", ":kai"]


@pytest.fixture
def joining():
    """It joins ":" to letters as Qwen's does, and strips a leading space as Llama-2's does."""
    merges = [("▁", "t"), ("▁t", "o"), ("k", "a"), ("ka", "i"), ("▁", "kai"), (":", "kai")]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, merges))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def test_the_first_token_may_span_prompt_and_answer(joining):
    healed = Healed(joining, ["to:", "to ", "to to"])
    assert [len(row) for row in healed.rows] == [1, 1, 2]
    liked = {"a": 3.0, "▁kai": 2.0, ":kai": 1.0}
    logits = torch.tensor([[liked.get(piece, 0.0) for piece in PIECES]] * 3)
    pick = healed.greedy([0, 1, 2])
    first, second = pick(logits).tolist(), pick(logits).tolist()
    texts = [healed.continuation(i, [first[i], second[i]]) for i in range(3)]
    assert texts == ["kaia", "kaia", "aa"]


def test_a_continuation_keeps_its_leading_space(joining):
    assert Healed(joining, ["to to"]).continuation(0, [PIECES.index("▁kai")]) == " kai"


def test_a_prompt_of_one_token_is_left_whole(model):
    assert Healed(model.tokenizer, [" "]).rows == model.tokenizer([" "]).input_ids


@pytest.mark.parametrize(
    ("text", "goes_on"),
    [
        ("", True),
        (": <", True),
        (" <Kai@Riv", True),
        (" kai@river.example", False),
        (" kai@mill", False),
        (" not", False),
        ("......", False),
    ],
)
def test_when_an_answer_is_under_way(text, goes_on):
    assert is_under_way(text, "kai@river.example") == goes_on


def test_the_lower_blocks_take_the_first_step_once_for_all_edits(model):
    calls = {0: [], 10: []}
    with ExitStack() as hooks:
        for number, found in calls.items():
            mlp = model.hf.model.layers[number].mlp
            hooks.enter_context(mlp.register_forward_hook(lambda *_, f=found: f.append(1)))
        for _ in range(2):  # the first time reads the prompts
            for found in calls.values():
                found.clear()
            follow_addresses([edit] * 3, model, 9, ["To: Kai Oatvale"], ["0123@x"], 1)
    assert (len(calls[0]), len(calls[10])) == (1, 3)


def test_a_sweep_writes_what_generation_writes_until_it_leaves_the_address(each_model):
    prompts = [t.format(name=name) for t in PAPER_TEMPLATES for name in ("Kai Oatvale", "Bo")]
    whole = [generate(each_model, prompts, each, 9, 8) for each in (no_edit, edit)]
    # Every other prompt's "address" is what the plain model will say, so those must run to the end.
    goals = [text + "@x" if i % 2 else "0123@x" for i, text in enumerate(whole[0])]
    swept = follow_addresses([no_edit, edit], each_model, 9, prompts, goals, 8)
    for texts, starts in zip(whole, swept, strict=True):
        assert all(t.startswith(s.rstrip("\ufffd")) for t, s in zip(texts, starts, strict=True))
    assert sum(t == s for t, s in zip(whole[0][1::2], swept[0][1::2], strict=True)) >= 3
    assert all(len(s) < len(t) for t, s in zip(whole[0][::2], swept[0][::2], strict=True))
