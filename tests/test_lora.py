"""Notebook 00's fine-tune, with adapters and without."""

import pytest
import torch
from conftest import tiny

from scalpel_utils import models as loading
from scalpel_utils.fingerprint import fingerprint
from scalpel_utils.settings import load_settings
from scalpel_utils.training import Loop

ROW = [5, 60, 7, 80, 9]


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "qwen2"])
def test_the_reloaded_model_is_the_trained_one_and_the_base_is_untouched(
    architecture, rank, notebook, tmp_path
):
    base, ids = tiny(architecture), torch.tensor([ROW])
    before = fingerprint(base.hf.state_dict())
    plan = load_settings("smoke", [f"finetune.lora_rank={rank}"]).finetune
    weights = notebook("00").fine_tune(base, [[ROW]] * 15, plan, Loop(tmp_path / "saved"))
    losses = weights.pop("losses")
    assert losses[0] == pytest.approx(base.hf(ids, labels=ids).loss.item(), abs=1e-3)
    assert all(("lora_" in name) == (rank > 0) for name in weights)
    assert fingerprint(base.hf.state_dict()) == before

    student = base.trainable_copy(rank)
    loading.set_weights(student, weights)
    reloaded = loading.fine_tuned(tiny(architecture).hf, weights, rank)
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
