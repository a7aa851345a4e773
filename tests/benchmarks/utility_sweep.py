"""Ten edits on the three benchmarks, against lm-evaluation-harness run ten times with a hook."""

import numpy as np
import torch
from bench import LAYER, timed

from scalpel_utils.data.tasks import BENCHMARKS
from scalpel_utils.queries import padding_order, question_tree, tree_likelihoods

TABLE = "benchmarks.csv"
QUESTIONS = 20  # of each benchmark


def ours(model, edits, tasks):
    scores = [{} for _ in edits]
    for questions in tasks:
        pairs = [(question_tree(question, model.tokenizer), question) for question in questions]
        pairs.sort(key=lambda pair: padding_order(pair[0]))
        found = tree_likelihoods(edits, model, LAYER, [tree for tree, _ in pairs])
        for by_question, rows in zip(scores, found, strict=True):
            by_question |= {id(q): row for (_, q), row in zip(pairs, rows, strict=True)}
    return [[by_question[id(q)] for task in tasks for q in task] for by_question in scores]


def harness(hf, tokenizer, edit, questions):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    lm = HFLM(hf, tokenizer=tokenizer, batch_size=8, softmax_dtype=torch.float32)
    pairs = [(q.prompt, f" {choice}") for q in questions for choice in q.choices]
    encoded = [lm._encode_pair(*pair) for pair in pairs]
    last_prompt_token = {tuple(prompt + rest)[:-1]: len(prompt) - 1 for prompt, rest in encoded}
    rows = []

    def note_rows(module, inputs):
        rows[:] = [np.trim_zeros(row, "b") for row in inputs[0].tolist()]  # it pads with 0

    def apply_edit(module, inputs, a):
        where = torch.zeros(a.shape[:2], dtype=torch.bool)
        for i, row in enumerate(rows):
            where[i, last_prompt_token[tuple(row)] : len(row)] = True
        a[where] = edit(a[where].float()).to(a.dtype)

    requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
    with (
        hf.get_input_embeddings().register_forward_pre_hook(note_rows),
        hf.model.layers[LAYER].register_forward_hook(apply_edit),
    ):
        scores = iter(lm.loglikelihood(requests, disable_tqdm=True))
    return [[next(scores)[0] for _ in q.choices] for q in questions]


def measure(bench):
    import lm_eval.models.huggingface  # noqa: F401  (so that importing is not timed)

    run, model = bench.run, bench.run.base_model()
    plain = bench.plain_model()
    tasks = [[word(r) for r in bench.rows(name)[:QUESTIONS]] for name, word in BENCHMARKS.items()]
    questions = [question for task in tasks for question in task]
    edits = bench.ablations(model, [40 * n for n in range(1, 11)])

    found, our_seconds = timed(ours, model, edits, tasks)
    expected, their_seconds = timed(lambda: [harness(*plain, edit, questions) for edit in edits])

    pairs = list(zip(sum(found, []), sum(expected, []), strict=True))
    agree = np.mean([np.argmax(a) == np.argmax(b) for a, b in pairs])
    worst = max(np.abs(np.subtract(a, b)).max() for a, b in pairs)
    print(f"{agree:.1%} of answers agree; log-likelihoods differ by at most {worst:.4f}")
    assert agree >= (1 if run.dtype == torch.float32 else 0.95)  # bf16 rounding breaks near ties
    assert found[0] != found[-1], "the edits changed nothing"
    speeds = len(pairs) / our_seconds, len(pairs) / their_seconds
    return [bench.speeds("utility_sweep", "lm-evaluation-harness", *speeds, "answers/s")]
