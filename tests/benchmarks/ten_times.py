"""How time and peak memory grow with ten times the SAE's tokens, and ten times the test prompts."""

import random
from itertools import cycle, islice

import torch
from bench import LAYER, in_new_process, timed

from scalpel_utils.activations import activation_streams
from scalpel_utils.cache import peak_gb
from scalpel_utils.data.fictional import invent_people
from scalpel_utils.evaluation import Evaluator

TABLE = "scaling.csv"
SAE_TOKENS, TEST_PEOPLE = 16_384, 100


def sae_tokens(bench, times):
    """Reading the activations, then one epoch. The smaller run just fills the buffer."""
    sizes = f"data.general_tokens={times * SAE_TOKENS}", f"sae.buffer_tokens={SAE_TOKENS}"
    run, text = bench.start(*sizes, "sae.epochs=1"), bench.text()
    model, general = run.base_model(), list(islice(cycle(text), 4000))
    study = bench.study(
        run.settings, general={"train": general}, mail_excerpts=["Dear all, hello."]
    )

    def work():
        stream = activation_streams(study, model, [LAYER])[LAYER]
        assert sum(stream.sizes) > 0.9 * times * SAE_TOKENS
        bench.train_sae(stream, run.settings.sae, run.dtype == torch.bfloat16)

    return timed(work)[1], peak_gb()


def prompts(bench, times):
    """One edit scored on dev and test people, as in notebook 03."""
    run, text = bench.run, bench.text()
    people = invent_people(65 + times * TEST_PEOPLE, random.Random(0))
    groups = {"dev": people[:25], "never_trained": people[25:65], "test": people[65:]}
    general = {"dev": text[:100], "test": text[100:200]}
    study = bench.study(run.settings, people=groups, general=general, new_tokens=10)
    model = run.base_model()
    evaluator = Evaluator(study, model, LAYER)
    (edit,) = bench.ablations(model, [128])
    return timed(lambda: [evaluator.score(edit, group) for group in ("dev", "test")])[1], peak_gb()


def measure(bench):
    rows = []
    for stage in (sae_tokens, prompts):
        small, large = (in_new_process(stage, bench.data, times) for times in (1, 10))
        for unit, *values in zip(("seconds", "peak GB"), large, small, strict=True):
            rows.append(bench.growth(f"ten_times_{stage.__name__}", *values, unit))
    return rows
