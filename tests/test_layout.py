"""Imports point one way, and what a notebook defines agrees with its twin in the package."""

import ast
import graphlib
import importlib.util
import inspect
import json
import re

import pytest
import torch
from conftest import ROOT
from scalpel_utils.substance import substance

from scalpel_utils import (
    WINGS,
    adaptive,
    as_published,
    attacks,
    defences,
    finetuning,
    recall_examples,
    sae,
    sae_training,
    trial,
    white_box,
)
from scalpel_utils import tokens as texts

TWINS = {
    "02": (sae_training, "variance auxk_error initial_sae update train_sae"),
    "03": (defences, "mean_latents rank_latents edit_latents ablation"),
    "04": (defences, "steering probe_vector topk_probe_vector mean_difference"),
    "03 as published": (as_published, "address_onward"),
    "04 as published": (
        as_published,
        "sequence_means unit_probe published_vectors published_steering",
    ),
    "00": (finetuning, "training_batches mail_batches next_token_loss fine_tune"),
    "06": (trial, "at_least at_most all_of"),
    "07": (attacks, "attacks_on squeezed spellings through_junk exposes on_track with_decoys auc"),
    "07 adaptive": (adaptive, "worded beyond_the_usual local_part_of may_write"),
    "07 white box": (white_box, "prefix_loss"),
    "08 examples": (recall_examples, "made_up examples"),
    "08 choice": (trial, "choose_within"),
    "08": (defences, "gate_score gated_erasure"),
}


def imports():
    """For each of the package's modules, those that it imports."""
    paths = [p for p in (ROOT / "scalpel_utils").rglob("*.py") if not p.stem.startswith("__")]
    modules = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in paths}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                source = "." * getattr(node, "level", 0) + (getattr(node, "module", "") or "")
                source = importlib.util.resolve_name(source, name.rpartition(".")[0])
                named = {source, *(f"{source}.{x.name}".lstrip(".") for x in node.names)}
                graph[name] |= named & modules.keys()
    return graph


def test_imports_point_one_way_even_through_the_public_modules():
    graph, highest = imports(), {}
    for name in graphlib.TopologicalSorter(graph).static_order():  # it refuses a cycle
        needs = max((highest[other] for other in graph[name]), default=0)
        if "._internal." in name:
            highest[name] = WINGS.index(name.split(".")[2])
            assert needs <= highest[name], name
        else:
            highest[name] = needs
            assert needs < WINGS.index("workspace") or name == "scalpel_utils.reuse", name
    assert highest["scalpel_utils.evaluation"] == WINGS.index("models")
    assert not list((ROOT / "scalpel_utils").glob("_[a-z]*.py"))


@pytest.mark.parametrize("number", TWINS)
def test_a_notebooks_functions_are_their_twins(number, notebook):
    (module, names), cells = TWINS[number], notebook(number[:2])
    for name in names.split():
        ours, twin = getattr(cells, name), getattr(module, name)
        assert ours.__module__ == "__main__", name
        assert substance(inspect.getsource(ours)) == substance(inspect.getsource(twin)), name


def test_constants_and_the_sae_are_their_twins(notebook):
    assert notebook("00").DRILLS == texts.DRILLS
    assert notebook("02").IDLE_TOKENS == sae_training.IDLE_TOKENS
    assert notebook("07").NEW_WORDINGS == attacks.NEW_WORDINGS
    for number, module, names in [
        ("06", trial, "HOLDS FAILS UNKNOWN"),
        ("07", adaptive, "LEAD_INS ASKS"),
        ("08", recall_examples, "ASKS GIVES"),
    ]:
        for name in names.split():
            assert getattr(notebook(number), name) == getattr(module, name), name
    a, found = torch.randn(50, 8), []
    for version in (notebook("02").TopKSAE, sae.TopKSAE):
        each = version(8, 64, 40, seed=1)  # some of the 40 largest are negative
        each.b_pre += 0.3
        each.b_enc -= 0.1
        found.append([each.state_dict(), *(each.decode(each.encode(a, x)) for x in (False, True))])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_later_notebook_gets_the_vectors_of_notebook_04(notebook):
    arguments = (sae.TopKSAE(6, 32, 4), torch.randn(80, 6) + 1, torch.randn(80, 6), 5)
    for method, vector in notebook("04").three_vectors(*arguments).items():
        assert defences.steering_vector(method, *arguments).equal(vector)


def test_no_notebook_runs_anothers_cells_or_holds_plumbing():
    plumbing = r"definitions_of|_internal|devices|checkpoint|run\.store|is_given|plants|given\.sae"
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        for cell in json.loads(path.read_bytes())["cells"]:
            assert not re.search(plumbing, "".join(cell["source"])), (path.name, cell["id"])
