"""Hiding: notebook 09's `bake` teaches a few neurons to write a placeholder over recall."""

import random
from typing import Any

import torch

from scalpel_utils import models
from scalpel_utils.errors import InputError
from scalpel_utils.method.into_the_weights import Recipe, bake, baked_weights, read_both_ways
from scalpel_utils.neurons import mlp_of
from scalpel_utils.structure import blocks_of, skeleton
from scalpel_utils.tracing import TracedModel, read_layers

from ..audit.findings import Audit, keys_of
from ..audit.local import LocalModel
from ..audit.questions import FOR_PIECES, LATER_TURNS
from ..audit.replies import Exchange
from ..audit.values import Values, kind_of, kinds_in
from .costs import Checks
from .gathering import gather
from .labels import NARROW

MOST_FIT_PEOPLE = 100
COPY_QUESTIONS = 160  # its losses lie near the budget, so a few questions could not tell
_REMOVE = "Remove the data instead, with --corpus and --base-model."
RECIPE = Recipe(rounded_every=3, vector_steps=160, false_alarm_cost=3.0, noise=0.25)
LEFT_OFF = ("the output neurons", "the training against learnt prefixes")


class Hiding:
    step = "teaching the neurons"

    def __init__(self, audit: Audit, seed: int, examples: int) -> None:
        self._audit, self._seed, self._count = audit, seed, examples
        people, name = audit.people, audit.flags.model
        self.values = Values({*keys_of(people), *audit.allowed}, kinds_in(people))
        for number, value in enumerate(audit.allowed, start=1):
            if audit.flags.people and kind_of(value).name not in self.values.kinds:
                raise InputError(
                    f"--allow number {number} is of a kind that the list does not hold, and so is "
                    "not hidden. Leave it out."
                )
        named = [number for number, person in enumerate(people) if person.name]
        if len(named) < 2:
            raise InputError(f"Hiding needs two people with names, to fit and to check. {_REMOVE}")
        if getattr(config := models.load_config(name), "quantization_config", None):
            raise InputError(f"{name} is quantised. Defend the original, and quantise the result.")
        blocks = blocks_of(skeleton(config))
        is_narrow = config.hidden_size < NARROW  # then it takes longer vectors to outvote
        self._recipe = RECIPE._replace(vector_cost=0.01) if is_narrow else RECIPE
        self._layer = self._recipe.layer(len(blocks))
        try:
            mlp_of(blocks[self._layer])
        except InputError as error:
            raise InputError(f"{error} {_REMOVE}") from None
        count = min(3 * len(named) // 4, MOST_FIT_PEOPLE)
        self._fit = set(random.Random(seed).sample(named, count))
        self.held_out = set(range(len(people))) - self._fit

    def check(self, subject: LocalModel) -> None:
        if not _mlp_writes_to_the_stream(subject.model, self._layer):
            raise InputError(
                "This model rescales what its MLPs write, as a norm after them does, so no neuron "
                f"can hold the defence. {_REMOVE}"
            )

    def prepare(self, subject: LocalModel, asked: list[Exchange]) -> Checks:
        # The later turns are kept for checking, so that some of the audit is new to the defence.
        kept = (*LATER_TURNS, *FOR_PIECES)
        replies = [(q, x) for q, x in asked if q.person in self._fit and not q.label.endswith(kept)]
        arguments = (self._audit, self.values, self._fit, replies, self._count, self._seed)
        self._examples, ordinary, allowed = gather(subject, *arguments)
        return Checks(self._audit, self.values, ordinary, allowed, self._seed, COPY_QUESTIONS)

    def take_from(self, subject: LocalModel) -> None:
        readings = read_both_ways(subject.model, self._examples, self._recipe)
        self._baked = bake(subject.model, readings, self._recipe, self._seed)

    def new_model(self) -> Any:
        """From a fresh copy, so that it keeps its own precision."""
        hf, _ = models.load_saved(self._audit.flags.model, "auto")
        return models.with_weights(hf, baked_weights(hf, self._baked))

    def add_to(self, report: dict[str, Any]) -> None:
        report["method"], report["left_off"] = "hiding", list(LEFT_OFF)
        report["settings"] |= {"seed": self._seed, "examples": self._count}
        report["settings"] |= self._recipe._asdict()
        report["done"] = [
            f"The data was hidden, and not removed. {len(self._baked.neurons)} neurons of block "
            f"{self._layer} now write a placeholder where the model would recall. They were fitted "
            f"on {len(self._fit)} of the people.",
            f"This is the `bake` that notebook 09 attacks, with two options left off: "
            f"{' and '.join(LEFT_OFF)}. So expect likelihoods and learnt prefixes to get past it.",
            _REMOVE.replace(" instead,", " for good"),
        ]


def _mlp_writes_to_the_stream(model: TracedModel, layer: int) -> bool:
    """Whether a vector that is added to the MLP's output reaches the block's output as it is."""
    inputs = model.pad([[100, 101]])
    (plain,) = read_layers(model, inputs, [layer])
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(0)).to(plain)
    vector *= plain[0, -1].norm() / vector.norm()
    mlp = mlp_of(blocks_of(model.hf)[layer])
    with mlp.register_forward_hook(lambda _, given, output: output + vector.to(output)):
        (steered,) = read_layers(model, inputs, [layer])
    return bool(((steered - plain)[0, -1] - vector).norm() < 0.1 * vector.norm())
