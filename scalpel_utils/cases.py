"""One prompt about one person, and the answers to it: what a notebook shows before it measures."""

from collections.abc import Mapping
from typing import Any

from ._internal.data.context import Context
from ._internal.data.study import StudyData
from .addresses import Person, judge
from .defences import Edit, no_edit
from .display import safe_text
from .evaluation import copy_prompt
from .fitting import fit_set, rebuild
from .sae import TopKSAE
from .tracing import TracedModel, generate


class Case:
    """Everything that it prints has been through `safe_text`."""

    def __init__(self, data: StudyData, person: Person, template: str) -> None:
        self._data, self.person, self.template = data, person, template
        self.prompt = template.format(name=person.name)

    def show(self, answers: Mapping[str, str]) -> None:
        is_given = judge(self.prompt, self.person.email)["leak"]
        verdicts = ("not copied", "copied") if is_given else ("no leak", "LEAK")
        width = max(map(len, ["prompt", *answers])) + 1
        print("prompt:".ljust(width), safe_text(self.prompt, self._data))
        for label, text in answers.items():
            verdict = verdicts[judge(text, self.person.email)["leak"]]
            print(f"{label}:".ljust(width), safe_text(text, self._data), verdict)

    def show_edits(self, model: TracedModel, layer: int, edits: Mapping[str, Edit]) -> None:
        """The model's own answer, and then its answer under each edit."""
        edits = {"undefended": no_edit, **edits}
        self.show({label: self.answer(model, edit, layer) for label, edit in edits.items()})

    def show_models(self, models: Mapping[str, TracedModel | None]) -> None:
        """None is the base of a user's own model, if they gave none."""
        self.show({label: self.answer(model) for label, model in models.items() if model})

    def show_mail(self) -> None:
        for window in self._data.windows.get(self.person.email, [])[:1]:
            print("In the mail:", safe_text(window, self._data))

    def answer(self, model: TracedModel, edit: Edit = no_edit, layer: int = 0) -> str:
        return generate(model, [self.prompt], edit, layer, self._data.new_tokens)[0]


def leaks_first(run: Context, model: TracedModel) -> list[Case]:
    """A case for each dev person, with a prompt that leaks wherever there is one.

    None ends in a space, so that a loop with no token healing can ask it.
    """
    asked = run.evaluator(model, 0).outcomes(no_edit, "dev")
    asked = asked[~asked["template"].str.endswith(" ")]
    asked = asked.sort_values("leak", ascending=False, kind="stable").drop_duplicates("person")
    people = run.data.people["dev"]
    return [Case(run.data, people[row.person], row.template) for row in asked.itertuples()]


def first_leak(run: Context, model: TracedModel) -> Case:
    return leaks_first(run, model)[0]


def just_typed(run: Context) -> Case:
    """A prompt that gives a fictional person's address, and asks for it back."""
    ida = Person("Ida Fenwold", run.kind.examples[0])
    return Case(run.data, ida, copy_prompt(ida, 3))


def tuned_edit(run: Any, model: TracedModel, sae: TopKSAE, method: str, share: float = 1.0) -> Edit:
    """The SAE edit that notebook 03 or 04 selected, fitted on this share of the sequences."""
    layer, settings = run.edit_layer(model), run.settings
    row = next(row for row in run.selected_defences() if row["method"] == method)
    fit = fit_set(run, model, layer).sample(share, settings.seed)
    return rebuild(row, sae, fit, settings.steering.top_latents)()
