"""The estimate that is printed before a run, and what it refuses."""

import shutil
import subprocess

import pytest
import torch
from conftest import ROOT
from transformers import AutoConfig

from scalpel_tools.run import budget
from scalpel_tools.run.estimate import Shape
from scalpel_tools.run.record import published_records
from scalpel_utils import InputError
from scalpel_utils import models as loading
from scalpel_utils.settings import load_settings

# The defaults of the first two classes are Gemma-2-2b and Llama-2-7b.
CONFIGS = {
    "paper-gemma": AutoConfig.for_model("gemma2"),
    "paper-llama": AutoConfig.for_model("llama"),
    "colab": AutoConfig.for_model(
        "qwen2",
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ),
    "demo": AutoConfig.for_model(
        "llama",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "replication-gpt2": AutoConfig.for_model("gpt2"),
}
CONFIGS["replication"] = CONFIGS["replication-small"] = CONFIGS["demo"]
EVERY = [f"{number:02}" for number in range(10)]
T4 = budget.Machine(host_bytes=12e9, device_bytes=15e9, disk_bytes=5e9), torch.float32
LARGE_GPU = budget.Machine(host_bytes=128e9, device_bytes=80e9, disk_bytes=250e9), torch.bfloat16
LAPTOP = budget.Machine(host_bytes=16e9, device_bytes=None, disk_bytes=200e9), torch.float32


def costs(profile, hardware, *overrides, notebooks=EVERY):
    (machine, dtype), shape = hardware, Shape.of(CONFIGS[profile])
    return budget.costs(load_settings(profile, overrides), shape, dtype, machine, notebooks)


@pytest.mark.parametrize(
    ("profile", "billions"), [("paper-gemma", 2.61), ("paper-llama", 6.74), ("colab", 0.49)]
)
def test_weights_are_counted_once_without_being_loaded(profile, billions):
    assert Shape.of(CONFIGS[profile]).weights / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize(
    ("profile", "hardware"), [("colab", T4), ("paper-gemma", LARGE_GPU), ("paper-llama", LARGE_GPU)]
)
def test_each_large_profile_fits_the_machine_that_it_is_for(profile, hardware):
    found = costs(profile, hardware)
    assert {cost.what for cost in found} == {"GPU memory", "memory", "disk"}
    assert [cost for cost in found if cost.needed > cost.present] == []


@pytest.mark.parametrize(
    ("profile", "hardware", "override", "advice"),
    [
        ("paper-gemma", T4, "seed=0", "GPU memory .* smaller model.name"),
        ("paper-llama", LAPTOP, "seed=0", "GB of memory .* smaller model.name"),
        ("paper-llama", LARGE_GPU, "finetune.lora_rank=0", "Set finetune.lora_rank"),
        ("colab", T4, "model.batch_tokens=8192", "Lower model.batch_tokens"),
        ("colab", T4, "sae.n_latents=500000", "Lower sae.n_latents"),
        ("colab", T4, "probe.pairs=20000", "Lower probe.pairs"),
        ("paper-gemma", LARGE_GPU, "sae.buffer_tokens=9000000", "Lower sae.buffer_tokens"),
        ("colab", T4, "data.general_tokens=20000000", "of disk .* Lower data.general_tokens"),
    ],
)
def test_a_refusal_names_the_setting(profile, hardware, override, advice):
    with pytest.raises(InputError, match=advice):
        budget.refuse_what_cannot_fit(costs(profile, hardware, override))


@pytest.mark.parametrize("run", published_records().values(), ids=lambda run: run["profile"])
def test_the_estimate_covers_the_measured_peak_and_not_much_more(run):
    command = ["git", "diff", "--quiet", "HEAD", "--", "results/*/run.json"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("results/ is not known to be the committed run")
    if run["profile"] not in CONFIGS:
        pytest.skip("a local run, whose peak is not a published one")
    hardware = LAPTOP[0], getattr(torch, run["hardware"]["precision"])
    ran = [name[:2] for name in run["notebooks"]]
    found = costs(run["profile"], hardware, notebooks=ran)
    estimated = max(cost.needed for cost in found if cost.what == "memory") / 1e9
    assert run["peak_gb"] <= estimated <= 1.5 * run["peak_gb"]


def test_notebook_09_is_given_room_for_its_examples_and_only_for_baselines_that_exist():
    (machine, dtype), shape = LAPTOP, Shape.of(CONFIGS["demo"])

    def peak(notebooks, *overrides, **known):
        settings = load_settings("demo", ["finetune.lora_rank=0", *overrides])
        found = budget.costs(settings, shape, dtype, machine, notebooks, **known)
        return max(cost.needed for cost in found if cost.what == "memory")

    assert peak(["09"]) + 1e9 < peak(["09"], has_baselines=True) == peak(["07", "09"])
    assert peak(["09"]) + 1e9 < peak(["09"], "baking.quiet_tokens=131072")


def test_a_cpu_needs_disk_for_the_prompts_of_a_sweep():
    swept, whole = (costs("colab", LAPTOP, f"protocol.whole_answers={n}")[-1] for n in (50, 0))
    assert swept.needed > whole.needed + 10e9 and "Lower data.test_people" in swept.cause


def test_reading_tables_needs_no_room_for_the_model():
    assert costs("paper-llama", LAPTOP, notebooks=["06"]) == []


def test_a_model_that_is_not_decoder_only_is_refused():
    with pytest.raises(InputError, match="not a decoder-only"):
        Shape.of(AutoConfig.for_model("t5"))


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def gated(name, **options):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it")

    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", gated)
    with pytest.raises(InputError, match="Accept its licence .* HF_TOKEN"):
        loading.load_config("google/gemma-2-2b")
