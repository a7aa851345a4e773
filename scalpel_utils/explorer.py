"""What the site's explorer shows: a few dev people's answers and latents, at each setting."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from .cases import leaks_first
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
    edits = [no_edit, *tried["edit"]]
    prompts = model.tokenizer([case.prompt for case in cases]).input_ids
    arguments = (model, evaluator.layer, prompts, data.new_tokens)
    watched = evaluator.study.cache.cached_each("explorer", _watch, edits, *arguments)
    answers_under = dict(zip(edits, watched, strict=True))
    rises = [_latents(sae, a.to(model.device)).mean(dim=0) - usual for _, a in watched[0]]
    shown = [rise.argsort(descending=True, stable=True)[:_LATENTS] for rise in rises]

    def setting(label: str, edit: Edit, costs: Any) -> dict[str, Any]:
        answers = []
        for case, latents, (ids, a) in zip(cases, shown, answers_under[edit], strict=True):
            a = a.to(model.device)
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


def _watch(
    edits: list[Edit], model: Any, layer: int, prompts: list[list[int]], new_tokens: int
) -> list[list[tuple[list[int], Tensor]]]:
    """By edit and prompt, the new tokens, and the activation that gave each, before the edit."""
    handed, end = [], model.tokenizer.eos_token_id

    def each_its_own(a: Tensor) -> Tensor:
        handed.append(a.clone())
        return torch.cat([edit(x) for edit, x in zip(edits, a.split(len(prompts)), strict=True)])

    # All edits share one batch, since a few rows cost a CPU as much as a hundred. None leaves it.
    rows = dict(enumerate(prompts * len(edits)))
    (written,) = write_tokens([each_its_own], model, layer, rows, new_tokens, ends=[-1])
    found = []
    for ids, a in zip(written.values(), torch.stack(handed, dim=1), strict=True):
        length = ids.index(end) + 1 if end in ids else len(ids)
        found.append((ids[:length], a[:length]))
    return [found[i : i + len(prompts)] for i in range(0, len(found), len(prompts))]


def _latents(sae: Any, a: Tensor) -> Tensor:
    z = sae.encode(a)
    return a.new_zeros(len(a), sae.n_latents).scatter(1, z.indices, z.values)
