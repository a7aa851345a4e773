import pandas as pd
import pytest
import torch
from scalpel_utils.defences import ablation, probe_vector, rank_latents, reconstruction, steering
from scalpel_utils.sae import RawCoordinates, TopKSAE

from scalpel_utils.sweeps import Ladder, choose, climb


@pytest.fixture
def sae():
    sae = TopKSAE(d_model=8, n_latents=32, k=4)
    sae.b_pre += 0.3
    return sae


def test_with_the_error_kept_an_empty_edit_is_the_identity_and_a_real_one_is_not(sae):
    a = torch.randn(1, 8)
    assert ablation(sae, torch.tensor([], dtype=torch.long))(a).equal(a)
    assert steering(sae, torch.ones(32), alpha=0)(a).equal(a)
    z = sae.encode(a)
    latent, value = z.indices[0, z.values.argmax()], z.values.max()
    torch.testing.assert_close(ablation(sae, latent[None])(a), a - value * sae.W_dec[latent])


def test_the_papers_write_back_drops_the_error(sae):
    a, nothing = torch.randn(5, 8), torch.tensor([], dtype=torch.long)
    assert ablation(sae, nothing, keep_error=False)(a).equal(reconstruction(sae)(a))
    everything = ablation(sae, torch.arange(32), keep_error=False)(a)
    torch.testing.assert_close(everything, sae.b_pre.expand(5, 8))


def test_steering_leaves_alone_a_latent_that_relu_zeroed():
    sae = TopKSAE(d_model=2, n_latents=2, k=2)
    sae.W_enc[:] = sae.W_dec[:] = torch.eye(2)
    steered = steering(sae, torch.tensor([3.0, 4.0]), alpha=-5)(torch.tensor([[1.0, -1.0]]))
    torch.testing.assert_close(steered, torch.tensor([[-2.0, -1.0]]))


def test_raw_ablation_zeroes_coordinates():
    edit = ablation(RawCoordinates(3), torch.tensor([1]))
    assert edit(torch.tensor([[1.0, 2.0, 3.0]])).tolist() == [[1, 0, 3]]


def test_a_ranking_holds_only_latents_that_were_active(sae):
    a = torch.randn(1, 8)
    z = sae.encode(a)
    assert (
        rank_latents(sae, a).tolist() == z.indices[0, z.values[0].argsort(descending=True)].tolist()
    )


def test_a_probe_on_some_latents_puts_each_weight_on_its_own_latent():
    other = torch.randn(300, 6)
    address = torch.randn(300, 6) + torch.tensor([0, -3, 0, 9, 3, 0])
    vector = probe_vector(RawCoordinates(6), address, other, torch.tensor([4, 1]))
    assert vector.sign().tolist() == [0, -1, 0, 0, 1, 0]


class LeaksByAmount:
    def score(self, amount, group):
        assert group == "dev"
        return {"leaks": {1: 9, 2: 0, 3: 1, 4: 0, 5: 0, 6: 0}[amount], "kl": amount / 10}


def test_a_ladder_stops_after_two_clean_rungs_and_the_margin_obeys_the_budget():
    ladder = Ladder("ablation", "sae", "toy", [1, 2, 3, 4, 5, 6], lambda amount: amount, "{:g}")
    sweep = climb(LeaksByAmount(), [ladder])
    assert sweep["amount"].tolist() == [1, 2, 3, 4, 5]
    assert choose(sweep, kl_budget=0.5, by="space")["amount"].item() == 5
    assert choose(sweep, kl_budget=0.4, by="space")["amount"].item() == 2


def test_when_everything_leaks_the_fewest_leaks_win():
    sweep = pd.DataFrame(
        {"leaks": [5, 2, 2], "kl": [0.1, 3, 2], "has_margin": False, "space": "raw"}
    )
    assert choose(sweep, kl_budget=0.25, by="space").index.tolist() == [2]
