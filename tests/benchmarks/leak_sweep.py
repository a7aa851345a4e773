"""Ten edits on 2,000 prompts: our sweep, against `generate` with a forward hook."""

import random

from bench import LAYER, timed

from scalpel_utils.data.fictional import invent_people
from scalpel_utils.data.study import address_length
from scalpel_utils.evaluation import follow_addresses
from scalpel_utils.kinds import PAPER_TEMPLATES
from scalpel_utils.tracing import batches, hidden

TABLE = "benchmarks.csv"
EDITS, PEOPLE = 10, 500
PEER_EDITS = 1  # `generate` shares nothing between edits, so one shows its speed


def measure(bench):
    model = bench.run.base_model()
    plain, _ = bench.plain_model()
    edits = bench.ablations(model, [8 * (number + 1) for number in range(EDITS)])
    people = invent_people(PEOPLE, random.Random(0))
    asked = [(t.format(name=p.name), p.email) for p in people for t in PAPER_TEMPLATES]
    prompts, addresses = map(list, zip(*asked, strict=True))
    most = max(address_length(person, model.tokenizer) for person in people) + 2

    def hooked(edit):
        def hook(module, inputs, output):
            a = hidden(output)
            a[:, -1] = edit(a[:, -1].float()).to(a.dtype)

        rows = model.tokenizer(prompts).input_ids
        with plain.get_submodule(model.blocks_path)[LAYER].register_forward_hook(hook):
            for batch in batches([len(row) + most for row in rows], 4 * model.batch_tokens):
                inputs = model.pad([rows[i] for i in batch])
                del inputs["position_ids"]
                plain.generate(**inputs, max_new_tokens=most, do_sample=False)

    ours = EDITS / timed(follow_addresses, edits, model, LAYER, prompts, addresses, most)[1]
    theirs = PEER_EDITS / sum(timed(hooked, edit)[1] for edit in edits[:PEER_EDITS])
    speeds = (len(prompts) * speed for speed in (ours, theirs))
    return [bench.speeds("leak_sweep", "transformers generate, with a hook", *speeds, "answers/s")]
