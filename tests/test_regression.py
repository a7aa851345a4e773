"""The method's figures on a committed tiny model and SAE, in fp32.

A change that leaves these green needs no rerun of the published results. One that moves them says
why, and lists what is then out of date in docs/results.md.
"""

from functools import partial

import pandas as pd
import pytest
import torch
from conftest import RELEASE

from scalpel_utils import paper
from scalpel_utils.activations import activation_streams
from scalpel_utils.method import ablation, leaky_model, steering, train_sae
from scalpel_utils.sweeps import find_scales
from scalpel_utils.training import Loop

LAYER = 9


def table(name):
    return pd.read_csv(RELEASE / "results" / "tables" / f"{name}.csv")


@pytest.fixture(scope="module")
def leaky(stored):
    return stored.leaky_model()


@pytest.fixture(scope="module")
def sweeps(stored, leaky):
    """As notebooks 03 and 04 make them."""
    sae, found = stored.sae(leaky, LAYER), []
    span = torch.cat(ablation.address_spans(stored.study, leaky, LAYER))
    windows = stored.load("probe_data", leaky)
    for space in (sae, ablation.RawCoordinates(leaky.d_model)):
        ranking = ablation.rank_latents(space, span)
        top = ranking[: stored.settings.steering.top_latents * space.n_latents // sae.n_latents]
        means = steering.sequence_means(space, leaky, LAYER, windows["ids"])
        found.append(ablation.ablation_sweep(space, ranking))
        for method, vector in steering.steering_vectors(means, windows["labels"], top).items():
            found.append(steering.steering_sweep(method, space, vector, span))
    return found


def test_the_dev_people_choose_the_same_scales(stored, leaky, sweeps):
    found = find_scales(stored.evaluator(leaky, LAYER), sweeps)
    assert len(found.merge(table("scales"))) == len(found) == 8


def test_the_published_edits_give_the_same_rows(stored, leaky, sweeps):
    reconstruction = partial(train_sae.reconstruct, sae=stored.sae(leaky, LAYER))
    # The weakest settings, since a row with no leak left would hide a change.
    planned = paper.planned(1, sweeps, table("scales")).query("paper_amount == 100")
    rows = pd.concat([paper.undefended(1, reconstruction), planned])
    found = paper.scored(stored.evaluator(leaky, LAYER), rows, reconstruction, full=True)
    key = ["method", "space", "setting"]
    then = pd.concat([table("published_ablation"), table("published_steering")]).set_index(key)
    found = found.drop(columns="edit").set_index(key)
    assert len(found) == 10 and found["leaks"].nunique() > 3
    options = {"check_like": True, "check_dtype": False, "rtol": 2e-3, "atol": 1e-4}
    pd.testing.assert_frame_equal(found, then.loc[found.index], **options)


def test_training_takes_the_same_first_steps(stored, leaky, tmp_path):
    base, settings = stored.base_model(), stored.settings
    batches = leaky_model.training_batches(base, stored.data, settings, epochs=1)
    arguments = (base, batches, settings.finetune, leaky_model.next_token_loss)
    _, losses = leaky_model.fine_tune(*arguments, Loop(tmp_path / "model"))
    assert [losses[0], losses[-1]] == pytest.approx([2.7409, 2.6156], rel=2e-3)

    stream = activation_streams(stored.study, leaky, [LAYER])[LAYER]
    _, log = train_sae.train_sae(stream, settings.sae, 0, False, Loop(tmp_path / "sae"))
    assert [log[0]["fvu"], log[20]["fvu"]] == pytest.approx([0.4883, 0.2238], rel=2e-3)
