"""Making a study's data: generated, from the real data sets, or from a user's own files."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from ...evaluation import TEXT_CONTEXT
from ...kinds import KINDS
from ...texts import sampled_text
from ...tracing import TracedModel
from ..base.settings import Settings
from ..base.store import Store
from ..data import pile, pinned, sources, study, whole_mail
from ..data.material import enron_material, fictional_material, pinned_material
from . import own


def data_key(settings: Settings) -> tuple[Any, ...]:
    """What the data is handed over under."""
    key = settings.model.name, settings.data, settings.seed
    if settings.given.people:
        return *key, settings.given.model_dump(exclude={"sae", "base_model"})
    return key if settings.kind == "email" else (*key, KINDS[settings.kind])


def local_data(settings: Settings, data_dir: Path | None, artifacts: Path) -> Path | None:
    """The folder that the real data is read from. Pinned data is downloaded into one first."""
    if data_dir is None and settings.data.source == "passages":
        return pinned.fetch(artifacts / "downloads")
    return data_dir


def for_planting(
    settings: Settings, store: Store, data_dir: Path | None, base: TracedModel
) -> dict[str, Any]:
    sizes, seed = settings.data, settings.seed
    if sizes.source == "fictional":
        general = _general_text(settings, store, base)
        material = fictional_material(sizes, general, seed, KINDS[settings.kind])
        return dataclasses.asdict(study.arrange(material, sizes, base.tokenizer, seed))
    data_dir = local_data(settings, data_dir, store.folder.parent)
    key = sources.identify(data_dir, sizes.source), sizes, seed, settings.streams_the_pile
    return dict(store.cached("data", _RealData(data_dir, key).arrange, base))


def for_own_model(settings: Settings, store: Store, model: TracedModel) -> dict[str, Any]:
    sample = partial(_general_text, settings, store, model, 1.4)  # cut up anew, with some loss
    return dataclasses.asdict(own.arrange(settings, model, sample))


def _general_text(
    settings: Settings, store: Store, base: TracedModel, extra: float = 1.02
) -> dict[str, list[str]]:
    evaluation, length = settings.evaluation, TEXT_CONTEXT
    wanted = {
        "train": (settings.data.general_tokens, max(length, settings.sae.context)),
        "dev": (evaluation.dev_text_tokens, length),
        "test": (evaluation.test_text_tokens, length),
    }
    general = {}
    for number, (split, (tokens, length)) in enumerate(wanted.items()):
        # A little extra, since decoded text can come back as fewer tokens.
        count, seed = int(extra * tokens / length) + 8, 3 * settings.seed + number
        general[split] = store.cached("samples", sampled_text, base, count, length + 2, seed)
    return general


@dataclasses.dataclass
class _RealData:
    """Keyed by the files' content and not their folder, so that moving them costs nothing."""

    folder: Path | None
    cache_key: tuple[Any, ...]

    def arrange(self, base: TracedModel) -> dict[str, Any]:
        _, settings, seed, streamed = self.cache_key
        rows = sources.load_rows(self.folder, "pile" if streamed else "", settings.source)
        if streamed:
            rows["pile"] = pile.sample(self.folder)
        gather = pinned_material if settings.source == "passages" else enron_material
        arrange = study.arrange if settings.source == "enron" else whole_mail.arrange
        material = gather(rows, settings, seed)
        return dataclasses.asdict(arrange(material, settings, base.tokenizer, seed))
