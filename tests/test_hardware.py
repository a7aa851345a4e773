"""The choice of a device, and kernels that must give torch's usual numbers."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

from scalpel_utils import devices, products
from scalpel_utils.method.train_sae import TopKSAE
from scalpel_utils.settings import load_settings
from scalpel_utils.tiny import tiny_model
from scalpel_utils.tracing import TracedModel, read_layers

# Each fork stands for a notebook's kernel. Without the remedy, about one in 40 differs on a Xeon.
FIRST_CALLS = """
import os
import torch
from scalpel_utils import start

def first_call_differs():
    angles, square = torch.linspace(0.1, 60, 8192), torch.ones(256, 256)
    (square @ square + square).sum()  # starts the threads
    return not angles.cos().equal(angles.cos())

differing = 0
for _ in range(400):
    if os.fork() == 0:
        os._exit(first_call_differs())
    differing += os.wait()[1] != 0
print(differing)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_the_first_cosine_in_a_process_is_as_exact_as_the_second():
    env = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    command = [sys.executable, "-c", FIRST_CALLS]
    assert subprocess.check_output(command, env=env, text=True, timeout=600).strip() == "0"


@pytest.mark.parametrize("profile", ["colab", "paper-gemma", "paper-llama"])
def test_the_gpu_profiles_ask_for_cuda_and_attend_without_cudnn(profile, monkeypatch):
    cuda, attention = devices.torch.cuda, devices.torch.backends.cuda
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    with pytest.raises(devices.InputError, match="no such device"):
        devices.choose(load_settings(profile).model)
    monkeypatch.setattr(cuda, "is_available", lambda: True)
    monkeypatch.setattr(cuda, "get_device_capability", lambda: (9, 0))
    attention.enable_cudnn_sdp(True)
    assert devices.choose(load_settings(profile).model)[0].type == "cuda"
    assert not attention.cudnn_sdp_enabled()


@pytest.fixture
def calls(monkeypatch):
    """Switches oneDNN's products on, whoever made the processor, and lists their uses."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    made, product = [], products._product
    monkeypatch.setattr(products, "_has_faster_kernels", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(products, "_product", lambda *x: made.append(x) or product(*x))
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
