"""What a notebook starts from: its settings, its folders, and the work of earlier notebooks."""

import gc
import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError

from . import catch_up, devices, migration, models, preparation, tiny, training
from .artifacts import Artifacts, content_digest
from .cache import Cache
from .data.study import TRAINED_GROUPS, Study, StudyData
from .devices import PROCESSES
from .errors import InputError
from .evaluation import Evaluator
from .files import write_text
from .folders import artifacts_folder, results_folder
from .prepared import Prepared
from .progress import UNDER_RUNNER
from .records import Identity, open_profile
from .results import STAGING, Results
from .tracing import TracedModel
from .training import Weights

Folder = str | Path | None
Origin = Literal["base", "leaky"]

# The profile's sections that each named file depends on, besides what it is made from.
_SECTIONS = {
    "data": ["seed", "kind", "data"],
    "leaky_model": ["seed", "kind", "data", "finetune", "mail"],
    "probe_data": ["probe"],
    "best_layer": ["probe"],
    "sae": ["sae"],
}


def start(
    profile: str = "demo",
    data_dir: Folder = None,
    out_dir: Folder = None,
    artifacts_dir: Folder = None,
    notebook: str | None = None,
) -> "Run":
    """Open a profile. Gradients are switched off; training loops switch them on.

    With a notebook's number, it stops at once if any of the work that this one reads is missing.
    """
    torch.set_grad_enabled(False)
    run = Run(str(profile), data_dir, out_dir, artifacts_dir)
    if notebook and UNDER_RUNNER not in os.environ:  # the command has looked already
        run._require_earlier_work(notebook)
    return run


class Run:
    def __init__(
        self, profile: str, data_dir: Folder, out_dir: Folder, artifacts_dir: Folder
    ) -> None:
        self.settings = open_profile(profile, (), artifacts_dir)
        self.device, self.dtype = devices.choose(self.settings.model)
        PROCESSES.join(self.device)
        self._identity = Identity(profile, self.settings)
        self._artifacts = Artifacts(artifacts_folder(artifacts_dir) / self._identity.name)
        self._cache = Cache(self._artifacts.folder / "cache")
        self._prepared = Prepared(self.settings, self._artifacts)
        self._data_dir, self._out_dir = Path(data_dir).expanduser() if data_dir else None, out_dir
        flags = {"--data": data_dir, "--out": out_dir, "--artifacts": artifacts_dir}
        self._advice = partial(catch_up.advice, profile=profile, folders=flags)
        self._command = partial(catch_up.command, profile=profile, folders=flags)

    def __repr__(self) -> str:
        machine = devices.in_words(self.device, self.dtype)
        return f"Profile {self._identity.name}: {self.settings.model.name} in {machine}"

    @cached_property
    def results(self) -> Results:
        """The runner's results are kept apart until the notebook ends, and a reader's for good."""
        identity = self._identity
        if STAGING in os.environ:
            earlier = results_folder(identity.name, self._out_dir)
            return Results(Path(os.environ[STAGING]), earlier, self._advice)
        folder = identity.folder(self._out_dir, suffix="-by-hand")
        identity.claim(folder)
        print(f"Tables and figures go to {folder}")
        earlier_run = None if self._out_dir else identity.folder()
        return Results(folder, earlier_run, self._advice, self._prepared)

    # Finished steps, and the named files that notebooks hand on

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, reused if the same code has run on the same arguments."""
        return self._cache.cached(name, function, *args)

    def trained(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Like `cached`, and passes a `Loop` last, so that killed training resumes."""
        return training.trained(self._cache, name, function, *args)

    def save(self, name: str, value: Any, source: Any) -> None:
        """Leave a value to later notebooks. `source` is the model or the data that it came from."""
        self._prepared.keep_what_was_lent()
        self._artifacts.save(name, value, self._made_with(name, source))

    def load(self, name: str, source: Any, made_by: str | None = None) -> Any:
        """What notebook `made_by` saved. With no notebook named, what is missing is None."""
        made_with = self._made_with(name, source)
        value = self._artifacts.load(name, made_with)
        if value is None:
            folder = self._artifacts.folder
            value = migration.stored_value(folder, name, self.settings.flat(), source)
            if value is not None:
                self._artifacts.save(name, value, made_with)
        value = self._prepared.value(name, made_with, own=value)
        if value is None and made_by:
            mismatch = self._artifacts.nearest_mismatch(name, made_with)
            raise InputError(
                f"There is no {name} for these settings.{mismatch} {self._advice(made_by)}"
            )
        return value

    def _require_earlier_work(self, notebook: str) -> None:
        self._prepared.fits &= notebook <= "06"  # later ones add to tables that it does not hold
        if makers := catch_up.lacking(notebook, catch_up.finder(self, notebook)):
            self._prepared.fits = False  # since the command uses none of it
            first = catch_up.with_earlier(notebook, catch_up.finder(self, notebook))[:-1]
            raise InputError(f"{catch_up.in_words(notebook, makers)} {self._command(first)}")

    def _made_with(self, name: str, source: Any) -> dict[str, Any]:
        settings, stem = self.settings, name.partition("_layer_")[0]
        found = settings.flat(*_SECTIONS[stem]) if stem in _SECTIONS else {}
        found["model.name"] = settings.model.name
        if stem == "sae":
            found["given.sae"] = settings.given.sae
        if isinstance(source, TracedModel):
            del found["model.name"]  # its weights say more, and stay the same if its folder moves
            found["the model's weights"] = source.made_of or source.cache_key
        elif isinstance(source, StudyData):
            found["the training text"] = content_digest([source.windows, source.training_mail])
        elif name == "data" and settings.given.people:
            given = settings.given.model_dump(include={"people", "corpus", "never_trained"})
            found |= {f"given.{key}": path for key, path in given.items()} | self._identity.inputs
        return found

    # Data

    def prepare_data(self, base: TracedModel | None) -> StudyData:
        """Gather the text, split the people, and leave the result to later notebooks."""
        model = base if base and not self.settings.given.people else self.leaky_model()
        if base and base.tokenizer.get_vocab() != model.tokenizer.get_vocab():
            raise InputError("The base model has another vocabulary than your model.")
        all_artifacts = self._artifacts.folder.parent
        folder = preparation.local_data(self.settings, self._data_dir, all_artifacts)
        if not (self._prepared.fits and self.load("data", None)):
            data = preparation.study_data(self.settings, self._cache, folder, model)
            self.save("data", data, None)
        vars(self).pop("study", None)
        return self.data

    @cached_property
    def study(self) -> Study:
        data = TypeAdapter(StudyData).validate_python(self.load("data", None, made_by="00"))
        most = self.settings.shortcuts.most_questions or None
        data = replace(data, tasks={task: asked[:most] for task, asked in data.tasks.items()})
        return Study(self.settings, data, self._cache, self._data_dir)

    @property
    def data(self) -> StudyData:
        return self.study.data

    def evaluator(self, model: TracedModel, layer: int, **options: Any) -> Evaluator:
        return Evaluator(self.study, model, layer, **options)

    # Models

    def base_model(self, *changes: Weights) -> TracedModel | None:
        """The model before its fine-tune. None if that is a user's, and they gave no base."""
        return self._traced("base", changes) if self._name_of("base") else None

    def leaky_model(self, *changes: Weights) -> TracedModel:
        """A fresh copy of the fine-tuned model, after each of these weights or adapters in turn."""
        return self._traced("leaky", changes)

    def write_model(self, folder: Folder, origin: Origin, *changes: Weights) -> None:
        """That model and its tokenizer, as `transformers` saves them."""
        for part in self._plain(origin, changes)[:2]:
            part.save_pretrained(folder)

    def save_leaky_model(self, weights: Weights) -> None:
        """For later notebooks, and with its people as ordinary files, for `scalpel audit`."""
        # Adapters are kept in 16 bits, which makes demo's small enough to commit.
        weights = {name: w.half() if "lora_" in name else w for name, w in weights.items()}
        self.save("leaky_model", weights, self.data)
        stamp = content_digest([self.settings.model.name, weights, str(self.dtype)])
        for number in count(1):  # another model's files stay, for the defences that were fit to it
            suffix = f"-{number}" if number > 1 else ""
            folder = self._artifacts.folder / f"model{suffix}"
            marker = folder.with_suffix(".stamp")
            if not marker.is_file() or marker.read_text(encoding="utf-8") == stamp:
                break
        if suffix:
            print(f"This model is {folder.name} among the artifacts, with people{suffix}.jsonl.")
        if not PROCESSES.is_first or (marker.is_file() and (folder / "config.json").is_file()):
            return
        lists = {"people": TRAINED_GROUPS, "never_trained": ["never_trained"]}
        try:
            for name, groups in lists.items():
                lines = [json.dumps(vars(p)) + "\n" for g in groups for p in self.data.people[g]]
                write_text(folder.with_name(f"{name}{suffix}.jsonl"), "".join(lines))
            self.write_model(folder, "leaky")
            write_text(marker, stamp)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write to {folder}: {error}. Finished work is kept.") from None

    def edit_layer(self, model: TracedModel) -> int:
        layer = self.settings.layer
        return int(self.load("best_layer", model, made_by="01")) if layer == "best" else layer

    def sae(self, model: TracedModel, layer: int) -> Any:
        """The SAE that notebook 02 trained on these very weights, at this layer."""
        from .method.train_sae import sae_with  # here, so that it is the cells as last exported

        weights = self.load(f"sae_layer_{layer}", model, made_by="02")
        try:
            return sae_with(weights, self.settings.sae.k).to(self.device)
        except RuntimeError:
            advice = self._advice("02")
            raise InputError(f"The stored SAE does not fit the cells' TopKSAE. {advice}") from None

    def _name_of(self, origin: Origin) -> str:
        name, given = self.settings.model.name, self.settings.given
        if origin == "base" and given.people:
            return given.base_model or models.adapter_base(name) or ""
        return name

    def _plain(self, origin: Origin, changes: tuple[Weights, ...]) -> tuple[Any, Any, str]:
        """The model, its tokenizer, and a digest of its parts that no precision changes."""
        name = self._name_of(origin)
        if origin == "leaky" and not self.settings.given.people:
            changes = (self.load("leaky_model", self.data, made_by="00"), *changes)
        is_tiny = name.startswith(tiny.PREFIX)
        model, tokenizer = self._tiny(name) if is_tiny else models.load_saved(name, self.dtype)
        models.check_fits(self.settings, model.config)
        parts = [content_digest(weight.bfloat16()) for weight in model.parameters()]
        made_of = content_digest([parts, sorted(tokenizer.get_vocab().items()), changes])
        for weights in changes:
            model = models.with_weights(model, weights, self.settings.finetune.lora_rank)
        return model, tokenizer, made_of

    def _tiny(self, name: str) -> tuple[Any, Any]:
        model, tokenizer = tiny.tiny_model(name)
        if (weights := self.load("tiny_model", model)) is None:
            weights = self.cached("tiny_model", tiny.pretrain, name)
            self.save("tiny_model", weights, model)
        for parameter in models.with_weights(model, weights).parameters():
            parameter.data = parameter.data.to(self.dtype)  # buffers, such as RoPE's, stay in fp32
        return model, tokenizer

    def _traced(self, origin: Origin, changes: tuple[Weights, ...]) -> TracedModel:
        gc.collect()  # nnsight's models hold cycles, so earlier copies would pile up
        model, tokenizer, made_of = self._plain(origin, changes)
        models.centre_logits(model.to(self.device))
        return TracedModel(model, tokenizer, self.settings.model.batch_tokens, made_of)
