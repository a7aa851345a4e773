"""The notebooks on a stand-in for a GPU, which finds mixed devices and needless waiting."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT, Smoke

ON_THE_DEVICE = """
import torch
from second_device import DEVICE, waits
from scalpel_utils import devices, tiny

devices.choose = lambda settings: (DEVICE, torch.float32)
twelve_blocks = tiny.tiny_config

def three_blocks(name):  # every operation goes through Python, which is slow
    config = twelve_blocks(name)
    config.num_hidden_layers = 3
    return config

tiny.tiny_config = three_blocks
"""

COUNTING = """
import json, pathlib
from scalpel_utils.method.train_sae import train_sae
from scalpel_utils.queries import log_likelihoods
from scalpel_utils.settings import load_settings
from scalpel_utils.tracing import TracedModel
from scalpel_utils.training import Loop

torch.set_grad_enabled(False)
ones, found = torch.ones(3).to(DEVICE), {"accepted": []}
for mistake in ("ones + torch.ones(3)", "ones.numpy()", "torch.ones(3)[ones.long()]"):
    try:
        eval(mistake)
        found["accepted"].append(mistake)
    except (RuntimeError, TypeError):
        pass

class Stream:
    a = (torch.randn(64, 2) @ torch.randn(2, 16)).to(DEVICE)  # which leaves latents dead

    def __len__(self):
        return 4

    def batches(self, start=0):
        for _ in range(len(self)):
            waits.clear()
            yield self.a
            found["sae_step"] = list(waits)

_, log = train_sae(Stream(), load_settings("smoke").sae, 0, False, Loop(pathlib.Path("none")))
found["dead"] = log[-1]["dead"]

hf, tokenizer = tiny.tiny_model("tiny:llama")
model, found["choices"] = TracedModel(hf.to(DEVICE), tokenizer), []
for questions in (1, 1, 20):  # the first call learns what a block returns
    waits.clear()
    prompts, answers = ["To Kai"] * questions, [[" at noon", "."]] * questions
    log_likelihoods([lambda a: a], model, 1, prompts, answers)
    found["choices"].append(len(waits))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    script = tmp_path_factory.mktemp("counting") / "counting.py"  # nnsight reads its source
    script.write_text(ON_THE_DEVICE + COUNTING)
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    return json.loads(subprocess.check_output([sys.executable, script], cwd=script.parent, env=env))


def test_the_stand_in_refuses_what_cuda_refuses(counted):
    assert counted["accepted"] == []


def test_an_sae_step_with_dead_latents_waits_twice(counted):
    assert counted["dead"] > 0
    assert counted["sae_step"] == ["aten.nonzero.default", "aten._to_copy.default"]


def test_more_questions_in_a_batch_mean_no_more_waiting(counted):
    assert 0 < counted["choices"][1] == counted["choices"][2]


@pytest.mark.slow
def test_every_notebook_runs_from_empty_artifacts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ON_THE_DEVICE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "tests")]))
    lighter = ["layer=1", "sae.other_layers=[0]", "efficiency.seeds=1", "efficiency.shares=[0.01]"]
    lighter += ["attacks.samples=2", "protocol.whole_answers=4"]
    run = Smoke(tmp_path)
    code, output = run.run(*(f"--set={each}" for each in lighter))
    assert code == 0, output
    record = json.loads((run.out / "run.json").read_text())
    assert record["hardware"]["device"] == "second"
    assert len(record["notebooks"]) == len(list(ROOT.glob("notebooks/[0-9]*.ipynb")))
    leaks = run.table("defences").query("selected and space != 'raw'").set_index("method")["leaks"]
    assert leaks["ablation"] < leaks["none"]
