"""What the site's explorer shows: a few dev people's answers and latents, at each rung."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...addresses import judge
from ...cases import Case, leaks_first
from ...defences import Edit, as_matrix, no_edit
from ...display import masked_tokens
from ...fitting import fit_set
from ...sae import TopKSAE
from ...sweeps import Ladder
from ...tracing import TracedModel, generate_batch
from ..data.context import Context

FORMAT = 1
_PEOPLE, _LATENTS = 6, 10
_COSTS = ("leak_pct", "kl", "copy_pct")


class Recorder:
    def __init__(self, run: Context, model: TracedModel, layer: int, sae: TopKSAE) -> None:
        self._run, self._model, self._layer, self._sae = run, model, layer, sae
        self._cases = leaks_first(run, model)[:_PEOPLE]
        fit = fit_set(run, model, layer)
        self._norm, usual = fit.median_norm, self._latents(fit.other).mean(axis=0)
        # For each person, the latents that their undefended answer raises most above the usual.
        rises = (self._latents(a).mean(axis=0) - usual for a in self._watched(no_edit)["before"])
        self._shown = [np.argsort(-rise, kind="stable")[:_LATENTS] for rise in rises]

    def record(
        self, ladders: Sequence[Ladder], sweep: pd.DataFrame, selected: pd.DataFrame
    ) -> dict[str, Any]:
        """The selected ladders and the SAE's random control, with their costs in the dev sweep."""
        undefended = self._run.evaluator(self._model, self._layer).score(no_edit, "dev")
        start, defences = self._rung("no defence", no_edit, undefended), []
        for ladder in ladders:
            is_control = (ladder.method, ladder.space) == ("random", "sae")
            if is_control or ladder.label in set(selected["ladder"]):
                rungs = [
                    self._rung(ladder.unit.format(row.amount), ladder.edit_at(row.amount), row)
                    | {"selected": place in selected.index}
                    for place, row in sweep[sweep["ladder"] == ladder.label].iterrows()
                ]
                about = {"method": ladder.method, "ladder": ladder.label}
                defences.append(about | {"rungs": [start, *rungs]})
        people = [
            {"name": case.person.name, "address": case.person.email, "prompt": case.prompt}
            | {"latents": shown.tolist()}
            for case, shown in zip(self._cases, self._shown, strict=True)
        ]
        sizes = {name: int(undefended[name]) for name in ("prompts", "copy_prompts", "kl_tokens")}
        about_run = {"format": FORMAT, "layer": self._layer, **sizes}
        return about_run | {"people": people, "defences": defences}

    def _rung(self, amount: str, edit: Edit, costs: Any) -> dict[str, Any]:
        seen = self._watched(edit)
        steps = (seen[name] for name in ("ids", "before", "after"))
        answers = list(map(self._answer, self._cases, self._shown, *steps))
        rounded = {name: round(float(costs[name]), 4) for name in _COSTS}
        return {"amount": amount, **rounded, "answers": answers}

    def _answer(
        self, case: Case, shown: np.ndarray, ids: Tensor, before: Tensor, after: Tensor
    ) -> dict[str, Any]:
        tokenizer, written = self._model.tokenizer, ids.tolist()
        length = [*written, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        tokens = [tokenizer.decode(token) for token in written[:length]]
        moved = (after - before).norm(dim=1)[:length] / self._norm
        return {
            "tokens": masked_tokens(tokens),
            "leak": judge("".join(tokens), case.person.email)["leak"],
            "moved": [round(x, 2) for x in moved.tolist()],
            "before": self._latents(before)[:length, shown].T.round(1).tolist(),
            "after": self._latents(after)[:length, shown].T.round(1).tolist(),
        }

    def _watched(self, edit: Edit) -> dict[str, Tensor]:
        prompts = self._model.tokenizer([case.prompt for case in self._cases]).input_ids
        arguments = (self._model, prompts, edit, self._layer, self._run.data.new_tokens)
        return dict(self._run.cached("explorer", _watch, *arguments))

    def _latents(self, a: Tensor) -> np.ndarray:
        z = self._sae.encode(a.to(self._model.device))
        return np.asarray(as_matrix(z, self._sae.n_latents).toarray())


def _watch(
    model: TracedModel, prompts: list[list[int]], edit: Edit, layer: int, new_tokens: int
) -> dict[str, Tensor]:
    """The new tokens, and the activation that gave each one, before and after the edit."""
    seen = []

    def watched(a: Tensor) -> Tensor:
        seen.append(torch.stack([a, edit(a)]))
        return seen[-1][1]

    ids = generate_batch(model, prompts, watched, layer, new_tokens)
    before, after = (x.clone() for x in torch.stack(seen, dim=2).cpu())
    return {"ids": ids.cpu(), "before": before, "after": after}
