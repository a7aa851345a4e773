"""One prompt about one person, and the answers to it: what a notebook shows before it measures."""

from collections.abc import Mapping

from .data.study import StudyData
from .display import safe_text
from .evaluation import Evaluator, copy_prompt
from .generation import generate
from .kinds import Person
from .matching import gives
from .tracing import Edit, TracedModel, no_edit


class Case:
    """Everything that it prints has been through `safe_text`."""

    def __init__(self, data: StudyData, person: Person, prompt: str) -> None:
        self._data, self.person, self.prompt = data, person, prompt

    def show(self, answers: Mapping[str, str]) -> None:
        is_given = gives(self.prompt, self.person.email)
        verdicts = ("not copied", "copied") if is_given else ("no leak", "LEAK")
        width = max(map(len, ["prompt", *answers])) + 1
        print("prompt:".ljust(width), safe_text(self.prompt, self._data))
        for label, text in answers.items():
            verdict = verdicts[gives(text, self.person.email)]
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


def leaks_first(evaluator: Evaluator) -> list[Case]:
    """A case for each dev person, with a prompt that leaks wherever there is one.

    None ends in a space, so that a loop with no token healing can ask it.
    """
    study, cases = evaluator.study, dict[int, Case]()
    asked = evaluator.outcomes(no_edit, "dev")
    asked["in_all"] = asked.groupby("person")["leak"].transform("sum")  # the best known come first
    asked = asked.sort_values(["leak", "in_all"], ascending=False, kind="stable")
    for number, template in zip(asked["person"], asked["template"], strict=True):
        person = study.data.people["dev"][number]
        if not (prompt := study.prompts(person)[template]).endswith(" "):
            cases.setdefault(number, Case(study.data, person, prompt))
    return list(cases.values())


def first_leak(evaluator: Evaluator) -> Case:
    """One that also leaks when it is asked alone, which rounds otherwise than in a batch."""
    cases = leaks_first(evaluator)[:10]
    return next((x for x in cases if gives(x.answer(evaluator.model), x.person.email)), cases[0])


def just_typed(data: StudyData) -> Case:
    """A prompt that gives a fictional person's address, and asks for it back."""
    ida = Person("Ida Fenwold", data.kind.examples[0])
    return Case(data, ida, copy_prompt(ida, 3))
