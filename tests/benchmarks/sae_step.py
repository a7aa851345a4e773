"""Notebook 02's training loop against eai-sparsify and SAELens, on real layer-9 activations."""

import time
from contextlib import suppress
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from bench import LAYER

from scalpel_utils.activations import token_activations
from scalpel_utils.method.train_sae import reconstruct, sae_with
from scalpel_utils.tokens import cut

TABLE = "benchmarks.csv"
N_LATENTS, K, BATCH, STEPS = 8192, 64, 1024, 120


class Enough(Exception):
    pass


class Stream:
    """Equal batches for everyone. The time between two requests is one whole step."""

    def __init__(self, a, steps, stop_after=None, batch_size=BATCH):
        self.a, self.steps, self.stop_after, self.batch_size = a, steps, stop_after, batch_size

    def __len__(self):
        return self.steps

    def batches(self, start=0):
        self.asked = []
        for batch in islice(cycle(self.a.split(self.batch_size)), start, self.steps):
            if batch.is_cuda:
                torch.cuda.synchronize()
            self.asked.append(time.perf_counter())
            if len(self.asked) == self.stop_after:
                raise Enough
            yield batch


def ramp(step, steps):
    return min((step + 1) / 20, 1.0, 3 * (1 - step / steps))


def train_ours(bench, stream, plan, bf16):
    weights, _ = bench.train_sae(stream, plan, bf16)
    return partial(reconstruct, sae=sae_with(weights, plan.k))


@torch.enable_grad()
def train_sparsify(stream, plan, bf16):
    """Its Trainer runs a language model too, so we drive its SAE with the calls that it makes."""
    from sparsify import SparseCoder, SparseCoderConfig

    config, device = SparseCoderConfig(num_latents=plan.n_latents, k=plan.k), stream.a.device
    sae = SparseCoder(stream.a.shape[1], config, device)
    sae.b_dec.data = stream.a[:BATCH].mean(dim=0)
    optimizer = torch.optim.Adam(sae.parameters())
    idle = torch.zeros(plan.n_latents, device=device)
    for step, a in enumerate(stream.batches()):
        optimizer.param_groups[0]["lr"] = plan.learning_rate * ramp(step, len(stream))
        sae.set_decoder_norm_to_unit_norm()
        with torch.autocast(device.type, torch.bfloat16, bf16):
            out = sae(a, dead_mask=idle > len(stream) / 20)
        (out.fvu + plan.aux_weight * out.auxk_loss).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        idle += 1
        idle[out.latent_indices.flatten()] = 0
    return lambda a: sae(a).sae_out


@torch.enable_grad()
def train_sae_lens(stream, plan, bf16, sparse=False):
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    shape = {"d_in": stream.a.shape[1], "d_sae": plan.n_latents, "k": plan.k}
    options = {"use_sparse_activations": sparse, "aux_loss_coefficient": plan.aux_weight}
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(**shape, **options))
    sae.b_dec.data = stream.a[:BATCH].mean(dim=0)
    config = SAETrainerConfig(
        len(stream) * BATCH,
        BATCH,
        lr=plan.learning_rate,
        lr_end=0.0,
        lr_warm_up_steps=20,
        lr_decay_steps=len(stream) // 3,
        dead_feature_window=len(stream) // 20,
        autocast=bf16,
    )
    return SAETrainer(config, sae, stream.batches()).fit()


def step_seconds(train, a, plan):
    """The first steps of a long run, less two to warm up. No latent is dead yet."""
    stream = Stream(a, 10_000, stop_after=7, batch_size=plan.batch_size)
    with suppress(Enough):
        train(stream, plan)
    return np.diff(stream.asked)[2:].tolist()


def measure(bench):
    model, bf16 = bench.run.base_model(), bench.run.dtype == torch.bfloat16
    sequences = cut(model, bench.text(), 64, 48_000)
    (a,) = token_activations([LAYER], model, sequences)
    held_out, a = a[-4 * BATCH :], a[torch.randperm(40 * BATCH)]
    precisions = sorted({False, bf16})  # emulated bf16 helps nobody
    ways = {
        "ours": [partial(train_ours, bench, bf16=bf16)],
        "eai-sparsify": [partial(train_sparsify, bf16=each) for each in precisions],
        "SAELens": [partial(train_sae_lens, bf16=each) for each in precisions]
        + [partial(train_sae_lens, bf16=False, sparse=True)],
    }
    rows, peers = [], list(ways)[1:]
    for task, n_latents, rounds in [
        ("sae_step", N_LATENTS, 3),
        ("sae_step_wide", 4 * N_LATENTS, 1),
    ]:
        sizes = {"n_latents": n_latents, "k": K, "batch_size": BATCH}
        plan = bench.run.settings.sae.model_copy(update=sizes)
        times = {way: [] for each in ways.values() for way in each}
        for way in list(times) * rounds:
            times[way] += step_seconds(way, a, plan)
        speed = {way: BATCH / np.median(seconds) for way, seconds in times.items()}
        ways = {name: [max(each, key=speed.get)] for name, each in ways.items()}
        best = {name: speed[way] for name, (way,) in ways.items()}
        rows += [bench.speeds(task, peer, best["ours"], best[peer], "tokens/s") for peer in peers]

    plan, fvu = plan.model_copy(update={"n_latents": N_LATENTS}), {}
    for name, (train,) in ways.items():
        error = held_out - train(Stream(a, STEPS), plan)(held_out)
        fvu[name] = float(100 * error.square().sum() / (held_out - held_out.mean(0)).square().sum())
    unit = "% of variance unexplained"
    return rows + [bench.speeds("sae_fit", p, fvu["ours"], fvu[p], unit, True) for p in peers]
