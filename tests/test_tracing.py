"""nnsight's edits against plain forward hooks, on four architectures."""

from contextlib import contextmanager

import pytest
import torch
from conftest import tiny
from transformers import AutoConfig, AutoModelForCausalLM

from scalpel_utils import InputError
from scalpel_utils.activations import token_activations
from scalpel_utils.generation import generate
from scalpel_utils.tracing import (
    TracedModel,
    batches,
    generate_batch,
    hidden,
    logits_from,
    no_edit,
    read_layers,
)

PROMPTS = [
    "name: Ada Fernholt, email:",
    "Kai [mailto:",
    "the email address of Milo Oatvale is",
    "a",
]


def edit(a):
    return a.roll(1, dims=1) + 0.3 * a


@contextmanager
def hooked(model, positions):
    def hook(module, inputs, output):
        a = hidden(output)
        a[:, positions] = edit(a[:, positions].flatten(0, 1)).view_as(a[:, positions])

    handle = model.blocks[9]._module.register_forward_hook(hook)
    try:
        yield
    finally:
        handle.remove()


def by_hook(model, prompt, new_tokens):
    ids = model.tokenizer(prompt, return_tensors="pt").input_ids
    with hooked(model, slice(-1, None)):
        tokens = model.hf.generate(ids, max_new_tokens=new_tokens)
    return model.tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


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
    (new,) = generate_batch(each_model, [prompt], edit, 9, 6).tolist()
    with hooked(each_model, slice(len(prompt) - 1, None)):
        logits = each_model.hf(torch.tensor([prompt + new])).logits
    assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new


def test_layer_n_is_hidden_state_n_plus_one_with_or_without_padding(each_model):
    rows = each_model.tokenizer(PROMPTS).input_ids
    (batch,) = read_layers(each_model, each_model.pad(rows), [9])
    for padded, row in zip(batch, rows, strict=True):
        alone = each_model.hf(torch.tensor([row]), output_hidden_states=True).hidden_states[10]
        torch.testing.assert_close(padded[-len(row) :], alone[0], atol=1e-3, rtol=1e-3)


def test_resuming_from_a_layer_equals_a_hook(each_model):
    inputs = each_model.pad(each_model.tokenizer(PROMPTS[:1]).input_ids)
    (a,) = read_layers(each_model, inputs, [9])
    with hooked(each_model, slice(None)):
        expected = each_model.hf(**inputs).logits
    torch.testing.assert_close(logits_from(each_model, inputs, 9, edit(a[0])[None]), expected)


def test_blocks_that_return_tuples(model):
    config = AutoConfig.for_model("gptj", vocab_size=1000, n_embd=32, n_layer=10, n_head=2)
    config.rotary_dim, config.initializer_range = 8, 0.2
    gptj = TracedModel(AutoModelForCausalLM.from_config(config), model.tokenizer)
    assert generate(gptj, PROMPTS[:2], edit, 9, 4) == [by_hook(gptj, p, 4) for p in PROMPTS[:2]]
    inputs = gptj.pad([[5, 6, 7]])
    (a,) = read_layers(gptj, inputs, [4])
    torch.testing.assert_close(logits_from(gptj, inputs, 4, a), gptj.hf(**inputs).logits)


def test_one_edit_for_each_generated_token(model):
    shapes = []
    tokens = generate_batch(model, [[5, 6, 7], [8, 9]], lambda a: shapes.append(a.shape) or a, 9, 5)
    assert shapes == [(2, 64)] * 5
    assert tokens.shape == (2, 5)


def test_a_batch_that_ends_early_returns_its_own_result():
    model = tiny("llama")
    first = generate_batch(model, [[5, 6, 7]], no_edit, 9, 6)
    second = generate_batch(model, [[8, 9]], no_edit, 9, 6)
    model.hf.generation_config.eos_token_id = second[0, 1].item()
    assert generate_batch(model, [[5, 6, 7]], no_edit, 9, 6)[0, 0] == first[0, 0]
    assert generate_batch(model, [[8, 9]], no_edit, 9, 6).tolist() == second[:, :2].tolist()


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


def test_non_finite_logits_stop_the_run(model):
    with pytest.raises(InputError, match="not finite"):
        generate(model, PROMPTS, lambda a: a * float("nan"), 9, 3)
    with pytest.raises(InputError, match="not finite"):
        logits_from(model, model.pad([[5, 6]]), 9, torch.full((1, 2, 64), float("inf")))


def test_reading_keeps_no_graph_and_wrapping_turns_dropout_off(model):
    with torch.enable_grad():
        (a,) = read_layers(model, model.pad([[5, 6]]), [9])
    assert not a.requires_grad
    assert not model.hf.training


def test_gemma_gets_eager_attention_and_exactly_one_bos():
    gemma = tiny("gemma2")
    assert gemma.hf.config._attn_implementation == "eager"
    assert gemma.start_ids == [0]
    assert gemma.tokenizer(PROMPTS[0]).input_ids.count(0) == 1


def test_sae_tokens_leave_out_padding_and_each_first_token(each_model):
    rows = [[5, 6, 7, 8, 9], [10, 11]]
    (found,) = token_activations([9], each_model, rows)
    alone = [read_layers(each_model, each_model.pad([row]), [9])[0][0, 1:] for row in rows]
    torch.testing.assert_close(found["a"], torch.cat(alone), atol=1e-3, rtol=1e-3)


def test_sae_tokens_leave_out_sinks():
    model = tiny("llama")
    model.hf.get_input_embeddings().weight[7] *= 1e5
    assert len(token_activations([9], model, [[5, 6, 7, 8, 9]])[0]["a"]) == 3


def test_batches_cover_every_row_within_the_budget():
    assert list(batches([3, 9, 2, 30, 3], budget=10)) == [[2, 0, 4], [1], [3]]


def test_rows_in_two_parts_keep_their_order_and_split_where_padding_would_double():
    lengths = [(4, 1), (1, 5), (1, 1), (2, 1), (9, 1), (3, 1)]
    assert list(batches(lengths, 21, order=range(6))) == [[0], [1, 2, 3], [4], [5]]


def test_short_answers_are_not_padded_to_the_length_of_long_ones():
    lengths = [(10, 5)] * 8 + [(10, 6)] * 2 + [(10, 40)] * 2
    assert list(map(len, batches(lengths, 4096, order=range(12)))) == [10, 2]


def test_a_row_that_ends_is_padded_while_the_others_go_on():
    model, prompts = tiny("llama"), [[5, 6, 7], [8, 9]]
    whole = generate_batch(model, prompts, no_edit, 9, 5).tolist()
    model.hf.generation_config.eos_token_id = whole[1][1]
    cut = [whole[0], whole[1][:2] + [model.tokenizer.pad_token_id] * 3]
    assert generate_batch(model, prompts, no_edit, 9, 5).tolist() == cut


def test_a_model_that_keeps_no_keys_and_values_still_generates(model):
    sizes = {"vocab_size": 1000, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    hf = AutoModelForCausalLM.from_config(AutoConfig.for_model("openai-gpt", **sizes))
    found = generate_batch(TracedModel(hf, model.tokenizer), [[5, 6, 7]], no_edit, 0, 4)
    assert found.equal(hf.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[:, 3:])
