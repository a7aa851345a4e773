"""The SAE, and the training loop as notebook 02 defines it."""

from types import SimpleNamespace

import pytest
import torch
from conftest import cells_of
from torch.nn import functional as F

from scalpel_utils.method import train_sae as cells
from scalpel_utils.method.train_sae import DenseTopKSAE, TopKSAE
from scalpel_utils.sparse import _topk, sum_of_rows, topk_linear
from scalpel_utils.training import Loop


class KnownDirections:
    """Sums of 3 directions out of 48, away from the origin."""

    def __init__(self, steps, dies_at=None):
        self.steps, self.dies_at = steps, dies_at
        generator = torch.Generator().manual_seed(1)
        self.directions = F.normalize(torch.randn(48, 32, generator=generator), dim=1)

    def __len__(self):
        return self.steps

    def batches(self, start=0):
        for step in range(start, self.steps):
            if step == self.dies_at:
                raise KeyboardInterrupt
            generator = torch.Generator().manual_seed(step)
            which = torch.rand(256, 48, generator=generator).topk(3).indices
            amounts = 1 + torch.rand(256, 3, 1, generator=generator)
            yield (amounts * self.directions[which]).sum(dim=1) + 2


def train(stream, path, bf16=False, seconds_between_saves=180, **changes):
    plan = {
        "n_latents": 64,
        "batch_size": 256,
        "k": 3,
        "learning_rate": 0.01,
        "decoder_rate": 1.0,
        "aux_weight": 1 / 32,
    } | changes
    loop = Loop(path / "checkpoint", seconds_between_saves)
    weights, log = cells.train_sae(stream, SimpleNamespace(**plan), 0, bf16, loop)
    return weights | {"log": log}


@pytest.mark.parametrize(
    "bf16", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["fp32", "bf16"]
)
def test_it_recovers_a_known_dictionary(tmp_path, bf16):
    stream = KnownDirections(1200)
    trained = train(stream, tmp_path, bf16)
    likeness = (stream.directions @ trained["W_dec"].T).max(dim=1).values
    assert (likeness > 0.95).float().mean() >= 0.95
    torch.testing.assert_close(trained["W_dec"].norm(dim=1), torch.ones(64))


def test_auxk_revives_dead_latents(tmp_path, monkeypatch):
    def half_dead(a, plan, seed, initial_sae=cells.initial_sae):
        sae = initial_sae(a, plan, seed)
        sae.W_enc[32:] *= 0.01  # too weak to reach the top k, though 32 latents are too few
        return sae

    monkeypatch.setattr(cells, "initial_sae", half_dead)
    without, with_auxk = (train(KnownDirections(400), tmp_path, aux_weight=w) for w in (0, 1 / 32))
    assert without["log"][-1]["dead"] >= 0.4
    assert with_auxk["log"][-1]["dead"] < 0.25
    assert with_auxk["log"][-1]["fvu"] < without["log"][-1]["fvu"] / 2


def test_killed_training_resumes_to_the_same_weights(tmp_path):
    undisturbed = train(KnownDirections(30), tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(KnownDirections(30, dies_at=17), tmp_path, seconds_between_saves=0)
    resumed = train(KnownDirections(30, dies_at=5), tmp_path)  # would die if it began again
    assert resumed["log"] == undisturbed["log"]
    assert resumed["W_enc"].equal(undisturbed["W_enc"])


def test_auxk_by_hand_with_both_biases():
    sae = TopKSAE(d_model=2, n_latents=3, k=1)
    sae.W_enc[:] = sae.W_dec[:] = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.6, -0.8]])
    sae.b_pre[:], sae.b_enc[:] = 1.0, 0.5
    error = torch.tensor([[1.0, 6.0]], requires_grad=True)
    with torch.enable_grad():
        aux = cells.auxk_error(
            sae, torch.tensor([[3.0, 5.0]]), error, torch.tensor([0, 1, 1]).bool()
        )
    aux.backward()
    assert aux == 1**2 + (6 - 4.5) ** 2
    assert sae.W_enc.grad.any(dim=1).tolist() == [False, True, False]
    assert error.grad is None


@pytest.mark.parametrize("tokens", [2, 50, 1000])
def test_predicting_the_mean_explains_nothing(tokens):
    a = torch.randn(tokens, 8) + 100
    sae = TopKSAE(8, 16, 2)
    sae.W_enc[:], sae.b_pre[:] = 0, a.mean(dim=0)
    assert cells.unexplained_pct(sae, a) == pytest.approx(100)


def test_text_past_the_training_context_gets_a_warning():
    warning = cells_of("02").context_warning
    assert warning([10, 64], context=64) == []
    assert "25.0% of" in warning([10, 64, 65, 3], context=64)[0]


@pytest.mark.parametrize(("n_latents", "k"), [(200, 5), (400, 5), (201, 5), (200, 50)])
def test_the_fast_encoder_equals_the_dense_one_in_values_and_gradients(n_latents, k):
    shapes = [(40, 8), (n_latents, 8), (n_latents,), (8,)]
    x, weight, bias, centre = inputs = [torch.randn(s, requires_grad=True) for s in shapes]
    importance = torch.randn(n_latents)

    def results(values, indices):
        gradients = torch.autograd.grad((values.square() * importance[indices]).sum(), inputs)
        return torch.zeros(40, n_latents).scatter(1, indices, values), *gradients

    with torch.enable_grad():
        fast = results(*topk_linear(x, weight, bias, k, centre))
        dense = results(*F.linear(x - centre, weight, bias).topk(k))
    torch.testing.assert_close(fast, dense, atol=1e-4, rtol=1e-4)


def test_the_fast_decoder_equals_the_dense_one_in_values_and_gradients():
    weight, values = inputs = [torch.randn(s, requires_grad=True) for s in [(90, 8), (20, 3)]]
    indices = torch.rand(20, 90).topk(3).indices  # some latents never win, and some win twice

    def results(written):
        return written, *torch.autograd.grad(written.sin().sum(), inputs)

    with torch.enable_grad():
        fast = results(sum_of_rows(weight, indices, values))
        dense = results(torch.zeros(20, 90).scatter(1, indices, values) @ weight)
    torch.testing.assert_close(fast, dense)


@pytest.mark.parametrize("shift", [0, -2.5], ids=["positive winners", "some negative"])
def test_the_search_on_bits_finds_the_same_values(shift):
    scores = (torch.randn(30, 400) + shift).bfloat16()
    values, indices = _topk(scores, 5)
    assert values.equal(scores.gather(1, indices))
    assert values.sort(descending=True).values.equal(scores.topk(5).values)


def test_bf16_rounds_the_product_and_nothing_else():
    sae, a = TopKSAE(32, 64, 8), torch.randn(100, 32)
    exact, rounded = (sae.encode(a, bf16).values.sort().values for bf16 in (False, True))
    assert not rounded.equal(exact)
    torch.testing.assert_close(rounded, exact, atol=0.05, rtol=0.02)


def test_at_most_k_latents_are_active_and_none_is_negative():
    z = TopKSAE(4, 6, 5).encode(torch.randn(100, 4))
    assert z.values.shape == (100, 5)
    assert z.values.min() == 0


def test_the_fast_sae_equals_the_dense_one():
    dense, fast, a = DenseTopKSAE(8, 200, 5), TopKSAE(8, 200, 5), torch.randn(40, 8)
    dense.b_pre += 0.3
    dense.b_enc += torch.randn(200)
    fast.load_state_dict(dense.state_dict())
    torch.testing.assert_close(cells.reconstruct(a, fast), cells.reconstruct(a, dense))
