"""A step's key follows its inputs and all the code that it runs, in a notebook or the package."""

import importlib
import inspect
import pkgutil
import random
import textwrap
from functools import partial

import pytest
import torch
from conftest import tiny

import scalpel_utils
from scalpel_utils.activations import ActivationStream
from scalpel_utils.cache import Cache
from scalpel_utils.evaluation import follow_addresses
from scalpel_utils.fingerprint import fingerprint
from scalpel_utils.generation import generate
from scalpel_utils.kinds import EMAIL
from scalpel_utils.method.ablation import RawCoordinates, ablate
from scalpel_utils.method.leaky_model import fine_tune, next_token_loss
from scalpel_utils.method.steering import steer
from scalpel_utils.method.train_sae import TopKSAE, reconstruct, train_sae
from scalpel_utils.queries import tree_likelihoods
from scalpel_utils.tokens import address_tokens
from scalpel_utils.tracing import no_edit
from scalpel_utils.training import Loop

EDITED = {"generation", "leaks", "choices"}
IMPORTS = "import functools, re, torch, typing\nfrom dataclasses import dataclass, field\n"
MODULE = "class M(torch.nn.Module):\n  def __init__(self, x):\n    super().__init__()\n"
EDITS_OF_A_CELL = {
    "keyword default": "def f(a, *, x={}): return a * x",
    "closure": "def times(x): return lambda a: a * x\nf = times({})",
    "global tensor": "X = torch.ones({})\ndef f(a): return a * X",
    "global dtype": "X = [0, torch.float16, torch.bfloat16][{}]\ndef f(a): return a.to(X)",
    "decorator": "def scaled(g): return functools.wraps(g)(lambda a: g(a) * {})\n"
    "@scaled\ndef f(a): return a",
    "under torch's decorator": "@torch.no_grad()\ndef f(a): return a * {}",
    "bound method": "f = torch.full([2], {}).add",
    "strided tensor": "f = torch.full([3, 4], {})[:1, 0]",
    "base class": "class B:\n  def g(self): return {}\nclass f(B): pass",
    "property": "class f:\n  @property\n  def g(self): return {}",
    "cached method": "class f:\n  @functools.cache\n  def g(self): return {}",
    "constructor": "class f:\n  def __init__(self): self.x = {}",
    "class's pattern": "class f:\n  X = re.compile('{}')",
    "nested class": "class f:\n  class G:\n    x = {}",
    "field's default": "class f(typing.NamedTuple):\n  x: int = {}",
    "field's factory": "@dataclass\nclass f:\n  x: list = field(default_factory=lambda: [{}])",
    "private attribute": MODULE + "    self._x = x\nf = M({})",
    "unsaved buffer": MODULE + "    self.register_buffer('x', torch.ones(x), False)\nf = M({})",
}


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["f"]


def test_different_edits_get_different_keys():
    def edits():
        sae, first, vector = TopKSAE(4, 8, 2), torch.tensor([0]), torch.arange(8.0)
        return [
            no_edit,
            partial(reconstruct, sae=sae),
            partial(reconstruct, sae=TopKSAE(4, 8, 3)),
            partial(reconstruct, sae=TopKSAE(4, 8, 2, seed=1)),
            partial(ablate, space=sae, latents=first),
            partial(ablate, space=sae, latents=first + 1),
            partial(ablate, space=RawCoordinates(4), latents=first),
            partial(steer, space=sae, vector=vector, alpha=-1),
            partial(steer, space=sae, vector=vector, alpha=-2),
            partial(steer, space=sae, vector=vector.flip(0), alpha=-1),
        ]

    keys = list(map(fingerprint, edits()))
    assert len(set(keys)) == len(keys)
    assert keys == list(map(fingerprint, edits()))


@pytest.mark.parametrize(
    "changed",
    [
        "N = 3\ndef g(x): return x + N\ndef f(x, y=1): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x - N\ndef f(x, y=1): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x + N\ndef f(x, y=2): return [g(x) for _ in range(y)]",
        "N = 2\ndef g(x): return x + N\ndef f(x, y=1): return [g(y) for _ in range(y)]",
    ],
)
def test_a_readers_change_to_code_or_globals_changes_the_key(changed):
    source = "N = 2\ndef g(x): return x + N\ndef f(x, y=1): return [g(x) for _ in range(y)]"
    commented = source.replace("y=1): ", 'y=1):\n  "Doc."\n  # note\n  ')
    assert fingerprint(defined(source)) == fingerprint(defined(commented))
    assert fingerprint(defined(source)) != fingerprint(defined(changed))


def test_the_name_of_a_keyword_argument_counts():
    low, high = (defined(f"def f(x): return x.clamp({side}=0)") for side in ("min", "max"))
    assert fingerprint(low) != fingerprint(high)


def test_a_readers_class_is_keyed_by_its_methods():
    source = (
        "import torch\nclass Shrink(torch.nn.Module):\n"
        "  def __init__(self): super().__init__()\n"
        "  def forward(self, a): return a * {}\nf = Shrink()"
    )
    first, same, changed = (fingerprint(defined(source.format(n))) for n in (0.5, 0.5, 0.6))
    assert first == same != changed


@pytest.mark.parametrize("source", EDITS_OF_A_CELL.values(), ids=EDITS_OF_A_CELL)
def test_a_number_counts_wherever_a_cell_puts_it(source):
    first, same, changed = (fingerprint(defined(IMPORTS + source.format(n))) for n in (1, 1, 2))
    assert first == same != changed


def test_the_order_of_a_dataclasss_fields_counts():
    source = IMPORTS + "@dataclass\nclass f:\n  {}: int\n  {}: int"
    assert fingerprint(defined(source.format(*"xy"))) != fingerprint(defined(source.format(*"yx")))


def test_one_changed_weight_changes_a_models_key(model):
    other = tiny("llama")
    assert fingerprint(other) == fingerprint(model)
    next(other.hf.parameters())[0, 0] += 1e-3
    assert fingerprint(type(model)(other.hf, other.tokenizer)) != fingerprint(model)


def test_an_sae_is_hashed_again_only_after_a_change(monkeypatch):
    sae, hashed = TopKSAE(8, 16, 2), []
    first = fingerprint(sae)
    monkeypatch.setattr(
        "scalpel_utils.fingerprint.fingerprint",
        lambda *things: hashed.append(things[0]) or fingerprint(*things),
    )
    assert fingerprint(sae) == first
    assert not any(isinstance(x, dict) and torch.is_tensor(x.get("W_enc")) for x in hashed)
    sae.W_dec.data[[0, 1]] = sae.W_dec.data[[1, 0]]  # which torch's version counter does not see
    swapped = fingerprint(sae)
    sae.W_enc.data[3, 3] += 1e-3
    assert len({first, swapped, fingerprint(sae)}) == 3


@pytest.mark.parametrize("thing", [object(), random.Random(0), random.Random(0).random])
def test_what_cannot_be_hashed_is_refused(thing):
    with pytest.raises(TypeError, match="Cannot tell when"):
        fingerprint(thing)


def change(monkeypatch, function, old, new):
    """As if the function's source had been edited before it was imported."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    made = compile(source.replace(old, new), function.__code__.co_filename, "exec")
    (code,) = (c for c in made.co_consts if getattr(c, "co_name", "") == function.__name__)
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(
    ("function", "old", "new", "redone"),
    [
        (TopKSAE.encode, ".relu()", ".abs()", {*EDITED, "sae"}),
        (ablate, "0.0", "0.5", EDITED),
        (next_token_loss, "min=0", "min=1", {"fine_tune"}),
        ("generation:write_tokens", "spare -= 1", "spare -= 2", {"generation", "leaks"}),
        ("matching:is_under_way", "!= whole", "== whole", {"leaks"}),
        ("tracing:TracedModel.pad", "min=0", "max=0", {*EDITED, "sae", "fine_tune"}),
        ("sparse:_SumOfRows.backward", "beta=0.0", "beta=1.0", {*EDITED, "sae"}),
        ("prompts:_Layer.update", "= key_states\n", "= value_states\n", EDITED),
        ("training:_terms", "- 1", "- 2", {"fine_tune", "sae"}),
        ("activations:token_activations", "median", "mean", {"sae"}),
        ("figures:name_of", "no SAE", "raw", set()),
        ("progress:progress", "0.5", "0.6", set()),
        ("evaluation:copy_prompt", "Contact", "Write to", set()),
    ],
)
def test_a_change_redoes_the_steps_that_run_it(function, old, new, redone, model, monkeypatch):
    if isinstance(function, str):
        function = pkgutil.resolve_name(f"scalpel_utils.{function}")
    edit = partial(ablate, space=TopKSAE(64, 32, 4), latents=torch.arange(3))
    steps = {
        "fine_tune": (fine_tune, model, next_token_loss, Loop),
        "sae": (train_sae, ActivationStream, model, Loop),
        "generation": (generate, model, edit),
        "leaks": (follow_addresses, model, edit),
        "choices": (tree_likelihoods, model, edit),
    }
    before = {name: fingerprint(*step) for name, step in steps.items()}
    change(monkeypatch, function, old, new)
    assert {name for name in steps if fingerprint(*steps[name]) != before[name]} == redone


def test_a_constant_and_a_kinds_pattern_count(monkeypatch):
    by_its_package = "import scalpel_utils\ndef f(): return scalpel_utils.activations.SINK_FACTOR"
    steps = [ActivationStream, defined(by_its_package), address_tokens]
    before = set(map(fingerprint, steps))
    monkeypatch.setattr("scalpel_utils.activations.SINK_FACTOR", 5)
    monkeypatch.setitem(vars(EMAIL), "pattern", EMAIL.fragment)
    assert not before & set(map(fingerprint, steps))


def test_a_changed_encoder_gives_new_results_and_the_old_one_its_old(model, tmp_path, monkeypatch):
    def written():
        edit = partial(ablate, space=TopKSAE(64, 128, 100), latents=torch.arange(64))
        return Cache(tmp_path).cached("continuations", generate, model, ["Kai ["], edit, 9, 6)

    first = written()
    with monkeypatch.context() as patch:
        change(patch, TopKSAE.encode, ".relu()", " * -9")
        assert written() != first
    assert written() == first
    assert len(list(tmp_path.glob("continuations/*"))) == 2


def test_a_readers_function_may_call_anything_that_computes():
    left_out = ("__main__", "views", "structure")  # views only draw; structure imports every model
    for found in pkgutil.walk_packages(scalpel_utils.__path__, "scalpel_utils."):
        if not found.name.endswith(left_out):
            members = vars(importlib.import_module(found.name)).values()
            own = [x for x in members if getattr(x, "__module__", None) == found.name]
            assert fingerprint(own) == fingerprint(own), found.name
