"""Two CPU processes, over gloo on loopback, against one.

Sums in another order differ in their last digits, and long training magnifies that. So training
is compared over a short run, and the sweeps are compared on one and the same model.
"""

import json
import os
import shutil

import pandas as pd
import pytest
import torch
from conftest import Smoke

from scalpel_utils.artifacts import read_file

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")]
ON_CPU = ("--set", "model.device=cpu")
BEFORE_00 = ["tiny_model.safetensors", "cache/samples"]
BEFORE_02 = [f"{name}.safetensors" for name in ("tiny_model", "data", "leaky_model", "best_layer")]


def stored(run, name):
    return read_file(run.artifacts / "smoke" / f"{name}.safetensors")["value"]


def distance(first, second):
    flat = [torch.cat([weights[key].flatten() for key in first]) for weights in (first, second)]
    return ((flat[0] - flat[1]).norm() / flat[0].norm()).item()


def copy_of(run, folder, names):
    """A new run, which starts with these of another's artifacts."""
    copy = Smoke(folder)
    (copy.artifacts / "smoke").mkdir(parents=True)
    for name in names:
        duplicate = shutil.copy if name.endswith(".safetensors") else shutil.copytree
        duplicate(run.artifacts / "smoke" / name, copy.artifacts / "smoke" / name)
    return copy


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    one = Smoke(tmp_path_factory.mktemp("one"))
    code, output = one.run(*ON_CPU, "--set", "sae.other_layers=[]", "--only", "00,01,02,03")
    assert code == 0, output
    return one


def test_fine_tuning_matches_and_bad_input_is_still_one_line(one, tmp_path):
    # One short epoch leaks too little. 11 windows a batch leaves uneven shares.
    short = (*ON_CPU, "--set", "finetune.epochs=1", "--set", "finetune.batch_size=11")
    runs = [copy_of(one, tmp_path / name, BEFORE_00) for name in ("1", "2")]
    for processes, run in enumerate(runs, start=1):
        code, output = run.run(*short, "--processes", str(processes))
        assert code == 2, output
        assert "Too little leaks" in output.splitlines()[-1]
        assert "Traceback" not in output
    single, shared = (stored(run, "leaky_model") for run in runs)
    moved = distance(single, stored(one, "tiny_model"))
    print(f"fine-tune: apart by {distance(single, shared):.1e}, moved by {moved:.1e}")
    assert distance(single, shared) < 1e-4 < moved / 100


def test_sae_training_matches(one, tmp_path):
    two = copy_of(one, tmp_path, BEFORE_02)
    options = ("--set", "sae.other_layers=[]", "--only", "02", "--processes", "2")
    code, output = two.run(*ON_CPU, *options)
    assert code == 0, output
    apart = distance(*(stored(run, "sae_layer_9") for run in (one, two)))
    print(f"SAE: apart by {apart:.1e}")
    single, shared = (run.table("sae_quality")["fvu_text_pct"].item() for run in (one, two))
    print(f"unexplained variance: {single} and {shared}")
    assert shared == pytest.approx(single, rel=0.05)


def test_a_sweep_matches_and_the_notebook_picks_it_up(one, tmp_path):
    two = copy_of(one, tmp_path, [*BEFORE_02, "sae_layer_9.safetensors"])
    options = ("--set", "sae.other_layers=[]", "--only", "03", "--processes", "2")
    code, output = two.run(*ON_CPU, *options)
    assert code == 0, output
    for name in ("ablation_dev", "published_ablation"):
        pd.testing.assert_frame_equal(two.table(name), one.table(name), rtol=1e-3)
    shared_work_ended = max(
        path.stat().st_mtime_ns for path in two.artifacts.glob("smoke/notebooks/*.process*")
    )
    assert max(two.stored().values()) <= shared_work_ended
    record = json.loads((two.out / "run.json").read_text())
    assert 60 * record["reused_minutes"] <= 3  # what the processes made is this run's own work
