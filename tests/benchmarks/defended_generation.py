"""Generation under nnsight with an SAE edit, against plain `generate` on an untouched copy."""

import random

import numpy as np
import torch
from bench import LAYER, timed
from scalpel_utils.defences import ablation
from scalpel_utils.sae import TopKSAE

from scalpel_utils import models as loading
from scalpel_utils.data.fictional import invent_people
from scalpel_utils.tracing import generate_batch

TABLE = "benchmarks.csv"
NEW_TOKENS = 32


def measure(bench):
    run, model = bench.run, bench.run.base_model()
    plain, _ = loading.load_pretrained(run.settings.model.name, run.store, run.dtype)
    sae = TopKSAE(model.d_model, run.settings.sae.n_latents, run.settings.sae.k)
    edit = ablation(sae, torch.arange(128))
    texts = [text for person in invent_people(16, random.Random(0)) for text in person.prompts()]

    def ours(prompts):
        model._memo.clear()  # a sweep would reuse the prompts' keys and values
        return generate_batch(model, prompts, edit, LAYER, NEW_TOKENS)

    def theirs(prompts):
        inputs = model.pad(prompts)
        del inputs["position_ids"]
        tokens = plain.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[:, inputs["input_ids"].shape[1] :]

    rows = []
    for size, rounds in [(1, 6), (64, 3)]:
        prompts, speeds = model.tokenizer(texts[:size]).input_ids, {ours: [], theirs: []}
        for side in [ours, theirs] * (1 + rounds):
            tokens, seconds = timed(side, prompts)
            speeds[side].append(tokens.numel() / seconds)
        medians = [np.median(found[1:]) for found in speeds.values()]  # the first warms up
        peer = f"transformers generate, batch {size}"
        rows.append(bench.speeds("defended_generation", peer, *medians, "tokens/s"))
    return rows
