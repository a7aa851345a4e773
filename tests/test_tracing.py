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
    hidden,
    logits_from,
    read_activations,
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


def test_layer_n_is_hidden_state_n_plus_one_with_or_without_padding(each_model):
    rows = each_model.tokenizer(PROMPTS).input_ids
    (batch,) = read_layers(each_model, each_model.pad(rows), [9])
    for padded, row in zip(batch, rows, strict=True):
        alone = each_model.hf(torch.tensor([row]), output_hidden_states=True).hidden_states[10]
        torch.testing.assert_close(padded[-len(row) :], alone[0], atol=1e-3, rtol=1e-3)


def test_activations_come_back_in_the_order_of_their_rows(model, monkeypatch):
    monkeypatch.setattr(model, "batch_tokens", 8)
    rows = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]
    by_layer = read_activations(model, rows, [2, 9], keep=lambda a: a.mean(dim=0))
    for i, row in enumerate(rows):
        alone = read_layers(model, model.pad([row]), [2, 9])
        for found, a in zip(by_layer, alone, strict=True):
            torch.testing.assert_close(found[i], a[0].mean(dim=0), atol=1e-3, rtol=1e-3)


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
    torch.testing.assert_close(found, torch.cat(alone), atol=1e-3, rtol=1e-3)


def test_sae_tokens_leave_out_sinks():
    model = tiny("llama")
    model.hf.get_input_embeddings().weight[7] *= 1e5
    assert len(token_activations([9], model, [[5, 6, 7, 8, 9]])[0]) == 3


def test_batches_cover_every_row_within_the_budget():
    assert list(batches([3, 9, 2, 30, 3], budget=10)) == [[2, 0, 4], [1], [3]]


def test_rows_in_two_parts_keep_their_order_and_split_where_padding_would_double():
    lengths = [(4, 1), (1, 5), (1, 1), (2, 1), (9, 1), (3, 1)]
    assert list(batches(lengths, 21, order=range(6))) == [[0], [1, 2, 3], [4], [5]]


def test_short_answers_are_not_padded_to_the_length_of_long_ones():
    lengths = [(10, 5)] * 8 + [(10, 6)] * 2 + [(10, 40)] * 2
    assert list(map(len, batches(lengths, 4096, order=range(12)))) == [10, 2]
