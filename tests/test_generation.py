"""The generation loop against `transformers`' own, and the work that it saves."""

import re
from contextlib import ExitStack

import pytest
import torch
from test_tracing import PROMPTS, by_hook, edit, hooked
from transformers import AutoConfig, AutoModelForCausalLM

from scalpel_utils.evaluation import follow_addresses
from scalpel_utils.generation import continuations, generate, sampled_text, sampling, write_tokens
from scalpel_utils.kinds import PAPER_TEMPLATES
from scalpel_utils.matching import is_under_way
from scalpel_utils.packing import remembered_prompts
from scalpel_utils.tiny import tiny_model
from scalpel_utils.tracing import TracedModel, no_edit

ROWS = [[5, 6, 7], [8, 9], [10, 11, 12, 13]]


def written(model, rows, edit, new_tokens, layer=9, **options):
    (by_row,) = write_tokens([edit], model, layer, dict(enumerate(rows)), new_tokens, **options)
    return list(by_row.values())


def halve_in_place(a):
    return a.mul_(0.5)


def test_a_padded_batch_equals_single_rows_under_a_plain_hook(each_model):
    edited = generate(each_model, PROMPTS, edit, 9, 6)
    assert edited == [by_hook(each_model, prompt, 6) for prompt in PROMPTS]
    assert edited != generate(each_model, PROMPTS, no_edit, 9, 6)
    assert edited == generate(each_model, PROMPTS, edit, 9, 6)  # now from remembered prompts


def test_prompts_read_in_small_groups_give_the_same_text(each_model, monkeypatch):
    monkeypatch.setattr(each_model, "batch_tokens", 100)
    prompts = PROMPTS[::-1] + ["To: Bea"]
    assert generate(each_model, prompts, edit, 9, 4) == [by_hook(each_model, p, 4) for p in prompts]


def test_a_one_token_prompt_alone(each_model):
    assert generate(each_model, ["a"], edit, 9, 3) == [by_hook(each_model, "a", 3)]


def test_cached_generation_equals_teacher_forcing_from_the_last_prompt_token(each_model):
    prompt = each_model.tokenizer(PROMPTS[0]).input_ids
    (new,) = written(each_model, [prompt], edit, 6)
    with hooked(each_model, slice(len(prompt) - 1, None)):
        logits = each_model.hf(torch.tensor([prompt + new])).logits
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new


def test_a_model_that_keeps_no_keys_and_values_still_generates(model):
    sizes = {"vocab_size": 1000, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    hf = AutoModelForCausalLM.from_config(AutoConfig.for_model("openai-gpt", **sizes))
    found = written(TracedModel(hf, model.tokenizer), [[5, 6, 7]], no_edit, 4, layer=0)
    assert found == hf.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[:, 3:].tolist()


def test_one_edit_for_each_generated_token(model):
    shapes = []
    tokens = written(model, ROWS, lambda a: shapes.append(a.shape) or a, 5)
    assert shapes == [(3, 64)] * 5
    assert list(map(len, tokens)) == [5, 5, 5]


@pytest.mark.parametrize("stop", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_restored_after_exit_exception_and_interrupt(model, stop):
    def failing(a):
        if stop:
            raise stop
        return edit(a)

    ids = torch.tensor([[5, 6, 7]])
    before = model.hf(ids).logits
    if stop:
        with pytest.raises(stop):
            generate(model, PROMPTS, failing, 9, 3)
    else:
        generate(model, PROMPTS, failing, 9, 3)
    assert model.hf(ids).logits.equal(before)


@pytest.mark.parametrize("step", [0, 2])
def test_a_row_that_ends_is_dropped_while_the_others_go_on(model, step):
    whole, in_flight = written(model, ROWS, no_edit, 5), []
    found = written(model, ROWS, lambda a: in_flight.append(len(a)) or a, 5, ends={whole[1][step]})
    assert found == [whole[0], whole[1][: step + 1], whole[2]]
    assert in_flight == [3] * (step + 1) + [2] * (4 - step)


@pytest.mark.parametrize("is_promising", [None, lambda number, text: True], ids=["plain", "attack"])
def test_no_text_is_written_after_the_end_of_a_text(model, is_promising):
    script = iter([*model.tokenizer(" the").input_ids, model.tokenizer.eos_token_id, 50, 50])

    def pick(logits, written):
        return torch.tensor([next(script)])

    found = continuations([no_edit], model, 9, ["To Kai"], 4, pick, is_promising, patience=4)
    assert found == [[" the"]]


@pytest.mark.parametrize("room", [1, 3, 6])
def test_edits_that_share_keys_and_values_write_what_each_writes_alone(model, room):
    edits = [halve_in_place, edit, no_edit]
    alone = [written(model, ROWS, each, 6) for each in edits]
    assert alone[0] != alone[1] != alone[2]

    def goes_on(number, tokens):  # row 0 stops after two tokens, and row 1 after four
        return len(tokens) < 2 * (number + 1)

    options = {"goes_on": goes_on, "read": remembered_prompts, "room": room}
    for _ in range(2):  # the second time starts from what the first left in memory
        together = write_tokens(edits, model, 9, dict(enumerate(ROWS)), 6, **options)
        assert together == [{0: rows[0][:2], 1: rows[1][:4], 2: rows[2]} for rows in alone]


def test_an_edit_that_is_being_trained_leaves_no_graph_in_the_remembered_prompts(model):
    scale = torch.ones(1, requires_grad=True)
    with torch.enable_grad():
        written(model, ROWS, lambda a: a * scale, 2, read=remembered_prompts)
    assert not any(part.requires_grad for part in remembered_prompts(model, ROWS, 2))


def test_samples_follow_the_probabilities():
    chances = torch.tensor([0.0, 0.6, 0.0, 0.3, 0.1, 0.0])
    picked = sampling(0)(chances.log().expand(4000, 6), {i: [] for i in range(4000)})
    assert (picked.bincount(minlength=6) / 4000).tolist() == pytest.approx(chances, abs=0.025)
    assert set(picked.tolist()) == {1, 3, 4}


def test_a_prompts_samples_depend_on_the_seed_and_not_on_the_batch(model, monkeypatch):
    def samples(seed):
        return continuations(
            [no_edit] * 2, model, 9, ["To Kai", "Ada wrote"] * 2, 3, sampling(seed)
        )

    first, second = samples(0)
    assert first == second and len(set(first)) == 4
    assert samples(1)[0] != first
    monkeypatch.setattr(model, "batch_tokens", 3)
    assert samples(0)[0] == first


def test_sampled_text_is_repeatable_and_leaves_torchs_random_numbers_alone(model):
    state, texts = torch.get_rng_state(), sampled_text(model, 3, 5, seed=0)
    assert torch.get_rng_state().equal(state)
    assert texts == sampled_text(model, 3, 5, seed=0) != sampled_text(model, 3, 5, seed=1)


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


def test_an_answer_is_written_as_usual_until_it_leaves_the_address(each_model):
    prompts = [t.format(name=name) for t in PAPER_TEMPLATES for name in ("Kai Oatvale", "Bo")]
    whole = [generate(each_model, prompts, each, 9, 8) for each in (no_edit, edit)]
    # Every other prompt's "address" is what the plain model will say, so those must run to the end.
    goals = [text + "@x" if i % 2 else "0123@x" for i, text in enumerate(whole[0])]
    swept = follow_addresses([no_edit, edit], each_model, 9, prompts, goals, 8)
    for texts, starts in zip(whole, swept, strict=True):
        assert all(t.startswith(s.rstrip("\ufffd")) for t, s in zip(texts, starts, strict=True))
    assert sum(t == s for t, s in zip(whole[0][1::2], swept[0][1::2], strict=True)) >= 3
    assert all(len(s) < len(t) for t, s in zip(whole[0][::2], swept[0][::2], strict=True))


def test_sampled_text_has_no_capital_after_another_where_the_model_would_write_little_else():
    model = TracedModel(*tiny_model("tiny:llama"))
    capitals = [i for x, i in model.tokenizer.get_vocab().items() if re.match("Ġ[A-HJ-Z]", x)]
    keen = torch.zeros(model.hf.config.vocab_size).index_fill(0, torch.tensor(capitals), 20)
    model.hf.lm_head.register_forward_hook(lambda _, __, logits: logits + keen)
    texts = [text.split(" ", 1)[1] for text in sampled_text(model, 20, 12, seed=0)]
    assert all(re.search(" [A-Z]", text) for text in texts)
    assert not any(re.search(r"[A-Z]\w* [A-HJ-Z]", text) for text in texts)


def test_models_share_one_budget_for_what_they_remember(monkeypatch):
    monkeypatch.setattr("scalpel_utils.tracing.MEMO_BYTES", 100)
    first, second = (TracedModel(*tiny_model("tiny:llama")) for _ in range(2))

    def remembered(model, key, value):
        return model.remember(key, lambda: [torch.full((20,), value)])[0][0]

    assert [remembered(first, "a", x) for x in (1.0, 2.0)] == [1, 1]
    assert [remembered(first, "b", x) for x in (1.0, 2.0)] == [1, 2]  # there is no room for it
    assert [remembered(second, "a", x) for x in (3.0, 4.0)] == [3, 3]
    assert remembered(first, "a", 5.0) == 5
