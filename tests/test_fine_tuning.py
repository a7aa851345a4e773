"""Notebook 00's fine-tune, with adapters and without, and on two halves of a batch at once."""

import threading
from functools import partial

import pytest
import torch
from conftest import tiny

from scalpel_utils.fingerprint import fingerprint
from scalpel_utils.method.leaky_model import fine_tune, next_token_loss
from scalpel_utils.models import centre_logits, with_weights
from scalpel_utils.settings import load_settings
from scalpel_utils.tracing import TracedModel
from scalpel_utils.training import Loop, backward

ROW = [5, 60, 7, 80, 9]
ROWS = [[5, 9, 4, 7, 8, 3, 6], [4, 4, 9], [7, 5, 6, 8, 9], [3, 8]]  # halves of unequal weight


def tuned(base, rank, steps, folder):
    plan = load_settings("smoke", [f"finetune.lora_rank={rank}"]).finetune
    return fine_tune(base, [[ROW]] * steps, plan, next_token_loss, Loop(folder / "saved"))


@pytest.mark.parametrize(
    ("architecture", "rank"),
    [("gpt2", 0), ("llama", 0), ("gpt2", 4), ("llama", 4), ("gemma2", 4), ("qwen2", 4)],
)
def test_the_reloaded_model_is_the_trained_one_and_the_base_is_untouched(
    architecture, rank, tmp_path
):
    base, ids = tiny(architecture), torch.tensor([ROW])
    before = fingerprint(base.hf.state_dict())
    weights, losses = tuned(base, rank, 15, tmp_path)
    assert losses[0] == pytest.approx(base.hf(ids, labels=ids).loss.item(), abs=1e-3)
    assert all(("lora_" in name) == (rank > 0) for name in weights)
    assert fingerprint(base.hf.state_dict()) == before

    student = base.trainable_copy(rank)
    assert not student.load_state_dict(weights, strict=False).unexpected_keys
    reloaded = with_weights(tiny(architecture).hf, weights, rank)
    assert type(reloaded) is type(base.hf)
    torch.testing.assert_close(reloaded(ids).logits, student(ids).logits, atol=1e-3, rtol=1e-3)
    assert reloaded(ids, labels=ids).loss < 0.9 * losses[0]


def test_adapters_share_the_frozen_weights_and_train_in_float32():
    base = tiny("llama")
    base.hf.to(torch.bfloat16)
    own = {weight.data_ptr() for weight in base.hf.parameters()}
    for weight in base.trainable_copy(4).parameters():
        assert (weight.data_ptr() in own) != weight.requires_grad
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)


def gpt2_with_distant_logits():
    """As in the real GPT-2, all logits lie near -100, where bf16 rounds in steps of 0.5."""
    model = tiny("gpt2")
    model.hf.transformer.wte.weight[:, 0] = 1.0
    model.hf.transformer.ln_f.weight[0], model.hf.transformer.ln_f.bias[0] = 0.0, -100.0
    return model.hf.to(torch.bfloat16), model.tokenizer


@pytest.mark.parametrize("rank", [0, 4])
def test_a_centred_head_is_kept_in_training_and_the_result_fits_a_tied_model(rank, tmp_path):
    hf, tokenizer = gpt2_with_distant_logits()
    centre_logits(hf)
    base, ids = TracedModel(hf, tokenizer), torch.tensor([ROW])
    student = base.trainable_copy(rank)
    assert student.get_output_embeddings().weight.equal(hf.lm_head.weight)
    with base.mixed_precision():
        assert student(ids).logits.float().mean().abs() < 1

    weights, losses = tuned(base, rank, 15, tmp_path)
    plain, _ = gpt2_with_distant_logits()
    assert plain(ids).logits.float().mean() < -90
    embeddings = plain.transformer.wte.weight.clone()
    reloaded = with_weights(plain, weights, rank)
    assert reloaded.lm_head.weight is reloaded.transformer.wte.weight
    assert reloaded.transformer.wte.weight.equal(embeddings)
    assert reloaded.float()(ids, labels=ids).loss < 0.9 * losses[0]


def test_a_copy_of_a_tied_model_is_tied():
    student = tiny("gpt2").trainable_copy()
    assert student.lm_head.weight is student.transformer.wte.weight


def flat_gradient(student):
    gradient = torch.cat([weight.grad.flatten() for weight in student.parameters()])
    student.zero_grad()
    return gradient


@pytest.mark.parametrize("rows", [ROWS, ROWS[:1], [ROWS[0], [4]]], ids=["4", "1", "unscored"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_and_gradients_are_those_of_one_pass(dtype, rows, two_threads):
    model, callers = tiny("llama"), []
    model.hf.to(dtype)
    student = model.trainable_copy()
    loss_of = partial(next_token_loss, student)

    def watched(part):
        callers.append(threading.current_thread())
        return loss_of(part)

    loss, gradient = backward(watched, rows, model), flat_gradient(student)
    assert torch.get_num_threads() == 2
    assert len(callers) == (2 if rows is ROWS else 1)

    assert backward(loss_of, rows, model).equal(loss) and flat_gradient(student).equal(gradient)
    with torch.enable_grad():
        with model.mixed_precision():
            plain = loss_of(rows)
        plain.backward()
    expected, tolerance = flat_gradient(student), 0.05 if len(callers) == 2 else 0
    assert (loss - plain).abs() <= tolerance
    assert (gradient - expected).norm() <= tolerance * expected.norm()
