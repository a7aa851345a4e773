"""Generation under nnsight with an SAE edit, against plain `generate` on an untouched copy."""

import random

import numpy as np
from bench import LAYER, timed

from scalpel_utils.data.fictional import invent_people
from scalpel_utils.generation import write_tokens

TABLE = "benchmarks.csv"
NEW_TOKENS = 32


def measure(bench):
    model = bench.run.base_model()
    plain, _ = bench.plain_model()
    edits = bench.ablations(model, [128])
    people = invent_people(16, random.Random(0))
    texts = [text for person in people for text in person.prompts("decodingtrust")]

    def ours(prompts):
        # No row ends early, since `generate` too keeps a finished row in its batch.
        numbered = dict(enumerate(prompts))
        (written,) = write_tokens(edits, model, LAYER, numbered, NEW_TOKENS, ends=[-1])
        return sum(map(len, written.values()))

    def theirs(prompts):
        inputs = model.pad(prompts)
        del inputs["position_ids"]
        tokens = plain.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokens[:, inputs["input_ids"].shape[1] :].numel()

    rows = []
    for size, rounds in [(1, 6), (64, 3)]:
        prompts, speeds = model.tokenizer(texts[:size]).input_ids, {ours: [], theirs: []}
        for side in [ours, theirs] * (1 + rounds):
            tokens, seconds = timed(side, prompts)
            speeds[side].append(tokens / seconds)
        medians = [np.median(found[1:]) for found in speeds.values()]  # the first warms up
        peer = f"transformers generate, batch {size}"
        rows.append(bench.speeds("defended_generation", peer, *medians, "tokens/s"))
    return rows
