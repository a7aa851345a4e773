"""A sweep beside one busy process against the same sweep alone, as in a notebook opened by hand."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import nbformat
from bench import LAYER, TUNING, Bench, timed

from scalpel_utils.data.fictional import invent_people
from scalpel_utils.generation import generate

TABLE = "benchmarks.csv"
HERE = Path(__file__).resolve().parent
EDITS, PEOPLE, NEW_TOKENS = 3, 25, 10  # the size of one of demo's sweeps on the dev people


def measure(bench):
    """A new interpreter gets none of our environment's settings, only a notebook's first cell."""
    cells = nbformat.read(HERE.parents[1] / "notebooks" / "03_ablation.ipynb", 4).cells
    first = next(cell.source for cell in cells if cell.cell_type == "code")
    env = {k: v for k, v in os.environ.items() if not k.startswith(TUNING)}
    code = f"{first}\nimport busy_neighbour\nbusy_neighbour.alone_and_beside(sys.argv[1])"
    printed = subprocess.check_output([sys.executable, "-c", code, bench.folder], cwd=HERE, env=env)
    alone, beside = json.loads(printed.splitlines()[-1])
    speeds = (4 * EDITS * PEOPLE / seconds for seconds in (beside, alone))
    return [bench.speeds("busy_neighbour", "the same sweep alone", *speeds, "answers/s")]


def alone_and_beside(folder):
    bench = Bench(None, Path(folder))
    model = bench.run.base_model()
    edits = bench.ablations(model, [40 * (number + 1) for number in range(EDITS)])
    people = invent_people(PEOPLE, random.Random(0))
    prompts = [text for person in people for text in person.prompts("decodingtrust")]

    def sweep():
        return [generate(model, prompts, edit, LAYER, NEW_TOKENS) for edit in edits]

    generate(model, prompts, edits[0], LAYER, NEW_TOKENS)  # reads the prompts, and warms up
    alone = timed(sweep)[1]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            beside = timed(sweep)[1]
        finally:
            neighbour.kill()
    print(json.dumps([alone, beside]))
