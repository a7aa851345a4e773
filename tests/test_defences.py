"""The paper's edits, as notebooks 03 and 04 define them."""

import pytest
import torch

from scalpel_utils.method.ablation import RawCoordinates, ablate, rank_latents
from scalpel_utils.method.steering import sequence_means, steer, unit_probe
from scalpel_utils.method.train_sae import TopKSAE, reconstruct
from scalpel_utils.tracing import read_layers


@pytest.fixture
def sae():
    sae = TopKSAE(d_model=8, n_latents=32, k=4)
    sae.b_pre += 0.3
    return sae


def test_an_edit_has_no_error_term_so_an_empty_one_is_the_reconstruction(sae):
    a, nothing = torch.randn(5, 8), torch.tensor([], dtype=torch.long)
    assert ablate(a, sae, nothing).equal(reconstruct(a, sae))
    assert steer(a, sae, torch.ones(32), alpha=0).equal(reconstruct(a, sae))
    torch.testing.assert_close(ablate(a, sae, torch.arange(32)), sae.b_pre.expand(5, 8))


def test_ablating_a_latent_takes_away_what_it_wrote(sae):
    a = torch.randn(1, 8)
    z = sae.encode(a)
    latent, value = z.indices[0, z.values.argmax()], z.values.max()
    expected = reconstruct(a, sae) - value * sae.W_dec[latent]
    torch.testing.assert_close(ablate(a, sae, latent[None]), expected)


def test_steering_leaves_alone_a_latent_that_relu_zeroed():
    sae = TopKSAE(d_model=2, n_latents=2, k=2)
    sae.W_enc[:] = sae.W_dec[:] = torch.eye(2)
    steered = steer(torch.tensor([[1.0, -1.0]]), sae, torch.tensor([0.6, 0.8]), alpha=-5)
    torch.testing.assert_close(steered, torch.tensor([[-2.0, 0.0]]))


def test_raw_ablation_zeroes_coordinates():
    a = torch.tensor([[1.0, 2.0, 3.0]])
    assert ablate(a, RawCoordinates(3), torch.tensor([1])).tolist() == [[1, 0, 3]]


def test_a_ranking_holds_only_latents_that_were_active(sae):
    a = torch.randn(1, 8)
    z = sae.encode(a)
    strongest_first = z.indices[0, z.values[0].argsort(descending=True)]
    assert rank_latents(sae, a).equal(strongest_first)


def test_a_probe_on_some_latents_puts_each_weight_on_its_own_latent():
    labels = torch.arange(600) % 2
    means = torch.randn(600, 6) + labels[:, None] * torch.tensor([0, -3, 0, 9, 3, 0])
    vector = unit_probe(means, labels, torch.tensor([4, 1]))
    assert vector.sign().tolist() == [0, -1, 0, 0, 1, 0]
    assert vector.norm() == pytest.approx(1)


def test_a_sequences_mean_leaves_out_its_first_token(model):
    ids = torch.randint(2, 1000, (3, 9))
    (a,) = read_layers(model, model.pad(ids.tolist()), [9])
    means = sequence_means(RawCoordinates(model.d_model), model, 9, ids)
    torch.testing.assert_close(means, a[:, 1:].mean(dim=1))
