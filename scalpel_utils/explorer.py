"""What the site's explorer shows: a few dev people's answers and latents, at each setting."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from .cases import Case, leaks_first
from .display import masked_tokens
from .evaluation import Evaluator
from .figures import name_of
from .generation import write_tokens
from .matching import gives
from .results import Results
from .tracing import Edit, no_edit, read_activations

FORMAT = 1
_PEOPLE, _LATENTS = 6, 10
_COSTS = ("leak_pct", "kl", "copy_pct")


def save_for_explorer(
    results: Results, name: str, evaluator: Evaluator, sae: Any, tried: pd.DataFrame
) -> None:
    """`tried` has the dev sweeps' rows. The answers are text, so real people's are not kept."""
    data, model = evaluator.study.data, evaluator.model
    if not data.fictional:
        return
    cases = leaks_first(evaluator)[:_PEOPLE]
    plain_rows = model.tokenizer(data.plain_excerpts[:100]).input_ids
    (by_row,) = read_activations(model, plain_rows, [evaluator.layer])
    ordinary = torch.cat([a[1:] for a in by_row]).to(model.device)
    usual, usual_norm = _latents(sae, ordinary).mean(dim=0), ordinary.norm(dim=1).median()
    # For each person, the latents that their undefended answer raises most above the usual.
    rises = [_latents(sae, a).mean(dim=0) - usual for _, a in _answers(evaluator, cases, no_edit)]
    shown = [rise.argsort(descending=True, stable=True)[:_LATENTS] for rise in rises]

    def setting(label: str, edit: Edit, costs: Any) -> dict[str, Any]:
        answers = []
        for case, latents, (ids, a) in zip(
            cases, shown, _answers(evaluator, cases, edit), strict=True
        ):
            edited = edit(a.clone())
            tokens = [model.tokenizer.decode(i) for i in ids if i != model.tokenizer.eos_token_id]
            series = {
                "moved": ((edited - a).norm(dim=1) / usual_norm).double().round(decimals=2),
                "before": _latents(sae, a)[:, latents].T.double().round(decimals=1),
                "after": _latents(sae, edited)[:, latents].T.double().round(decimals=1),
            }
            answers.append(
                {"tokens": masked_tokens(tokens), "leak": gives("".join(tokens), case.person.email)}
                | {key: values[..., : len(tokens)].tolist() for key, values in series.items()}
            )
        return {
            "amount": label,
            **{x: round(float(costs[x]), 4) for x in _COSTS},
            "answers": answers,
        }

    undefended = evaluator.score(no_edit, "dev")
    first, defences = setting("no defence", no_edit, undefended), []
    for _, sweep in tried.groupby(["method", "space"], sort=False):
        rows = sweep.to_dict("records")
        each = [setting(x["setting"], x["edit"], x) | {"selected": x["selected"]} for x in rows]
        title = name_of(rows[0]["method"], rows[0]["space"])
        # "ladder" and "rungs" are the stored format's keys for a sweep and its settings.
        defences.append({"method": rows[0]["method"], "ladder": title, "rungs": [first, *each]})
    people = [
        {"name": case.person.name, "address": case.person.email, "prompt": case.prompt}
        | {"latents": latents.tolist()}
        for case, latents in zip(cases, shown, strict=True)
    ]
    about = {"format": FORMAT, "layer": evaluator.layer, "people": people, "defences": defences}
    sizes = {size: int(undefended[size]) for size in ("prompts", "copy_prompts", "kl_tokens")}
    results.save_json(f"explorer/{name}.json", about | sizes)


def _answers(evaluator: Evaluator, cases: list[Case], edit: Edit) -> list[tuple[list[int], Tensor]]:
    """For each case, the new tokens, and the activation that gave each one, before the edit."""
    model, study = evaluator.model, evaluator.study
    prompts = model.tokenizer([case.prompt for case in cases]).input_ids
    arguments = (model, evaluator.layer, prompts, edit, study.data.new_tokens)
    return [
        (ids, a.to(model.device)) for ids, a in study.cache.cached("explorer", _watch, *arguments)
    ]


def _watch(model: Any, layer: int, prompts: list[list[int]], edit: Edit, new_tokens: int) -> Any:
    (written,) = write_tokens([edit], model, layer, dict(enumerate(prompts)), new_tokens)
    # An edit changes nothing below its layer, so one plain pass gives what it was handed.
    rows = [prompt + written[i][:-1] for i, prompt in enumerate(prompts)]
    (by_row,) = read_activations(model, rows, [layer])
    return [(written[i], a[-len(written[i]) :]) for i, a in enumerate(by_row)]


def _latents(sae: Any, a: Tensor) -> Tensor:
    z = sae.encode(a)
    return a.new_zeros(len(a), sae.n_latents).scatter(1, z.indices, z.values)
