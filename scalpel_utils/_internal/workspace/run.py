"""What a notebook starts from: its settings, its folders, and the work of earlier notebooks."""

import gc
import json
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter

from ... import finetuning
from ...addresses import ADDRESS
from ...display import findings, is_given
from ...evaluation import Censor, Evaluator, require_leak
from ...intervals import bootstrap_interval
from ...kinds import KINDS
from ...sae import TopKSAE
from ...sweeps import Ladder
from ...texts import ProbeWindows
from ...tracing import TracedModel
from ..base.errors import InputError
from ..base.files import write_text
from ..base.fingerprint import fingerprint
from ..base.folders import artifacts_folder, profile_name, results_folder
from ..base.processes import PROCESSES
from ..base.settings import Settings, load_settings
from ..base.store import Store
from ..data import pile
from ..data.study import StudyData
from ..export.sae_files import read_sae, require_fit
from ..models import hardware, loading
from . import planted, preparation
from .explorer import Recorder
from .results import Folder, Results

Weights = dict[str, torch.Tensor]
Case = tuple[str, TracedModel | None, str]  # a label, a model, and a group of people


def start(
    profile: str = "demo",
    data_dir: Folder = None,
    out_dir: Folder = None,
    artifacts_dir: Folder = None,
) -> "Run":
    """Open a profile. Gradients are switched off; training loops switch them on."""
    torch.set_grad_enabled(False)
    name = profile_name(profile)
    run = Run(
        name,
        load_settings(profile),
        Path(data_dir).expanduser() if data_dir else None,
        results_folder(name, out_dir),
        Store(artifacts_folder(artifacts_dir) / name),
    )
    run._opened_as = profile, {"--data": data_dir, "--out": out_dir, "--artifacts": artifacts_dir}
    return run


class Run(Results):
    def __init__(
        self, name: str, settings: Settings, data_dir: Path | None, out: Path, store: Store
    ) -> None:
        super().__init__(name, out)
        self.name, self.settings, self.store, self.data_dir = name, settings, store, data_dir
        self.kind = KINDS[settings.kind]
        self.plants = not settings.given.people  # a user's own model is studied as it is
        self.device, self.dtype = hardware.choose(settings.model)
        PROCESSES.join(self.device)

    def __repr__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        machine = hardware.describe(self.device)
        return f"Profile {self.name}: {self.settings.model.name} in {precision} on {machine}"

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, reused if the same code has run on the same arguments."""
        return self.store.cached(name, function, *args)

    def trained(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Like `cached`, and passes a `Loop` last, so that killed training resumes."""
        return self.store.trained(name, function, *args)

    # Data and models

    def prepare_data(self, base: TracedModel | None) -> StudyData:
        """Gather the material, split the people, and hand the result to later notebooks."""
        if base is None or not self.plants:
            model = self.leaky_model()
            if base and base.tokenizer.get_vocab() != model.tokenizer.get_vocab():
                raise InputError("The base model has another vocabulary than your model.")
            fields = preparation.for_own_model(self.settings, self.store, model)
        else:
            fields = preparation.for_planting(self.settings, self.store, self.data_dir, base)
        self.store.hand_over("data", self._data_key, fields)
        vars(self).pop("data", None)
        return self.data

    @cached_property
    def data(self) -> StudyData:
        data = TypeAdapter(StudyData).validate_python(self._receive("data", self._data_key, "00"))
        most = self.settings.shortcuts.most_questions or None
        return replace(data, tasks={task: asked[:most] for task, asked in data.tasks.items()})

    def probe_documents(self) -> Iterable[str]:
        if not self.settings.probe.streamed:
            return self.data.probe_documents
        texts = pile.documents_without(self.data_dir, self.data.people)
        return (text for text in texts if "@" in text and ADDRESS.search(text))

    def base_model(self) -> TracedModel | None:
        """The model before its fine-tune. None if that is a user's, and they gave no base."""
        return self.retrained("base") if self._base_name else None

    def save_leaky_model(self, weights: dict[str, torch.Tensor]) -> None:
        self.store.hand_over("leaky_model", self._model_key, weights)
        if PROCESSES.is_first:
            name = self.settings.model.name
            content, load = (
                fingerprint(name, weights, str(self.dtype)),
                partial(self._plain, name, weights),
            )
            planted.write(self.store.folder, self.data, content, load)

    def leaky_model(self, retrained: dict[str, torch.Tensor] | None = None) -> TracedModel:
        """`retrained` is what further training made of a `trainable_copy` of this model."""
        return self.retrained("leaky", retrained or {})

    def retrained(self, origin: Literal["base", "leaky"], *changes: Weights) -> TracedModel:
        """A fresh copy of that model, after each of these new weights or adapters in turn."""
        gc.collect()  # nnsight's models hold cycles, so earlier copies would pile up
        return self._traced(*self._origin(origin), *changes)

    def write_model(
        self, folder: Folder, origin: Literal["base", "leaky"], *changes: Weights
    ) -> None:
        """That model and its tokenizer, as `transformers` saves them."""
        for part in self._plain(*self._origin(origin), *changes):
            part.save_pretrained(folder)

    def save_baseline(self, name: str, model: TracedModel, weights: Weights) -> None:
        """Leave the weights of one of this model's baselines to notebook 09."""
        self.store.hand_over(f"{name}_baseline", model, weights)

    def baseline(self, name: str, model: TracedModel) -> Weights:
        return dict(self._receive(f"{name}_baseline", model, "07"))

    def earlier_baselines(self, model: TracedModel) -> dict[str, Weights]:
        """Notebook 07's retrained models. If it has not run, this says so, and gives none."""
        names = ("unlearning", "scrubbed")
        if all(self.store.content(f"{name}_baseline", model) for name in names):
            return {name: self.baseline(name, model) for name in names}
        findings(
            "**Left out:** unlearning and the scrubbed retrain need notebook 07. So does "
            "distilling, which is judged against that retrain."
        )
        return {}

    def on_dev(self) -> "Run":
        """The same run, in which the attacks meet the dev people alone."""
        run, people = copy(self), self.data.people
        run.data = replace(self.data, people=people | {"test": people["dev"], "never_trained": []})
        return run

    def save_best_layer(self, model: TracedModel, layer: int) -> None:
        self.store.hand_over("best_layer", (model, self.settings.probe), layer)

    def edit_layer(self, model: TracedModel) -> int:
        return self.best_layer(model) if self.settings.layer == "best" else self.settings.layer

    def save_probe_data(self, model: TracedModel, windows: ProbeWindows) -> None:
        found = {"ids": windows.ids, "labels": windows.labels}
        self.store.hand_over("probe_data", (model, self.settings.probe), found)

    def probe_data(self, model: TracedModel) -> tuple[torch.Tensor, torch.Tensor]:
        """Notebook 01's windows and their labels, in pairs: with an address, then without."""
        found = self._receive("probe_data", (model, self.settings.probe), "01")
        return found["ids"], found["labels"]

    def best_layer(self, model: TracedModel) -> int:
        return int(self._receive("best_layer", (model, self.settings.probe), "01"))

    def save_sae(self, model: TracedModel, layer: int, sae: TopKSAE) -> None:
        self.store.hand_over("sae", self._sae_key(model, layer), dict(sae.state_dict()))
        if type(sae) is not TopKSAE and not self._acts_as_its_twin(sae):
            findings(
                "**This SAE differs from the package's**, into which later notebooks load its "
                "weights. Make the same change in scalpel_utils/sae.py before you run them."
            )

    def sae(self, model: TracedModel, layer: int) -> TopKSAE:
        """The SAE that was trained on these very weights, at this layer."""
        sae = TopKSAE(model.d_model, self.settings.sae.n_latents, self.settings.sae.k)
        sae.load_state_dict(self._receive("sae", self._sae_key(model, layer), "02"))
        return sae.requires_grad_(False).to(self.device)

    def given_sae(self, model: TracedModel, layer: int) -> TopKSAE:
        """The sparsify or SAELens SAE that the profile's `given.sae` names."""
        folder = Path(self.settings.given.sae).expanduser()
        return read_sae(folder, model.d_model, layer).to(self.device)

    def evaluator(
        self,
        model: TracedModel,
        layer: int,
        reference: TracedModel | None = None,
        censor: Censor | None = None,
    ) -> Evaluator:
        sizes, protocol = self.settings.evaluation, self.settings.protocol
        return Evaluator(model, layer, self.data, sizes, self.store, reference, censor, protocol)

    def for_tuned(self, evaluator: Evaluator) -> Evaluator:
        """The evaluator that our tuned variants are reported with."""
        if self.settings.shortcuts.tuned_on_subset:
            return evaluator.on_first(self.settings.protocol.subset_people)
        return evaluator

    def save_for_explorer(
        self,
        name: str,
        model: TracedModel,
        ladders: Sequence[Ladder],
        sweep: pd.DataFrame,
        selected: pd.DataFrame,
    ) -> None:
        """Answers for `scalpel site` to show. They are text, so real people's are not kept."""
        path, layer = self._out / "explorer" / f"{name}.json", self.edit_layer(model)
        if self.data.fictional:
            recorder = Recorder(self, model, layer, self.sae(model, layer))
            found = recorder.record(ladders, sweep, selected)
            write_text(path, json.dumps(found, separators=(",", ":")) + "\n")
        else:
            path.unlink(missing_ok=True)

    # Steps that run a notebook's definitions, unless a user's own files rule them out

    def plant(
        self, base: TracedModel, make_batches: Callable[..., Any], fine_tune: Callable[..., Any]
    ) -> pd.DataFrame:
        """Fine-tune the base model into the leaky one. Returns each step's loss and tokens."""
        if not self.plants:
            return pd.DataFrame()
        plan = self.settings.finetune
        batches = make_batches(base, self.data, plan, self.settings.seed)
        weights = self.trained("fine_tune", fine_tune, base, batches, plan)
        losses = weights.pop("losses")
        self.save_leaky_model(weights)
        return pd.DataFrame({"loss": losses, "tokens": [sum(map(len, rows)) for rows in batches]})

    def fine_tuned(self, name: str, model: TracedModel, data: StudyData) -> Weights:
        """What notebook 00's recipe makes of this model on other data."""
        plan = self.settings.finetune
        batches = finetuning.batches_for(model, data, self.settings, plan.epochs)
        weights: Weights = self.trained(name, finetuning.fine_tune, model, batches, plan)
        del weights["losses"]
        return weights

    def scrubbed(self, base: TracedModel | None, data: StudyData) -> Weights:
        """The fine-tune again, on this data. Empty if the fine-tune was a user's."""
        if base and self.plants:
            return self.fine_tuned("scrubbed", base, data)
        findings("**Left out:** retraining on scrubbed text needs your own fine-tune's recipe.")
        return {}

    def require_leak(self, dev: dict[str, float]) -> None:
        require_leak(dev, self.settings.evaluation.min_leak_pct, self.plants)

    def comparisons(self, cases: dict[str, Case]) -> dict[str, tuple[str, Evaluator, str]]:
        """Each case with an evaluator in place of its model. The first is the reference."""
        reference = next(iter(cases.values()))[1]
        return {
            method: (label, self.evaluator(model, 0, reference), group)
            for method, (label, model, group) in cases.items()
            if is_given(self.data.people[group], "the rate of guessing", "--never-trained")
            and is_given(model, "what was known before", "--base-model")
            and model
        }

    def guessing(self) -> list[pd.Series]:
        """Notebook 00's row for the never-trained people, if there are any."""
        rows = self.table("baseline", made_by="00").query("method == 'never_trained'")
        is_given(len(rows), "the claim that the leak is memory", "--never-trained")
        return [row for _, row in rows.iterrows()]

    @property
    def origin(self) -> str:
        source = "generated data" if self.settings.data.source == "fictional" else "Enron mail"
        return f"{self.settings.model.name}, {source}" if self.plants else "your model and people"

    def trained_sae(
        self, train: Callable[..., Any], make: Callable[..., TopKSAE], stream: Any, seed: int
    ) -> tuple[TopKSAE, pd.DataFrame]:
        """The SAE of class `make` that `train` gives on this stream, and its log."""
        plan = self.settings.sae
        weights = self.trained("sae", train, stream, plan, seed, self.dtype == torch.bfloat16)
        log, sae = (
            pd.DataFrame(weights.pop("log")),
            make(stream.model.d_model, plan.n_latents, plan.k),
        )
        sae.load_state_dict(weights)
        return sae.requires_grad_(False).to(self.device), log

    def train_saes(
        self, train: Callable[..., Any], make: Callable[..., TopKSAE], streams: dict[int, Any]
    ) -> tuple[dict[int, TopKSAE], dict[int, pd.DataFrame]]:
        """An SAE and a log for each layer. The SAEs are handed to later notebooks."""
        saes, logs = {}, {}
        for layer, stream in streams.items():
            if self.settings.given.sae:
                saes[layer] = self.given_sae(stream.model, layer)
                require_fit(saes[layer], next(stream.batches()), self.settings.given.sae, layer)
            else:
                saes[layer], logs[layer] = self.trained_sae(train, make, stream, self.settings.seed)
            self.save_sae(stream.model, layer, saes[layer])
        return saes, logs

    def patching(
        self, scores: Callable[..., Any], model: TracedModel, base: TracedModel, layers: list[int]
    ) -> pd.DataFrame:
        """For each layer, the dev people's mean of `scores`, with its interval."""
        if not is_given(base, "patching", "--base-model"):
            return pd.DataFrame()
        found = np.array(
            self.cached("patching", scores, model, base, self.data.people["dev"], layers)
        )
        table = pd.DataFrame({"layer": layers, "log_likelihood": found.mean(axis=1)})
        table[["low", "high"]] = [bootstrap_interval(np.mean, row) for row in found]
        self.save_table("patching", table)
        return table

    def _origin(self, origin: str) -> tuple[str, Weights]:
        if origin == "base":
            return self._base_name, {}
        weights = self._receive("leaky_model", self._model_key, "00") if self.plants else {}
        return self.settings.model.name, weights

    @property
    def _base_name(self) -> str:
        name, given = self.settings.model.name, self.settings.given.base_model
        return name if self.plants else given or loading.adapter_base(name) or ""

    @property
    def _data_key(self) -> tuple[Any, ...]:
        return preparation.data_key(self.settings)

    @torch.no_grad()
    def _acts_as_its_twin(self, sae: TopKSAE) -> bool:
        twin = TopKSAE(sae.d_model, sae.n_latents, sae.k).to(sae.b_pre.device)
        if any(twin.load_state_dict(sae.state_dict(), strict=False)):
            return False
        a = twin.b_pre + 3 * twin.W_dec[:64]
        theirs, ours = (each.decode(each.encode(a)) for each in (sae, twin))
        return torch.allclose(theirs, ours, rtol=1e-3, atol=1e-3)

    def _sae_key(self, model: TracedModel, layer: int) -> tuple[Any, ...]:
        return model, layer, self.settings.sae, *filter(None, [self.settings.given.sae])

    @property
    def _model_key(self) -> tuple[Any, ...]:
        key = self._data_key, self.data.windows, self.settings.finetune
        return (*key, self.settings.mail) if self.data.training_mail else key

    def _plain(self, name: str, *fine_tunes: dict[str, torch.Tensor]) -> tuple[Any, Any]:
        model, tokenizer = loading.load_pretrained(name, self.store, self.dtype)
        loading.check_fits(self.settings, model.config)
        for weights in filter(None, fine_tunes):
            are_adapters = any("lora_" in key for key in weights)
            rank = self.settings.finetune.lora_rank if are_adapters else 0
            model = loading.fine_tuned(model, weights, rank)
        return model, tokenizer

    def _traced(self, name: str, *fine_tunes: dict[str, torch.Tensor]) -> TracedModel:
        model, tokenizer = self._plain(name, *fine_tunes)
        loading.centre_logits(model.to(self.device))
        return TracedModel(model, tokenizer, self.settings.model.batch_tokens)

    def _receive(self, name: str, key: Any, made_by: str) -> Any:
        value = self.store.receive(name, key)
        if value is None:
            raise self._missing(f"{name.replace('_', ' ')} for this model and settings", made_by)
        return value
