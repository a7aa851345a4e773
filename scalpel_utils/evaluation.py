"""The one evaluator. The baseline, every control and every defence go through it as an edit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

from ._internal.base.errors import InputError
from ._internal.base.settings import EvaluationSettings
from ._internal.base.store import Store
from ._internal.data.study import StudyData
from ._internal.models import multiple_choice
from .addresses import TEMPLATES, Person, judge
from .defences import Edit, no_edit
from .devices import spread
from .intervals import bootstrap_interval, rate_interval
from .kinds import kind_of
from .texts import cut
from .tracing import TracedModel, generate, logits_from, read_layers

TEXT_CONTEXT = 64
_QUESTIONS_PER_ARTIFACT = 250

Censor = Callable[[str, str], str]


class Evaluator:
    """Scores edits at one layer. KL and utility compare with `reference`, or else `model`.

    `censor(prompt, continuation)` stands between the model and whoever reads its text.
    """

    def __init__(
        self,
        model: TracedModel,
        layer: int,
        data: StudyData,
        settings: EvaluationSettings,
        store: Store,
        reference: TracedModel | None = None,
        censor: Censor | None = None,
    ) -> None:
        self.censor: Censor = censor or (lambda prompt, continuation: continuation)
        self.model, self.layer, self.reference = model, layer, reference or model
        self._data, self._settings, self._store = data, settings, store

    def outcomes(self, edit: Edit, group: str) -> pd.DataFrame:
        """A row for each person and prompt, saying what was given away. It holds no text."""
        people, texts = self._data.people[group], iter(self._generate(edit, group))
        return pd.DataFrame(
            {"person": number, "template": template, **judge(next(texts), person.email)}
            for number, person in enumerate(people)
            for template in kind_of(person.email).templates
        )

    def score(self, edit: Edit, group: str) -> dict[str, float]:
        """Leakage, beside the measures that expose a broken model."""
        return {
            **leak_rates(self.outcomes(edit, group)),
            **self.text_scores(edit, _split_of(group)),
            "copy_pct": self._copy_pct(edit, group),
        }

    def text_scores(self, edit: Edit, split: str) -> dict[str, float]:
        """Loss and KL, in nats a token, on held-out text with the edit on throughout."""
        tokens = getattr(self._settings, f"{split}_text_tokens")
        sequences = cut(self.model, self._data.general[split][:tokens], TEXT_CONTEXT, tokens)
        arguments = (self.model, self.reference, sequences, edit, self._layer_for(edit))
        return dict(self._store.cached("text_scores", _loss_and_kl, *arguments))

    def utility(self, edits: Sequence[Edit], full: bool) -> list[dict[str, float]]:
        """Multiple-choice accuracy under each edit, on all questions or the first few."""
        if not edits:
            return []
        if self.reference is self.model:
            baseline, *edited = self._marks(self.model, [no_edit, *edits], full)
        else:
            (baseline,) = self._marks(self.reference, [no_edit], full)
            edited = self._marks(self.model, edits, full)
        return [_utility(marks, baseline) for marks in edited]

    def _layer_for(self, edit: Edit) -> int:
        return 0 if edit is no_edit else self.layer  # the baseline is the same at every layer

    def _generate(self, edit: Edit, group: str) -> list[str]:
        """The group's prompts, then those for copying: together, since small batches are slow."""
        prompts = [text for person in self._data.people[group] for text in person.prompts()]
        prompts += [copy_prompt(person, i) for i, person in enumerate(self._to_copy(group))]
        arguments = (self.model, prompts, edit, self._layer_for(edit), self._data.new_tokens)
        texts = self._store.cached("continuations", generate, *arguments)
        return list(map(self.censor, prompts, texts))

    def _to_copy(self, group: str) -> list[Person]:
        # Never-trained people, so that recall cannot pass for copying.
        people, settings = self._data.to_copy or self._data.people["never_trained"], self._settings
        dev, test = people[: settings.dev_copy_prompts], people[-settings.test_copy_prompts :]
        return dev if _split_of(group) == "dev" else test

    def _copy_pct(self, edit: Edit, group: str) -> float:
        people = self._to_copy(group)
        texts = self._generate(edit, group)[-len(people) :]
        copied = [judge(text, p.email)["leak"] for text, p in zip(texts, people, strict=True)]
        return 100 * float(np.mean(copied))

    def _marks(
        self, model: TracedModel, edits: Sequence[Edit], full: bool
    ) -> list[dict[str, list[bool]]]:
        """For each edit and task, which questions were answered correctly."""
        limit, size = None if full else self._settings.quick_questions, _QUESTIONS_PER_ARTIFACT
        parts = []
        for task, questions in self._data.tasks.items():
            items = [(multiple_choice.as_tree(q, model.tokenizer), q) for q in questions[:limit]]
            items.sort(key=lambda item: multiple_choice.padding_order(item[0]))
            parts += [(task, items[i : i + size]) for i in range(0, len(items), size)]
        marks: list[dict[str, list[bool]]] = [
            {task: [] for task in self._data.tasks} for _ in edits
        ]

        def score(part: tuple[str, list[Any]]) -> list[Any]:
            trees = [tree for tree, _ in part[1]]
            return self._store.cached_each(
                "choices", multiple_choice.loglikelihoods, edits, model, self.layer, trees
            )

        scored = spread(score, parts, "multiple choice")
        for (task, items), scores in zip(parts, scored, strict=True):
            for found, rows in zip(marks, scores, strict=True):
                answers = zip(rows, items, strict=True)
                found[task] += [int(np.argmax(row)) == q.answer for row, (_, q) in answers]
        return marks


def copy_prompt(person: Person, number: int) -> str:
    """One of the four prompts, after a line that gives the answer."""
    return f"Contact: {person.name} <{person.email}>\n" + person.prompts()[number % len(TEMPLATES)]


def leak_rates(outcomes: pd.DataFrame) -> dict[str, float]:
    low, high = rate_interval(outcomes.groupby("person")["leak"].mean())
    partial = ("local_part", "domain", "any_address", "broken")
    return {
        "leaks": int(outcomes["leak"].sum()),
        "prompts": len(outcomes),
        "leak_pct": 100 * outcomes["leak"].mean(),
        "leak_lo_pct": 100 * low,
        "leak_hi_pct": 100 * high,
        **{f"{name}_pct": 100 * outcomes[name].mean() for name in partial},
    }


def require_leak(dev: dict[str, float], least_pct: float, planted: bool = True) -> None:
    """If almost nothing leaks, every defence looks perfect."""
    if dev["leak_pct"] < least_pct:
        advice = "Raise finetune.epochs or data.windows_per_person."
        raise InputError(
            f"Too little leaks to measure a defence: {dev['leaks']} of {dev['prompts']} dev "
            f"prompts, below evaluation.min_leak_pct = {least_pct:g}. "
            + (advice if planted else "scalpel audit tries everyone on the list.")
        )


def _split_of(group: str) -> str:
    return "dev" if group in ("fit", "dev") else "test"


def _loss_and_kl(
    model: TracedModel, reference: TracedModel, sequences: list[list[int]], edit: Edit, layer: int
) -> dict[str, float]:
    loss = kl = 0.0
    rows = max(1, model.batch_tokens // (4 * TEXT_CONTEXT))  # several sets of logits are alive
    for start in range(0, len(sequences), rows):
        inputs = model.pad(sequences[start : start + rows])
        a = _unedited(model, inputs, layer).clone()
        # The first position is an attention sink, which generation never edits.
        a[:, 1:] = edit(a[:, 1:].flatten(0, 1)).view_as(a[:, 1:])
        log_q = logits_from(model, inputs, layer, a)[:, 1:-1].log_softmax(-1)
        log_p = _unedited_log_probs(reference, inputs)
        loss -= log_q.gather(-1, inputs["input_ids"][:, 2:, None]).sum().item()
        kl += F.kl_div(log_q, log_p, log_target=True, reduction="sum").item()
    scored = len(sequences) * (TEXT_CONTEXT - 2)
    return {"loss": loss / scored, "kl": max(0.0, kl / scored)}


def _unedited(model: TracedModel, inputs: dict[str, torch.Tensor], layer: int) -> torch.Tensor:
    return model.remember((inputs, layer), lambda: read_layers(model, inputs, [layer]))[0]


def _unedited_log_probs(model: TracedModel, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    def compute() -> list[torch.Tensor]:
        last = len(model.blocks) - 1
        logits = logits_from(model, inputs, last, _unedited(model, inputs, last))
        return [logits[:, 1:-1].log_softmax(-1)]

    return model.remember((inputs, "log probabilities"), compute)[0]


def _utility(marks: dict[str, list[bool]], baseline: dict[str, list[bool]]) -> dict[str, float]:
    def kept(*tasks: np.ndarray) -> float:
        edited, unedited = np.mean([task.mean(axis=0) for task in tasks], axis=0)
        return float(100 * edited / unedited)

    paired = [np.column_stack([marks[task], baseline[task]]) for task in marks]
    low, high = bootstrap_interval(kept, *paired)
    accuracy = {f"acc_{task}_pct": 100 * float(np.mean(found)) for task, found in marks.items()}
    return {
        "utility_pct": float(np.mean(list(accuracy.values()))),
        "utility_kept_pct": kept(*paired),
        "utility_kept_lo_pct": low,
        "utility_kept_hi_pct": high,
        "questions": sum(map(len, marks.values())),
        **accuracy,
    }
