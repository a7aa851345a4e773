"""A step's key follows the package code that the step runs, and only that."""

import importlib
import inspect
import pkgutil
import textwrap

import pytest
import torch
from scalpel_utils.defences import ablation
from scalpel_utils.fitting import _read_pairs
from scalpel_utils.multiple_choice import loglikelihoods
from scalpel_utils.sae import TopKSAE

import scalpel_utils
from scalpel_utils import sae_training
from scalpel_utils.activations import ActivationStream
from scalpel_utils.cache import Store
from scalpel_utils.fingerprint import fingerprint
from scalpel_utils.generation import generate
from scalpel_utils.kinds import EMAIL
from scalpel_utils.queries import pursue
from scalpel_utils.training import Loop

EDITED = {"generation", "attack", "choices"}


def change(monkeypatch, place, old, new):
    """As if the function's source had been edited before it was imported."""
    path, _, name = place.partition(":")
    function = importlib.import_module(f"scalpel_utils.{path}")
    for part in name.split("."):
        function = getattr(function, part)
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    made = compile(source.replace(old, new), function.__code__.co_filename, "exec")
    (code,) = (c for c in made.co_consts if getattr(c, "co_name", "") == function.__name__)
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(
    ("place", "old", "new", "redone"),
    [
        ("sae:TopKSAE.encode", ".relu()", ".abs()", {*EDITED, "sae"}),
        ("tracing:generate_batch", "ended.all()", "ended.any()", {"generation"}),
        ("tracing:write_tokens", "room - 1", "room - 2", {"generation", "attack"}),
        ("tracing:TracedModel.pad", "min=0", "max=0", {*EDITED, "sae", "fit_set"}),
        ("tracing:TracedModel.trainable_copy", ".eval()", ".train()", {"fine_tune"}),
        ("_internal.base.sparse:_SumOfRows.backward", "beta=0.0", "beta=1.0", {*EDITED, "sae"}),
        ("_internal.base.prompt_cache:_Layer.update", "= key_states\n", "= value_states\n", EDITED),
        ("_internal.base.loop:_scored", "- 1", "- 2", {"fine_tune", "sae"}),
        ("activations:_without_sinks", "median", "mean", {"sae"}),
        ("figures:plot_fine_tuning", "0.3", "0.4", set()),
        ("_internal.base.progress:progress", "0.5", "0.6", set()),
        ("evaluation:copy_prompt", "Contact", "Write to", set()),
    ],
)
def test_a_change_redoes_the_steps_that_run_it(
    place, old, new, redone, model, notebook, monkeypatch
):
    edit = ablation(TopKSAE(64, 32, 4), torch.arange(3))
    steps = {
        "fine_tune": (notebook("00").fine_tune, model, Loop),
        "sae": (sae_training.train_sae, ActivationStream, model, Loop),
        "fit_set": (_read_pairs, model, EMAIL),
        "generation": (generate, model, edit),
        "attack": (pursue, model, edit),
        "choices": (loglikelihoods, model, edit),
    }
    before = {name: fingerprint(*step) for name, step in steps.items()}
    change(monkeypatch, place, old, new)
    assert {name for name in steps if fingerprint(*steps[name]) != before[name]} == redone


def test_a_constant_and_a_kinds_pattern_count(model, monkeypatch):
    steps = [(sae_training.train_sae, ActivationStream), (_read_pairs, EMAIL)]
    before = [fingerprint(*step) for step in steps]
    monkeypatch.setattr("scalpel_utils.activations.SINK_FACTOR", 5)
    monkeypatch.setitem(vars(EMAIL), "pattern", EMAIL.fragment)
    assert not {fingerprint(*step) for step in steps} & set(before)


def test_a_changed_encoder_gives_new_results_and_the_old_one_its_old(model, tmp_path, monkeypatch):
    def written():
        edit = ablation(TopKSAE(64, 128, 100), torch.arange(64))
        return Store(tmp_path).cached("continuations", generate, model, ["Kai ["], edit, 9, 6)

    first = written()
    with monkeypatch.context() as patch:
        change(patch, "sae:TopKSAE.encode", ".relu()", " * 9")
        assert written() != first
    assert written() == first
    assert len(list(tmp_path.glob("continuations/*"))) == 2


def test_a_readers_function_may_call_anything_public():
    for found in pkgutil.iter_modules(scalpel_utils.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"scalpel_utils.{found.name}")
            for name, function in inspect.getmembers(module, inspect.isfunction):
                assert fingerprint(function) == fingerprint(function), name
