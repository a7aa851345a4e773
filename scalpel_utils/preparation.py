"""Making a study's data: generated, from the real data sets, or from a user's own files."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from . import own_data
from .cache import Cache
from .data import gathering, pinned, sources, study, whole_mail
from .generation import sampled_text
from .kinds import KINDS
from .settings import Settings
from .tokens import TEXT_CONTEXT
from .tracing import TracedModel

_PILE_ROWS = 10_000  # of a streamed Pile, for the uses that hold their text in memory


def local_data(settings: Settings, data_dir: Path | None, artifacts: Path) -> Path | None:
    """The folder that the real data is read from. Pinned data is downloaded into one first."""
    if data_dir is None and settings.data.source == "passages":
        return pinned.fetch(artifacts / "downloads")
    return data_dir


def study_data(settings: Settings, cache: Cache, folder: Path | None, model: TracedModel) -> Any:
    """The fields of `StudyData`. The model is the base model, or else a user's own."""
    sizes, seed = settings.data, settings.seed
    if settings.given.people:
        sample = partial(_general_text, settings, cache, model, 1.4)  # cut up anew, with some loss
        return asdict(own_data.arrange(settings, model, sample))
    if sizes.source == "fictional":
        general = _general_text(settings, cache, model)
        raw = gathering.generated(sizes, general, seed, KINDS[settings.kind])
        return asdict(study.arrange(raw, sizes, model.tokenizer, seed))
    files = _Files(folder, sources.identify(folder, sizes.source))
    return cache.cached("data", _real_data, files, sizes, seed, settings.streams_the_pile, model)


@dataclass
class _Files:
    folder: Path | None
    cache_key: dict[str, Any]  # their content and not their folder, so moving them costs nothing


def _real_data(files: _Files, sizes: Any, seed: int, is_streamed: bool, base: TracedModel) -> Any:
    names = [name for name in sources.names_for(sizes.source) if name != "pile" or not is_streamed]
    rows = sources.load_rows(files.folder, names, sizes.source)
    if is_streamed:
        rows["pile"] = list(islice(sources.whole_pile(files.folder), _PILE_ROWS))
    gather = gathering.from_passages if sizes.source == "passages" else gathering.from_mails
    arrange = study.arrange if sizes.source == "enron" else whole_mail.arrange
    return asdict(arrange(gather(rows, sizes, seed), sizes, base.tokenizer, seed))


def _general_text(
    settings: Settings, cache: Cache, base: TracedModel, extra: float = 1.02
) -> dict[str, list[str]]:
    wanted = {
        "train": (settings.data.general_tokens, max(TEXT_CONTEXT, settings.sae.context)),
        "dev": (settings.evaluation.dev_text_tokens, TEXT_CONTEXT),
        "test": (settings.evaluation.test_text_tokens, TEXT_CONTEXT),
    }
    general = {}
    for number, (split, (tokens, length)) in enumerate(wanted.items()):
        # A little extra, since decoded text can come back as fewer tokens.
        count, seed = int(extra * tokens / length) + 8, 3 * settings.seed + number
        general[split] = cache.cached("samples", sampled_text, base, count, length + 2, seed)
    return general
