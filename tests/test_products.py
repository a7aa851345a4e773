"""oneDNN's products against torch's own. They are switched on here whoever made the processor."""

import pytest
import torch
from scalpel_utils.sae import TopKSAE
from torch.nn import functional as F

from scalpel_utils import products
from scalpel_utils.tiny import tiny_model
from scalpel_utils.tracing import TracedModel, read_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    made, apply = [], products._Product.apply
    monkeypatch.setattr(products, "_has_faster_kernels", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(products._Product, "apply", lambda *x: made.append(x) or apply(*x))
    return made


INPUTS = {
    "one token": lambda: torch.randn(24),
    "rows": lambda: torch.randn(7, 24),
    "the last position": lambda: torch.randn(3, 5, 24)[:, -1:],
    "transposed": lambda: torch.randn(24, 3, 5).permute(1, 2, 0),
    "expanded": lambda: torch.randn(1, 24).expand(6, 24),
    "a slice of a wider one": lambda: torch.randn(7, 30)[:, 3:27],
}


@pytest.mark.parametrize("shape", INPUTS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_values_and_gradients_are_torchs(calls, shape, has_bias, is_frozen):
    x = INPUTS[shape]().requires_grad_()
    weight = torch.randn(40, 30)[:, :24].requires_grad_(not is_frozen)
    bias = torch.randn(80)[::2].requires_grad_() if has_bias else None
    inputs = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    found = []
    for linear in (products.linear, F.linear):
        with torch.enable_grad():
            y = linear(x, weight, bias)
            y *= 2  # as an edit does
            gradients = torch.autograd.grad(y.sum() + y.square().mean(), inputs, retain_graph=True)
            found.append([y, *gradients, *torch.autograd.grad(y.sum(), inputs)])
    assert calls
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_other_precisions_and_empty_batches_are_left_to_torch(calls):
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    assert products.linear(x.bfloat16(), weight.bfloat16()).dtype == torch.bfloat16
    assert products.linear(x[:0], weight).shape == (0, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(x, weight).dtype == torch.bfloat16
    assert not calls


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_traced_model_its_student_and_the_sae_use_them(calls, lora_rank):
    hf, tokenizer = tiny_model("tiny:qwen2")
    ids, names = torch.arange(20).view(2, 10), list(hf.state_dict())
    expected = hf(ids, output_hidden_states=True)
    assert not calls

    model = TracedModel(hf, tokenizer)
    (a,) = read_layers(model, {"input_ids": ids}, [3])
    torch.testing.assert_close(a, expected.hidden_states[4])
    assert len(calls) == 4 * 7 and list(hf.state_dict()) == names

    torch.testing.assert_close(model.trainable_copy(lora_rank)(ids).logits, expected.logits)
    assert len(calls) > 16 * 7
    calls.clear()
    TopKSAE(64, 128, 4).encode(a[0])
    assert calls
