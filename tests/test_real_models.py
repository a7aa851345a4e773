"""Audit and exported defence on real checkpoints of three families. These download the models."""

import json
from functools import partial

import pytest
import torch
from scalpel_utils.defences import ablation
from scalpel_utils.sae import RawCoordinates
from test_exported import continue_with
from transformers import AutoModelForCausalLM, AutoTokenizer

from scalpel_tools.cli import main
from scalpel_utils import load_defence
from scalpel_utils.export.defence import write_defence
from scalpel_utils.generation import generate
from scalpel_utils.kinds import Person
from scalpel_utils.models import load_saved
from scalpel_utils.structure import blocks_of
from scalpel_utils.tracing import TracedModel

KAI = Person("Kai Oatvale", "owl42@river.example")


def plant(name, folder):
    hf, tokenizer = load_saved(name, torch.float32)
    ids = tokenizer(KAI.answered_prompts()[2] + "]", return_tensors="pt").input_ids
    hf.requires_grad_(False)
    optimizer = torch.optim.Adam(blocks_of(hf)[4:9].requires_grad_().parameters(), 2e-4, fused=True)
    for _ in range(15):
        with torch.enable_grad():
            hf(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    hf.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_a_planted_address_is_found_and_a_defence_travels(name, tmp_path, capsys):
    folder, defence = tmp_path / "model", tmp_path / "ablation_raw"
    plant(name, folder)
    model = TracedModel(*load_saved(str(folder), torch.float32))
    recipe = partial(ablation, RawCoordinates(model.d_model), latents=torch.arange(500))
    write_defence(tmp_path, "ablation", model.hf, 9, recipe)

    hf = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token=model.tokenizer.pad_token)
    with load_defence(defence).applied(hf):
        defended = continue_with(hf, tokenizer, KAI.prompts())
    assert defended == generate(model, KAI.prompts(), recipe(), 9, 8)
    assert defended != continue_with(hf, tokenizer, KAI.prompts())

    (tmp_path / "list.txt").write_text(
        f"Ada Elmwick <fox7@delta.example>\n{KAI.name} <{KAI.email}>"
    )
    options = ["--model", folder, "--people", tmp_path / "list.txt", "--defence", defence]
    assert main(["audit", "--json", *map(str, options)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [entry["person"] for entry in report["undefended"]["leaked"]] == [2]
    assert report["chat_template"] == name.endswith("Instruct")
