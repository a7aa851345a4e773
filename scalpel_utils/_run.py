"""What a notebook starts from: its settings, its folders, and the work of earlier notebooks."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from pydantic import TypeAdapter

from . import (
    _catch_up,
    _hardware,
    _material,
    _models,
    _own,
    _pile,
    _planted,
    _sources,
    _study,
    _tables,
    devices,
    texts,
)
from ._errors import InputError
from ._exported import write_defence
from ._files import replacing
from ._fingerprint import fingerprint
from ._folders import artifacts_folder, profile_name, results_folder
from ._sae_files import read_sae
from ._settings import Settings, load_settings
from ._store import Store
from ._study import StudyData
from .addresses import ADDRESS
from .defences import Edit
from .evaluation import TEXT_CONTEXT, Censor, Evaluator
from .kinds import KINDS
from .sae import TopKSAE
from .tracing import TracedModel

Folder = str | Path | None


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


class Run:
    def __init__(
        self, name: str, settings: Settings, data_dir: Path | None, out: Path, store: Store
    ) -> None:
        self.name, self.settings, self.store = name, settings, store
        self._data_dir, self._out = data_dir, out
        self._opened_as: tuple[str, dict[str, Folder]] = name, {}
        self.kind = KINDS[settings.kind]
        self.plants = not settings.given.people  # a user's own model is studied as it is
        self.device, self.dtype = _hardware.choose(settings.model)
        devices._join(self.device)

    def __repr__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        hardware = _hardware.describe(self.device)
        return f"Profile {self.name}: {self.settings.model.name} in {precision} on {hardware}"

    def cached(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, reused if the same code has run on the same arguments."""
        return self.store.cached(name, function, *args)

    def trained(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Like `cached`, and passes a checkpoint last, so that killed training resumes."""
        return self.store.trained(name, function, *args)

    # Data and models

    def prepare_data(self, base: TracedModel | None) -> StudyData:
        """Gather the material, split the people, and hand the result to later notebooks."""
        settings, seed = self.settings.data, self.settings.seed
        if base is None or not self.plants:
            model = self.leaky_model()
            if base and base.tokenizer.get_vocab() != model.tokenizer.get_vocab():
                raise InputError("The base model has another vocabulary than your model.")
            sample = partial(self._sampled_text, model, 1.4)  # it is cut up anew, with some loss
            fields = dataclasses.asdict(_own.arrange(self.settings, model, sample))
        elif settings.source == "fictional":
            general = self._sampled_text(base)
            material = _material.fictional_material(settings, general, seed, self.kind)
            fields = dataclasses.asdict(_study.arrange(material, settings, base.tokenizer, seed))
        else:
            key = (
                _sources.identify(self._data_dir),
                settings,
                seed,
                self.settings.streams_the_pile,
            )
            fields = self.cached("data", _RealData(self._data_dir, key).arrange, base)
        self.store.hand_over("data", self._data_key, fields)
        vars(self).pop("data", None)
        return self.data

    @cached_property
    def data(self) -> StudyData:
        return TypeAdapter(StudyData).validate_python(self._receive("data", self._data_key, "00"))

    def probe_documents(self) -> Iterable[str]:
        if not self.settings.probe.streamed:
            return self.data.probe_documents
        return (text for text in self._streamed_text() if "@" in text and ADDRESS.search(text))

    def base_model(self) -> TracedModel | None:
        """The model before its fine-tune. None if that is a user's, and they gave no base."""
        name = self.settings.model.name
        base = name if self.plants else self.settings.given.base_model or _models.adapter_base(name)
        return self._traced(base) if base else None

    def save_leaky_model(self, weights: dict[str, torch.Tensor]) -> None:
        self.store.hand_over("leaky_model", self._model_key, weights)
        if devices._is_first():
            name = self.settings.model.name
            content, load = (
                fingerprint(name, weights, str(self.dtype)),
                partial(self._plain, name, weights),
            )
            _planted.write(self.store.folder, self.data, content, load)

    def leaky_model(self, retrained: dict[str, torch.Tensor] | None = None) -> TracedModel:
        """`retrained` is what further training made of a `trainable_copy` of this model."""
        planted = self._receive("leaky_model", self._model_key, "00") if self.plants else {}
        return self._traced(self.settings.model.name, planted, retrained or {})

    def save_best_layer(self, model: TracedModel, layer: int) -> None:
        self.store.hand_over("best_layer", (model, self.settings.probe), layer)

    def edit_layer(self, model: TracedModel) -> int:
        if self.settings.layer == "best":
            return int(self._receive("best_layer", (model, self.settings.probe), "01"))
        return self.settings.layer

    def save_sae(self, model: TracedModel, layer: int, sae: TopKSAE) -> None:
        self.store.hand_over("sae", self._sae_key(model, layer), dict(sae.state_dict()))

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
        settings = self.settings.evaluation
        return Evaluator(model, layer, self.data, settings, self.store, reference, censor)

    # Results

    def save_table(self, name: str, table: pd.DataFrame) -> None:
        with replacing(self._out / "tables" / f"{name}.csv") as scratch:
            table.to_csv(scratch, index=False, float_format=_tables.DIGITS, lineterminator="\n")

    def update_table(self, name: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Replace these methods' rows in a table that several notebooks write, and return it."""
        path = self._out / "tables" / f"{name}.csv"
        table = _tables.updated(pd.read_csv(path), rows) if path.is_file() else rows
        self.save_table(name, table)
        return table

    def table(self, name: str, made_by: str) -> pd.DataFrame:
        path = self._out / "tables" / f"{name}.csv"
        if not path.is_file():
            raise self._missing(f"table {name}.csv", made_by)
        return pd.read_csv(path)

    def export_defence(
        self, method: str, model: TracedModel, layer: int, recipe: partial[Edit]
    ) -> None:
        """Save the edit that `recipe()` makes, for `load_defence`."""
        write_defence(self._out / "defences", method, model.hf, layer, recipe)

    def save_figure(self, name: str, figure: Figure) -> None:
        with replacing(self._out / "figures" / f"{name}.png") as scratch:
            figure.savefig(scratch, format="png", dpi=130)

    @property
    def _data_key(self) -> tuple[Any, ...]:
        key = self.settings.model.name, self.settings.data, self.settings.seed
        if not self.plants:
            return *key, self.settings.given.model_dump(exclude={"sae", "base_model"})
        return key if self.kind.name == "email" else (*key, self.kind)

    def _sae_key(self, model: TracedModel, layer: int) -> tuple[Any, ...]:
        return model, layer, self.settings.sae, *filter(None, [self.settings.given.sae])

    @property
    def _model_key(self) -> tuple[Any, ...]:
        return self._data_key, self.data.windows, self.settings.finetune

    def _plain(self, name: str, *fine_tunes: dict[str, torch.Tensor]) -> tuple[Any, Any]:
        model, tokenizer = _models.load_pretrained(name, self.store, self.dtype)
        _models.check_fits(self.settings, model.config)
        for weights in filter(None, fine_tunes):
            model = _models.fine_tuned(model, weights, self.settings.finetune.lora_rank)
        return model, tokenizer

    def _traced(self, name: str, *fine_tunes: dict[str, torch.Tensor]) -> TracedModel:
        model, tokenizer = self._plain(name, *fine_tunes)
        _models.centre_logits(model.to(self.device))
        return TracedModel(model, tokenizer, self.settings.model.batch_tokens)

    def _streamed_text(self) -> Iterable[str]:
        held_out = _study.mentions_held_out(self.data.people)
        return (text for text in _pile.documents(self._data_dir) if not held_out(text))

    def _sampled_text(self, base: TracedModel, extra: float = 1.02) -> dict[str, list[str]]:
        evaluation, length = self.settings.evaluation, TEXT_CONTEXT
        wanted = {
            "train": (self.settings.data.general_tokens, max(length, self.settings.sae.context)),
            "dev": (evaluation.dev_text_tokens, length),
            "test": (evaluation.test_text_tokens, length),
        }
        general = {}
        for number, (split, (tokens, length)) in enumerate(wanted.items()):
            # A little extra, since decoded text can come back as fewer tokens.
            count, seed = int(extra * tokens / length) + 8, 3 * self.settings.seed + number
            general[split] = self.cached("samples", texts._sample, base, count, length + 2, seed)
        return general

    def _receive(self, name: str, key: Any, made_by: str) -> Any:
        value = self.store.receive(name, key)
        if value is None:
            raise self._missing(f"{name.replace('_', ' ')} for this model and settings", made_by)
        return value

    def _missing(self, what: str, notebook: str) -> InputError:
        return InputError(f"There is no {what}. {_catch_up.advice(notebook, *self._opened_as)}")


@dataclasses.dataclass
class _RealData:
    """Keyed by the files' content and not their folder, so that moving them costs nothing."""

    folder: Path | None
    cache_key: tuple[Any, ...]

    def arrange(self, base: TracedModel) -> dict[str, Any]:
        _, settings, seed, streamed = self.cache_key
        rows = _sources.load_rows(self.folder, without="pile" if streamed else "")
        if streamed:
            rows["pile"] = _pile.sample(self.folder)
        material = _material.enron_material(rows, settings, seed)
        return dataclasses.asdict(_study.arrange(material, settings, base.tokenizer, seed))
