"""A fitted defence as a folder: safetensors, and JSON that holds no personal data."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...defences import Edit, ablation, gated_erasure, steering
from ...sae import RawCoordinates, TopKSAE
from ..base.errors import InputError
from ..base.files import replacing, write_text
from ..base.released_keys import code_of
from ..models.structure import blocks_of
from .hooks import editing
from .sae_files import read_sae, write_sae

FORMAT = 1
_EDITS: dict[str, Callable[..., Edit]] = {
    "ablation": ablation,
    "steering": steering,
    "gated_erasure": gated_erasure,
}
_SAMPLE, _ENDS = "weight_sample", "embedding_sample"


class Defence:
    """An edit of one layer of one model. `about` is its defence.json."""

    def __init__(self, about: dict[str, Any], space: Any, tensors: dict[str, Tensor]) -> None:
        self.about, self._space = about, space
        self._sample, self._tensors = tensors.pop(_SAMPLE), tensors
        self._ends = tensors.pop(_ENDS, None)  # a folder of format 1 need not have it
        self.edit(torch.device("cpu"))(torch.zeros(1, about["d_model"]))  # so that damage shows now

    def __repr__(self) -> str:
        return "Defence({method}, {space}, layer {layer})".format(**self.about)

    @contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        """Edit a plain `transformers` model inside the block. Its weights are not changed."""
        self.check(model)
        inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper passes all to it
        block = blocks_of(inner)[self.about["layer"]]
        with editing(inner, block, self.edit(next(block.parameters()).device)):
            yield model

    def check(self, model: Any) -> None:
        """Refuse a model that this was not fitted to. Its precision may differ."""
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
            raise InputError("Give a transformers causal model. For a pipeline, that is .model.")
        if any("lora_" in name for name, _ in model.named_parameters()):
            raise InputError("Merge the adapter first: model = model.merge_and_unload().")
        sample = _weight_sample(model)
        if sample.shape != self._sample.shape:
            raise InputError("This defence was fitted to a model of another architecture or size.")
        # bf16 rounds by up to 0.4%, and merging an adapter in it by a little more.
        if (~torch.isclose(sample, self._sample, rtol=0.016, atol=2e-5)).float().mean() > 0.01:
            raise InputError("This defence was fitted to other weights. Fit one with scalpel run.")
        if self._ends is not None and not _are_alike(_embedding_sample(model), self._ends):
            raise InputError("This defence was fitted to other embeddings, or another head.")

    def edit(self, device: torch.device) -> Edit:
        tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        make = _EDITS[self.about["edit"]]
        return make(self._space.to(device), **tensors, **self.about["arguments"])


def load_defence(folder: str | Path) -> Defence:
    """Read one of the folders that a run leaves in `defences/`."""
    folder = Path(folder).expanduser()
    if not (folder / "defence.json").is_file():
        inner = sorted(path.parent.name for path in folder.glob("*/defence.json"))
        advice = f" Give one of its folders: {', '.join(inner)}." if inner else ""
        raise InputError(f"There is no defence.json in {folder}.{advice}")
    try:
        about = json.loads((folder / "defence.json").read_text(encoding="utf-8-sig"))
        if about["format"] > FORMAT:
            raise InputError(f"The defence in {folder} needs a newer version of this package.")
        if about["sha256"] != _digest(folder, about):
            raise ValueError("its files do not match its checksum")
        is_sae = about["space"] == "sae"
        space = read_sae(folder / "sae") if is_sae else RawCoordinates(about["d_model"])
        return Defence(about, space, load_file(folder / "defence.safetensors"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The defence in {folder} is damaged: {error}.") from None


def is_changed_twin(recipe: partial[Edit]) -> bool:
    """A stored defence names one of the package's edits, so a notebook's must be its twin."""
    twin = _EDITS.get(recipe.func.__name__)
    return twin is not None and code_of(recipe.func) != code_of(twin)


def write_defence(parent: Path, method: str, model: Any, layer: int, recipe: partial[Edit]) -> None:
    """`recipe` is one of the edits above, with its space, and its other arguments by name."""
    (space,), name = recipe.args, recipe.func.__name__
    if name not in _EDITS or is_changed_twin(recipe):
        raise InputError(f"Only these edits can be exported: {', '.join(_EDITS)}.")
    is_sae = isinstance(space, TopKSAE)
    folder = parent / (method if is_sae else f"{method}_raw")
    tensors = {k: v.cpu().contiguous() for k, v in recipe.keywords.items() if torch.is_tensor(v)}
    about = {
        "format": FORMAT,
        "method": method,
        "space": "sae" if is_sae else "raw",
        "layer": layer,
        "model_type": model.config.model_type,
        "d_model": model.config.hidden_size,
        "edit": name,
        "arguments": {k: v for k, v in recipe.keywords.items() if k not in tensors},
    }
    if is_sae:
        write_sae(space, folder / "sae", layer)
    with replacing(folder / "defence.safetensors") as scratch:
        samples = {_SAMPLE: _weight_sample(model), _ENDS: _embedding_sample(model)}
        save_file(tensors | samples, scratch)
    about["sha256"] = _digest(folder, about)
    write_text(folder / "defence.json", json.dumps(about, indent=2) + "\n")


def _weight_sample(model: Any) -> Tensor:
    """A few numbers from each matrix of the blocks. A hash would change with the precision."""
    matrices = [weight.flatten() for weight in blocks_of(model).parameters() if weight.ndim > 1]
    return torch.cat([w[:: max(1, len(w) // 67) | 1][:64].detach().float().cpu() for w in matrices])


def _embedding_sample(model: Any) -> Tensor:
    """Differences between tokens' rows, which centring the logits leaves as they are."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return torch.stack(
        [end.weight[:512:32, :16].detach().float().cpu().diff(dim=0) for end in ends]
    )


def _are_alike(found: Tensor, fitted: Tensor) -> bool:
    if found.shape != fitted.shape:
        return False
    return bool(((found - fitted).norm(dim=(1, 2)) <= 0.05 * fitted.norm(dim=(1, 2))).all())


def _digest(folder: Path, about: dict[str, Any]) -> str:
    """Of JSON's values and not its bytes, which a change of line endings would alter."""
    described: list[Any] = [{key: value for key, value in about.items() if key != "sha256"}]
    names = ["defence.safetensors"]
    if about["space"] == "sae":
        described.append(json.loads((folder / "sae" / "cfg.json").read_text(encoding="utf-8-sig")))
        names.append("sae/sae.safetensors")
    for name in names:
        with (folder / name).open("rb") as file:
            described.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
