"""A fitted defence as a folder: safetensors, and JSON that holds no personal data.

A stored defence behaves as it did when it was saved. Format 1 is one of the three edits that
`format_1.py` fixes for good. If a reader's cells compute something else, it is saved as format 2,
which runs those cells and refuses to load once they give other values.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import InputError
from ..files import replacing, sha256, write_text
from ..structure import blocks_of
from . import format_1
from .hooks import editing
from .sae_files import WEIGHTS, read_sae, write_sae

# The cells' edits that can be saved: each one's module, and its name in format 1.
_EDITS = {
    "ablate": ("ablation", "ablation"),
    "steer": ("steering", "steering"),
    "erase_recall": ("selective_defence", "gated_erasure"),
}
_BLOCKS, _ENDS = "weight_sample", "embedding_sample"
_CHECK_INPUT, _CHECK_OUTPUT = "check_input", "check_output"


class Defence:
    """An edit of one layer of one model. `about` is its defence.json."""

    def __init__(self, about: dict[str, Any], tensors: dict[str, Tensor], sae: Any) -> None:
        self.about, self._sae = about, sae
        self._blocks, self._ends = tensors.pop(_BLOCKS), tensors.pop(_ENDS, None)
        a = tensors.pop(_CHECK_INPUT, torch.zeros(1, about["d_model"]))
        as_saved, self._tensors = tensors.pop(_CHECK_OUTPUT, None), tensors
        edit = self.edit(torch.device("cpu"))
        edited = _tried(edit, a, tensors | about["arguments"])  # so that damage shows now
        if as_saved is not None and not _agree(edited, as_saved):
            raise RuntimeError("its edit gives other values")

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
        if sample.shape != self._blocks.shape:
            raise InputError("This defence was fitted to a model of another architecture or size.")
        # bf16 rounds by up to 0.4%, and merging an adapter in it by a little more.
        if (~torch.isclose(sample, self._blocks, rtol=0.016, atol=2e-5)).float().mean() > 0.01:
            raise InputError("This defence was fitted to other weights. Fit one with scalpel run.")
        if self._ends is not None and not _are_alike(_embedding_sample(model), self._ends):
            raise InputError("This defence was fitted to other embeddings, or another head.")

    def edit(self, device: torch.device) -> Any:
        tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        if self.about["format"] == 1:
            arguments = tensors | self.about["arguments"]
            return format_1.edit(self.about, self._sae, device, arguments)
        return _edit_of_the_cells(self.about, tensors, device)


def load_defence(folder: str | Path) -> Defence:
    """Read one of the folders that a run leaves in `defences/`."""
    folder, about = Path(folder).expanduser(), dict[str, Any]()
    if not (folder / "defence.json").is_file():
        inner = sorted(path.parent.name for path in folder.glob("*/defence.json"))
        advice = f" Give one of its folders: {', '.join(inner)}." if inner else ""
        raise InputError(f"There is no defence.json in {folder}.{advice}")
    try:
        about = json.loads((folder / "defence.json").read_text(encoding="utf-8-sig"))
        if about["format"] > 2:
            raise InputError(f"The defence in {folder} needs a newer version of this package.")
        if about["sha256"] != _checksum(folder, about):
            raise ValueError("its files do not match its checksum")
        sae = read_sae(folder / "sae") if _has_sae_folder(about) else None
        tensors = load_file(folder / "defence.safetensors")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The defence in {folder} is damaged: {error}.") from None
    try:
        return Defence(about, tensors, sae)
    except (KeyError, TypeError, RuntimeError, AttributeError) as error:
        if about["format"] == 1:
            raise InputError(f"The defence in {folder} is damaged: {error}.") from None
        raise InputError(
            f"The defence in {folder} was made with edited cells, and the saved notebooks' cells "
            "are not those. Save that edit in a checkout, or run its notebook again."
        ) from None


def write_defence(parent: Path, method: str, model: Any, layer: int, edit: Any, a: Tensor) -> None:
    """`edit` is a `partial` of one of the cells' edits. `a` are activations to try it on."""
    if not isinstance(edit, partial) or edit.func.__name__ not in _EDITS:
        raise InputError(f"Only a partial of one of these can be saved: {', '.join(_EDITS)}.")
    arguments = dict(edit.keywords)
    space = arguments.pop("space")
    weights = {name: weight.cpu() for name, weight in space.state_dict().items()}
    about = {
        "format": 1,
        "method": method,
        "space": "sae" if weights else "raw",
        "layer": layer,
        "model_type": model.config.model_type,
        "d_model": model.config.hidden_size,
        "edit": _EDITS[edit.func.__name__][1],
    }
    sae = (weights, space.k) if weights else None
    edited = _tried(edit, a, arguments)
    plain = format_1.arguments_for(about["edit"], arguments)
    has_plain_sae = weights.keys() in (set(), set(WEIGHTS))
    as_format_1 = plain and has_plain_sae and format_1.edit(about, sae, a.device, plain)
    if plain and as_format_1 and _agree(_tried(as_format_1, a, plain), edited):
        arguments = plain
    else:
        about |= {"format": 2, "edit": edit.func.__name__}
        about |= {"n_latents": space.n_latents, "k": space.k} if weights else {}
        arguments |= {f"sae.{name}": weight for name, weight in weights.items()}
        arguments |= {_CHECK_INPUT: a, _CHECK_OUTPUT: edited}

    folder = parent / (method if weights else f"{method}_raw")
    tensors = {name: x.cpu().contiguous() for name, x in arguments.items() if torch.is_tensor(x)}
    about["arguments"] = {name: x for name, x in arguments.items() if name not in tensors}
    if _has_sae_folder(about):
        write_sae(weights, space.k, folder / "sae", layer)
    with replacing(folder / "defence.safetensors") as scratch:
        samples = {_BLOCKS: _weight_sample(model), _ENDS: _embedding_sample(model)}
        save_file(tensors | samples, scratch)
    about["sha256"] = _checksum(folder, about)
    write_text(folder / "defence.json", json.dumps(about, indent=2) + "\n")


def _edit_of_the_cells(about: dict[str, Any], tensors: dict[str, Tensor], device: Any) -> Any:
    def cells(module: str) -> Any:
        return import_module(f"scalpel_utils.method.{module}")

    weights = {name[4:]: x for name, x in tensors.items() if name.startswith("sae.")}
    if weights:
        space = cells("train_sae").TopKSAE(about["d_model"], about["n_latents"], about["k"])
        space.requires_grad_(False).to(device).load_state_dict(weights)
    else:
        space = cells("ablation").RawCoordinates(about["d_model"])
    vectors = {name: x for name, x in tensors.items() if not name.startswith("sae.")}
    function = getattr(cells(_EDITS[about["edit"]][0]), about["edit"])
    return partial(function, space=space, **vectors, **about["arguments"])


def _tried(edit: Any, a: Tensor, arguments: dict[str, Any]) -> Tensor:
    """The edit's values. A gate may stay shut on all of `a`, so lower thresholds are tried too."""
    lower = (0.0, -torch.inf) if "threshold" in arguments else ()
    return torch.cat([edit(a.clone()), *(edit(a.clone(), threshold=x) for x in lower)])


def _agree(found: Tensor, wanted: Tensor) -> bool:
    """For every token, up to the order of sums."""
    return bool(((found - wanted).norm(dim=1) <= 1e-4 * wanted.norm(dim=1)).all())


def _has_sae_folder(about: dict[str, Any]) -> bool:
    return bool(about["space"] == "sae" and about["format"] == 1)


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


def _checksum(folder: Path, about: dict[str, Any]) -> str:
    """Of JSON's values and not its bytes, which a change of line endings would alter."""
    described: list[Any] = [{key: value for key, value in about.items() if key != "sha256"}]
    names = ["defence.safetensors"]
    if _has_sae_folder(about):
        described.append(json.loads((folder / "sae" / "cfg.json").read_text(encoding="utf-8-sig")))
        names.append("sae/sae.safetensors")
    described += [sha256(folder / name) for name in names]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
