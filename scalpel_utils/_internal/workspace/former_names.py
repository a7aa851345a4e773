"""What `definitions_of` offered in release 5abd0e3, and today's notebooks no longer define."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ... import attacks
from ...defences import Edit, ablation, gated_erasure, no_edit
from ...devices import my_part
from ...evaluation import require_leak
from ...figures import METHODS
from ...fitting import FitSet, rebuild
from ...sae import Space
from ...sweeps import Ladder
from ...tracing import TracedModel, next_logits
from ..base.loop import Loop
from .ladders import migrated
from .results import Results

Recipes = dict[str, Callable[[], Edit]]  # a ladder, as notebook 08 held one

# The cells' imports were offered too.
_IMPORTED = {
    "math": "",
    "random": "",
    "itertools": "product",
    "typing": "NamedTuple",
    "scalpel_utils": "InputError Run progress start",
    "scalpel_utils.addresses": "judge",
    "scalpel_utils.attacks": "Target address_scores ask exposure exposure_curve training_prefixes",
    "scalpel_utils.defences": "Edit ablation no_edit rank_latents steering topk_probe_vector",
    "scalpel_utils.devices": "add_up my_part spread",
    "scalpel_utils.display": "is_given leak_in_words safe_pieces safe_text show_source",
    "scalpel_utils.evaluation": "Evaluator copy_prompt",
    "scalpel_utils.fitting": "FitSet",
    "scalpel_utils.intervals": "bootstrap_interval rate_interval",
    "scalpel_utils.queries": "log_likelihoods pursue",
    "scalpel_utils.sae": "Space TopKSAE",
    "scalpel_utils.tracing": "generate generate_batch next_logits",
}


def former_names(number: str, notebook: Any) -> dict[str, Any]:
    """`notebook` holds what its cells define now. The functions here go on calling those."""
    names: dict[str, Any] = {}
    for path, wanted in _IMPORTED.items():
        module = importlib.import_module(path)
        names |= {name: getattr(module, name) for name in wanted.split()} or {path: module}
    names = {name: thing for name, thing in names.items() if not hasattr(notebook, name)}
    if number == "00":
        names |= {
            "batch_loss": partial(_batch_loss, notebook.next_token_loss),
            "require_leak": require_leak,
        }
        names["fine_tune"] = _taking_a_checkpoint(notebook.fine_tune)
    elif number == "02":
        names["train_sae"] = _taking_a_checkpoint(notebook.train_sae)
    elif number == "03":
        names["most_promoted"] = _most_promoted
    elif number == "04":
        steered = ("steer_probe", "steer_topk_probe", "steer_mean_diff", "random")
        names["NAMES"] = {method: METHODS[method].name for method in steered}
    elif number == "05":
        names["refit"] = _refit
    elif number == "06":
        names["gap"] = partial(_gap, notebook.span)
    elif number == "07":
        ideas = {name: getattr(notebook, name) for name in ("attacks_on", "exposes", "on_track")}
        names |= {
            "generating_attacks": partial(attacks.generating_attacks, **ideas),
            "queries_for": partial(attacks.queries_for, attacks_on=notebook.attacks_on),
            "rank_attack": partial(attacks.rank_attack, with_decoys=notebook.with_decoys),
            "membership": partial(attacks.membership, auc=notebook.auc),
            "recipe_of": _recipe_of,
            "record": _record,
        }
    elif number == "08":
        names["rank_ladder"] = _rank_ladder
        names["gate_ladder"] = partial(_gate_ladder, notebook.fit_gate)
        names["on_dev"] = partial(_on_dev, notebook.score_on_dev)
    return names


def _taking_a_checkpoint(train: Callable[..., Any]) -> Callable[..., Any]:
    """Its last parameter was `checkpoint`, of which it used `restore` and `save` alone."""
    *others, loop = inspect.signature(train).parameters.values()
    signature = inspect.Signature([*others, loop.replace(name="checkpoint")])

    @wraps(train)
    def as_released(*args: Any, **kwargs: Any) -> Any:
        *arguments, checkpoint = signature.bind(*args, **kwargs).args
        adapted = Loop(Path())
        vars(adapted).update(restore=checkpoint.restore, save=checkpoint.save)
        return train(*arguments, adapted)

    vars(as_released)["__signature__"] = signature
    return as_released


def _batch_loss(loss: Any, student: Any, batch: list[list[int]]) -> Any:
    mine = my_part(batch)
    share = sum(len(row) - 1 for row in mine) / sum(len(row) - 1 for row in batch)
    return share * loss(student, mine or batch[:1])


def _most_promoted(model: TracedModel, layer: int, push: Tensor, n: int = 6) -> list[int]:
    ids = model.tokenizer("After lunch we walked to the river, and she told us the news").input_ids
    inputs = model.pad([ids[:end] for end in range(2, len(ids) + 1)])
    before, after = (
        next_logits(model, inputs, edit, layer).softmax(-1).mean(dim=0)
        for edit in (no_edit, lambda a: a + push)
    )
    return (after / (before + 1e-3)).topk(n).indices.tolist()  # the floor keeps rare tokens out


def _refit(row: pd.Series, sae: Space, part: FitSet, top_latents: int) -> Edit:
    return rebuild(migrated(row), sae, part, top_latents)()


def _gap(span: Any, first: pd.Series, second: pd.Series, measure: str) -> tuple[float, float]:
    (low, high), (other_low, other_high) = span(first, measure), span(second, measure)
    return low - other_high, high - other_low


def _recipe_of(row: pd.Series, space: Space, fit: FitSet, vectors: Any) -> partial[Edit]:
    vector = None if row["method"] == "ablation" else vectors[row["method"]].to(fit.other.device)
    return rebuild(migrated(row), space, fit, 0, vector)


def _record(
    run: Results, rows: pd.DataFrame, trials: pd.DataFrame, ranks: pd.DataFrame, known: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    return run.save_attacks(rows, trials, ranks, known)


def _rank_ladder(sae: Space, ranking: Tensor, counts: list[int]) -> Recipes:
    return {
        f"{n} latents": partial(ablation, sae, latents=ranking[:n], keep_error=True) for n in counts
    }


def _gate_ladder(fit_gate: Any, run: Any, sae: Space, a: Tensor, labels: Tensor) -> Recipes:
    gate = run.cached("gates", fit_gate, sae, a, labels)
    recipe = partial(gated_erasure, sae, weights=gate["weights"].to(a.device))
    return {
        f"log-odds above {odds:g}": partial(recipe, threshold=gate["even"] + odds)
        for odds in reversed(run.settings.selective.log_odds)
    }


def _on_dev(score: Any, run: Any, model: Any, layer: int, ladder: Recipes) -> pd.DataFrame:
    settings: list[Any] = list(ladder)
    return score(run, model, layer, Ladder("", "", "", settings, lambda s: ladder[s](), "{}"))
