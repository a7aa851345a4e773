"""Opening what format 1 stored. This is the only file that knows its keys.

Format 1 kept weights in `handover/`, under a hash of class names and settings. They are looked up
there when a plain name is missing, and are never changed or removed.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

RETIRED_KEYS = ("ablation.raw_counts", "evaluation.kl_budget", "steering.strengths")
# What profiles took from demo when format 1 was written, where demo now has other values.
FORMER_DEMO = {
    "finetune": {"epochs": 5, "learning_rate": 3e-4, "lora_rank": 0},
    "sae": {"decoder_rate": 1.0},
    "unlearning": {"learning_rate": 2e-4},
}

_MARKER = "began-in-format-1"

# The keys of each section that went into a hash, in their order.
_SECTIONS = {
    "data": "source fit_people dev_people test_people never_trained_people windows_per_person "
    "max_address_tokens general_tokens mail_excerpts",
    "finetune": "epochs batch_size learning_rate general_share copy_share lora_rank",
    "mail": "ending_tokens quoted_share context",
    "probe": "pairs context streamed",
    "sae": "n_latents k context epochs batch_size buffer_tokens learning_rate aux_weight "
    "other_layers streamed_tokens",
}


class _Instance(NamedTuple):
    """Stands for an object that was hashed by its class's name and one value."""

    class_name: str
    value: Any


def without_retired_keys(profile: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A profile or a run's recorded settings without the keys that set nothing, and those keys."""
    profile, found = dict(profile), []
    for retired in RETIRED_KEYS:
        section, key = retired.split(".")
        if isinstance(profile.get(section), dict) and key in profile[section]:
            profile[section] = {name: x for name, x in profile[section].items() if name != key}
            found.append(retired)
    return profile, found


def has_stored(folder: Path, name: str) -> bool:
    """Whether format 1 left something such as "data" or "sae" here, for any settings."""
    old_name = "unlearning_baseline" if name == "unlearned_model" else name
    return (folder / "handover" / old_name).is_dir()


def began_in_format_1(folder: Path) -> bool:
    """It stays so if `handover/` is deleted once its weights have plain names."""
    return (folder / "handover").is_dir() or (folder / _MARKER).is_file()


def stored_value(folder: Path, name: str, settings: dict[str, Any], source: Any) -> Any:
    """What format 1 left in this artifacts folder for the plain `name`, or None.

    `settings` has keys such as "sae.k". `source` is what the value was made from: the study's data
    for the leaky model, and the leaky model for everything after it.
    """
    if name == "tiny_model":
        return _tiny_weights(folder, source)
    if not (folder / "handover").is_dir():
        return None
    with suppress(OSError):  # a folder that cannot be written keeps its `handover/` too
        (folder / _MARKER).touch()
    old_name, key = name, None
    if name == "data":
        key = _data_key(settings)
    elif name == "leaky_model":
        key = _fine_tune_key(settings, source.windows, source.training_mail)
    elif name in ("best_layer", "probe_data"):
        key = (_model_key(source), _section(settings, "probe"))
    elif name.startswith("sae_layer_"):
        old_name, layer = "sae", int(name.removeprefix("sae_layer_"))
        key = (_model_key(source), layer, _section(settings, "sae"))
        key += (settings["given.sae"],) if settings["given.sae"] else ()
    elif name in ("scrubbed_model", "unlearned_model"):
        old_name = "scrubbed_baseline" if name == "scrubbed_model" else "unlearning_baseline"
        key = _model_key(source)
    return _read(_path(folder, old_name, key))


def _path(folder: Path, name: str, key: Any) -> Path:
    return folder / "handover" / name / f"{_hash(key)}.safetensors"


def _fine_tune_key(settings: dict[str, Any], windows: Any, mail: Any) -> tuple[Any, ...]:
    key = _data_key(settings), windows, _section(settings, "finetune")
    return (*key, _section(settings, "mail")) if mail else key


def _data_key(settings: dict[str, Any]) -> tuple[Any, ...]:
    key = settings["model.name"], _section(settings, "data"), settings["seed"]
    if settings["given.people"]:
        given = {name: settings[f"given.{name}"] for name in ("people", "corpus", "never_trained")}
        return *key, given
    return key if settings["kind"] == "email" else (*key, _Instance("Kind", settings["kind"]))


def _model_key(model: Any) -> _Instance:
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    weights = dict(model.hf.named_parameters())
    return _Instance("TracedModel", _hash(weights, vocabulary, model.start_ids))


def _section(settings: dict[str, Any], name: str) -> _Instance:
    values = {key: settings[f"{name}.{key}"] for key in _SECTIONS[name].split()}
    return _Instance(f"{name.capitalize()}Settings", values)


def _tiny_weights(folder: Path, untrained: Any) -> Any:
    """These were kept under a hash of code, so the newest that fit the architecture are taken."""
    wanted = {name: weight.shape for name, weight in untrained.named_parameters()}
    paths = sorted(folder.glob("tiny_model/*.safetensors"), key=lambda path: path.stat().st_mtime)
    for weights in filter(None, map(_read, reversed(paths))):
        if {name: weight.shape for name, weight in weights.items()} == wanted:
            return weights
    return None


def _read(path: Path) -> Any:
    from safetensors import SafetensorError  # here, so that reading a profile needs no torch
    from safetensors.torch import load

    if not path.is_file():
        return None
    try:
        tensors = load(path.read_bytes())
        value = json.loads(tensors.pop("__json__").numpy().tobytes())
    except (SafetensorError, KeyError, ValueError):
        print(f"The artifact {path.parent.name}/{path.name} is damaged, and is not used.")
        return None
    return {**value, **tensors} if tensors else value


def _hash(*things: Any) -> str:
    found = hashlib.sha256()
    for piece in _pieces(things):
        found.update(piece)
        found.update(b"\0")
    return found.hexdigest()[:20]


def _pieces(thing: Any) -> Iterator[Any]:
    import torch

    if isinstance(thing, torch.Tensor):
        yield f"{thing.dtype}{tuple(thing.shape)}".encode()
        yield thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
    elif isinstance(thing, _Instance):
        yield f"{thing.class_name}[1]".encode()
        yield from _pieces(thing.value)
    elif isinstance(thing, dict | list | tuple):
        yield f"{type(thing).__name__}[{len(thing)}]".encode()
        parts: Iterable[Any] = thing.items() if isinstance(thing, dict) else thing
        for part in parts:
            yield from _pieces(part)
    else:
        yield repr(thing).encode(errors="surrogatepass")
