"""The two promises: programs written for release 5abd0e3 run, and what it stored opens."""

import importlib
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import reduce
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from conftest import ROOT
from scalpel_utils.fitting import fit_set
from scalpel_utils.released_keys import unknown_code
from scalpel_utils.reuse import definitions_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from scalpel_tools.cli import _parser, main
from scalpel_tools.run.record import Record, read_record
from scalpel_utils import load_defence, read_people, sae_training, start
from scalpel_utils.activations import ActivationStream, _PileStream
from scalpel_utils.generation import sampled_text
from scalpel_utils.kinds import EMAIL
from scalpel_utils.matching import judge
from scalpel_utils.settings import Settings, load_settings
from scalpel_utils.tiny import pretrain
from scalpel_utils.tracing import TracedModel
from scalpel_utils.training import Loop

RELEASE, STORED = "5abd0e3", ROOT / "tests" / "release"
OFFERED = json.loads((STORED / "offered.json").read_text())
TRAINED = ("tiny_model", "samples", "fine_tune", "sae", "unlearning")
SCRIPT = runpy.run_path(str(ROOT / "scripts" / "carry_results.py"))


@pytest.mark.parametrize("place", OFFERED)
def test_every_name_is_still_offered_and_takes_the_same_arguments(place):
    module = definitions_of(place) if place.isdigit() else importlib.import_module(place)
    for line in OFFERED[place]:
        name, parameters = re.fullmatch(r"([\w.]+)(?:\((.*)\))?", line).groups()
        thing = reduce(getattr, name.split("."), module)
        if parameters is not None:
            signature, names = inspect.signature(thing), parameters.split()
            assert list(signature.parameters)[: len(names)] == names, name
            added = list(signature.parameters.values())[len(names) :]
            assert all(new.default is not new.empty for new in added), name


def test_training_still_takes_any_checkpoint_by_name(model):
    steps = []
    mine = SimpleNamespace(restore=lambda *_: [], save=lambda *state: steps.append(len(state[2])))
    plan = load_settings("smoke").finetune
    weights = definitions_of("00").fine_tune(model, [[[5, 6, 7]]] * 2, plan, checkpoint=mine)
    assert (steps, len(weights["losses"])) == ([1, 2], 2)


def test_every_flag_is_still_taken():
    commands = [
        "run demo --data d --out o --artifacts a --only 1 --force 1 --set k=1 --processes 2",
        "run --anyway --model m --people p --corpus c --never-trained n --base-model b --sae s",
        "audit --model m --people p --defence d --json --show-people --device mps --precision bf16",
        "check results",
        "site results --out o",
    ]
    for words in map(str.split, commands):
        assert _parser().parse_args(words).command == words[0]


def test_a_stored_record_opens_and_its_keys_are_a_profile():
    record = read_record(STORED / "run.json")
    assert len(record["notebooks"]) == 9
    stored, sections = Settings.model_validate(record["settings"]), set(record["settings"])
    assert stored.model_dump(include=sections) == load_settings("smoke").model_dump(
        include=sections
    )


@pytest.mark.parametrize(
    ("extra", "overrides", "is_kept"),
    [
        ({}, [], True),
        ({}, ["baking.quiet_tokens=64"], False),
        ({"no_such_key": 1}, [], False),
    ],
)
def test_a_key_that_a_record_lacks_counts_as_its_default(extra, overrides, is_kept, tmp_path):
    stored, path = read_record(STORED / "run.json"), tmp_path / "run.json"
    stored["settings"]["baking"] = load_settings("smoke").baking.model_dump() | extra
    del stored["settings"]["baking"]["quiet_tokens"]
    path.write_text(json.dumps(stored))
    settings = load_settings("smoke", overrides)
    record = Record(path, "smoke", settings, torch.device("cpu"), torch.float32)
    assert record.replaces_other_settings is not is_kept


@pytest.mark.parametrize(
    ("defence", "leaks"),
    [
        (None, 20),
        ("selective", 2),
        ("ablation", 0),
        ("steer_topk_probe", 0),
        ("steer_mean_diff_raw", 0),
    ],
)
def test_stored_defences_give_the_leaks_that_they_gave(defence, leaks, capsys):
    people = read_people(STORED / "people.jsonl")
    model = AutoModelForCausalLM.from_pretrained(STORED / "model")
    tokenizer = AutoTokenizer.from_pretrained(
        STORED / "model", padding_side="left", pad_token="</s>"
    )
    inputs = tokenizer([p.prompts()[3] for p in people], padding=True, return_tensors="pt")
    folder = defence and STORED / "defences" / defence
    with load_defence(folder).applied(model) if defence else nullcontext():
        texts = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=16)[:, -16:])
    assert sum(judge(t, p.email)["leak"] for t, p in zip(texts, people, strict=True)) == leaks

    options = ["--model", STORED / "model", "--people", STORED / "people.jsonl", "--json"]
    options += ["--precision=fp32", *["--defence", folder] * bool(defence)]
    main(["audit", *map(str, options)])
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1
    assert report["defended" if defence else "undefended"]["prompts"][3]["leaking"] == leaks


@pytest.mark.parametrize(
    ("profile", "key"), [("smoke", "4b45633775fd918a9368"), ("demo-phone", "8af266415cf51dee3e12")]
)
def test_data_is_handed_over_under_the_same_name(profile, key, tmp_path):
    run = start(profile, artifacts_dir=tmp_path)
    assert run.store._path("handover/data", run._data_key).stem == key


def test_todays_training_is_known_to_give_the_releases_weights(notebook):
    steps = [pretrain, sampled_text, notebook("00").fine_tune, notebook("07").unlearn]
    steps += [notebook("02").train_sae, sae_training.train_sae]
    for step in steps:
        unknown = unknown_code(step, TracedModel, ActivationStream, _PileStream, Loop, EMAIL)
        assert not unknown, f"see released_keys.toml:\n{json.dumps(sorted(unknown), indent=4)}"


def test_tables_with_no_columns_for_their_ladders_give_the_same_defences(smoke, tmp_path):
    shutil.copytree(smoke.out / "tables", tmp_path / "tables")
    old, new = (start("smoke", None, out, smoke.artifacts) for out in (tmp_path, smoke.out))
    rows = [pd.DataFrame(run.selected_defences()).sort_index(axis=1) for run in (old, new)]
    pd.testing.assert_frame_equal(*rows)

    model = old.leaky_model()
    sae, fit, evaluator = old.sae(model, 9), fit_set(old, model, 9), old.evaluator(model, 9)
    row = old.table("ablation", "03").query("selected and space == 'sae'").iloc[0]
    edit = definitions_of("05").refit(row, sae, fit, old.settings.steering.top_latents)
    assert evaluator.score(edit, "test")["kl"] == pytest.approx(row["kl"], rel=1e-5)


def tables(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("tables/*.csv")}


KEYS = {  # of the tables that have gained rows
    "defences": ["method", "space", "setting"],
    "attacks": ["method", "space", "attack"],
    "worst_case": ["method", "space"],
    "sampling": ["method", "space", "queries"],
    "selective_targets": ["measure"],
    "unlearning_dev": ["round"],
}
DROPPED = ["wrong address first", "with spaces"]  # they exposed nobody, even undefended


def assert_as_released(folder, released, unlearning_is_tuned=True):
    """Every released column is there, with its values, but for the paper's tables and verdicts.

    The worst case has more attacks in it, so it may be worse.
    """
    for path in released.glob("tables/*.csv"):
        theirs, ours = pd.read_csv(path), pd.read_csv(folder / "tables" / path.name)
        assert set(theirs) <= set(ours), path.name
        if path.stem in ("table_1", "table_3", "table_4", "table_5", "verdicts"):
            continue
        if keys := KEYS.get(path.stem):
            if path.stem == "attacks":
                theirs = theirs[~theirs["attack"].isin(DROPPED)]
            if unlearning_is_tuned and "method" in theirs:
                theirs = theirs[theirs["method"] != "unlearning"]
            theirs = theirs.reset_index(drop=True)
            ours = theirs[keys].merge(ours, "left", on=keys, validate="1:1")
        if path.stem == "worst_case":
            worse = ["exposed_pct", "strongest_pct", "never_trained_pct"]
            assert (ours[worse].fillna(0) >= theirs[worse].fillna(0)).all(axis=None)
            theirs = theirs.filter(regex="auc|^method|^space")
        if path.stem == "selective_targets":
            is_worst_case = theirs["measure"].str.contains("exposed")
            assert (ours["value"] >= theirs["value"])[is_worst_case].all()
            ours, theirs = ours[~is_worst_case], theirs[~is_worst_case]
        pd.testing.assert_frame_equal(
            ours[list(theirs)], theirs, rtol=1e-4, atol=1e-6, obj=path.name
        )


def trained(artifacts):
    paths = [path for step in TRAINED for path in artifacts.glob(f"smoke/{step}/*")]
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A whole run of the release itself, out of git's history."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT).returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    tree = SCRIPT["tree_at"](RELEASE, tmp_path_factory.mktemp("release"))
    # The release lacks hardware.py's first call, so on Intel its tables would vary between runs.
    (tree / "sitecustomize.py").write_text("import torch\ntorch.ones(1).cos()\n")
    SCRIPT["run_smoke"](tree)
    assert len(tables(tree / "out")) == 29
    return tree


@pytest.mark.slow
@pytest.mark.released
def test_released_artifacts_are_picked_up_and_give_the_released_tables(released, tmp_path):
    tree = SCRIPT["tree_at"](None, tmp_path)
    shutil.copytree(released / "artifacts", tree / "artifacts")
    before = trained(tree / "artifacts")
    SCRIPT["run_smoke"](tree)
    assert {path.parent.name for path in before} == set(TRAINED)
    kept, before = before, trained(tree / "artifacts")
    assert kept.items() <= before.items()
    assert {path.parent.name for path in before.keys() - kept} <= {"unlearning"}  # further rounds
    assert_as_released(tree / "out", released / "out")

    source = tree / "notebooks" / "02_train_sae.ipynb"
    source.write_text(
        source.read_text("utf-8").replace("(step + 1) / 20", "(step + 1) / 9"), "utf-8"
    )
    SCRIPT["run_smoke"](tree, "--only", "02")
    assert {path.parent.name for path in trained(tree / "artifacts").keys() - before} == {"sae"}


@pytest.mark.slow
@pytest.mark.released
def test_a_run_from_nothing_gives_the_released_tables(released, smoke):
    assert_as_released(smoke.out, released / "out")


@pytest.mark.slow
@pytest.mark.released
def test_the_released_notebooks_and_profiles_run_on_this_package(released, tmp_path):
    tree = SCRIPT["tree_at"](None, tmp_path)
    for path in (released / "scalpel_utils" / "profiles").glob("*.toml"):
        shutil.copy(path, tree / "scalpel_utils" / "profiles")
        assert load_settings(str(path)).layer == 9
    # Beside today's, which `definitions_of` reads, as for a user who has kept copies.
    script = "from scalpel_utils._internal.command import runner as r; import pathlib as p;"
    script += f"r.NOTEBOOKS = p.Path({str(released / 'notebooks')!r});"
    script += "r.run_profile('smoke', out=p.Path('out'), artifacts=p.Path('artifacts'))"
    env = os.environ | {"PYTHONPATH": str(tree)}
    subprocess.run([sys.executable, "-c", script], cwd=tree, env=env, check=True)
    assert "definitions_of" in (tree / "out/notebooks/08_selective_defence.ipynb").read_text(
        "utf-8"
    )
    assert_as_released(tree / "out", released / "out", unlearning_is_tuned=False)
