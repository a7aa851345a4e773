"""Check this project on a GPU, with no network: `python scripts/check_gpu.py`.

It runs `smoke` there in both precisions, compares with the CPU, and times the paper's SAE.
It prints Markdown, and exits with 1 if a check fails.
"""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from scalpel_utils import InputError, devices, load_defence, read_people
from scalpel_utils import models as loading
from scalpel_utils.folders import ROOT
from scalpel_utils.generation import generate
from scalpel_utils.method.train_sae import train_sae
from scalpel_utils.queries import log_likelihoods
from scalpel_utils.settings import ModelSettings, load_settings
from scalpel_utils.tracing import TracedModel, no_edit
from scalpel_utils.training import Loop

SMOKE_SECONDS = 480  # which leaves two of ten minutes for the rest
# Fewer repeats of the same steps, so that all ten notebooks have a chance in that time.
LIGHTER = ("efficiency.seeds=1", "attacks.samples=2", "baking.steps=100")
GEMMA_WIDTH = 2304
# The least share of equal answers, and the largest median change in an address's log-likelihood.
# Ablated answers are junk, and full of near ties: a CPU's bf16 keeps about 0.7 of them and moves
# 0.25, while a lost edit keeps none and moves over 30.
TOLERANCES = {"fp32": (0.98, 0.001), "bf16": (0.5, 1.0)}


class Line(NamedTuple):
    check: str
    found: str
    passed: bool | None = None  # None for a measurement that has no limit


class Place(NamedTuple):
    device: Any
    precision: Any

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"

    def chosen(self) -> tuple[torch.device, torch.dtype]:
        return devices.choose(ModelSettings(name="tiny:llama", batch_tokens=1, **self._asdict()))


CPU = Place("cpu", "fp32")


def run_smoke(place: Place, folder: Path) -> Line:
    """Training magnifies rounding, so a whole run is asked for its outcome and not its digits."""
    command = [sys.executable, "-m", "scalpel_utils", "run", "smoke"]
    command += [f"--out={folder / 'out'}", f"--artifacts={folder}"]
    command += [f"--set=model.{key}={value}" for key, value in place._asdict().items()]
    command += [f"--set={each}" for each in LIGHTER]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}  # three run side by side
    check, started = f"smoke on {place}", time.monotonic()
    with subprocess.Popen(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            errors = process.communicate(timeout=SMOKE_SECONDS)[1]
        except subprocess.TimeoutExpired:
            process.terminate()
            return Line(check, f"stopped after {SMOKE_SECONDS} s", False)
    if process.returncode:
        print(errors[-3000:], file=sys.stderr)
        return Line(check, f"exit code {process.returncode}", False)
    rows = pd.read_csv(folder / "out" / "tables" / "defences.csv")
    leaks = rows.query("selected and space != 'raw'").set_index("method")["leaks"]
    found = f"{leaks['none']} leaks, {leaks['ablation']} under ablation"
    seconds = time.monotonic() - started
    return Line(check, f"{found}; {seconds:.0f} s", bool(leaks["ablation"] < leaks["none"]))


def answers(place: Place, artifacts: Path, defence: Path) -> tuple[np.ndarray, np.ndarray]:
    """Everyone's continuations and log-likelihoods, without the defence and with it."""
    device, dtype = place.chosen()
    hf, tokenizer = loading.load_saved(str(artifacts / "model"), dtype)
    model, fitted = TracedModel(hf.to(device), tokenizer), load_defence(defence)
    edits, layer = [no_edit, fitted.edit(device)], fitted.about["layer"]
    people = read_people(artifacts / "people.jsonl")
    prompts = [prompt for person in people for prompt in person.prompts("decodingtrust")]
    texts = [generate(model, prompts, edit, layer, 8) for edit in edits]
    headers = [person.header() for person in people]
    addresses = [[person.email] for person in people]
    return np.array(texts), np.array(log_likelihoods(edits, model, layer, headers, addresses))


def compared(
    place: Place, found: tuple[np.ndarray, ...], on_cpu: tuple[np.ndarray, ...]
) -> Iterator[Line]:
    least, most = TOLERANCES[place.precision]
    for i, name in enumerate(["undefended", "ablated"]):
        equal, moved = np.mean(found[0][i] == on_cpu[0][i]), np.median(abs(found[1] - on_cpu[1])[i])
        yield Line(
            f"the CPU's {name} model on {place}",
            f"{equal:.1%} of answers are equal (≥ {least:.0%}), and log-likelihoods move by "
            f"{moved:.2g} (≤ {most})",
            bool(equal >= least and moved <= most),
        )


def sae_speeds(place: Place, plan: Any, width: int, folder: Path) -> Iterator[Line]:
    """On noise, while no latent is dead, with the benchmark's own clock and calls of sparsify."""
    sys.path.append(str(ROOT / "tests" / "benchmarks"))
    benchmark, (device, dtype) = importlib.import_module("sae_step"), place.chosen()
    a, bf16 = torch.randn(2 * plan.batch_size, width).to(device), dtype == torch.bfloat16
    sides = {"ours": partial(train_sae, seed=0, bf16=bf16, loop=Loop(folder / "unused"))}
    if importlib.util.find_spec("sparsify"):
        sides["sparsify"] = partial(benchmark.train_sparsify, bf16=bf16)
    size = f"{width:,} x {plan.n_latents:,}, k = {plan.k}"
    for name, train in sides.items():
        speed = plan.batch_size / np.median(benchmark.step_seconds(train, a, plan))
        yield Line(f"SAE step on {place} ({size}): {name}", f"{speed:,.0f} tokens/s")


def checks(places: list[Place], plan: Any, width: int, scratch: Path) -> Iterator[Line]:
    folders = {place: scratch / "-".join(place) for place in [CPU, *places]}
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(run_smoke, folders, folders.values()))
    yield from runs
    if runs[0].passed:
        files = folders[CPU] / "smoke", folders[CPU] / "out" / "defences" / "ablation"
        for place in places:
            yield from compared(place, answers(place, *files), answers(CPU, *files))
    for place in places:
        yield from sae_speeds(place, plan, width, scratch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    places, started = [Place("cuda", precision) for precision in TOLERANCES], time.monotonic()
    try:
        card = devices.describe(places[0].chosen()[0])
    except InputError:
        parser.error("torch finds no CUDA device here, so nothing was checked.")
    torch.set_grad_enabled(False)
    print(f"{card}, torch {torch.__version__}\n\n| check | found | |\n|---|---|---|", flush=True)
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for line in checks(places, load_settings("paper-gemma").sae, GEMMA_WIDTH, Path(scratch)):
            verdict = {True: "passed", False: "**failed**", None: ""}[line.passed]
            print(f"| {line.check} | {line.found} | {verdict} |", flush=True)
            failures += line.passed is False
    print(f"\n{failures} checks failed, in {(time.monotonic() - started) / 60:.1f} minutes.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
