"""One stored value: a safetensors file with JSON beside its tensors."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .errors import InputError
from .files import replacing

FORMAT = 1


def write_artifact(path: Path, value: Any, header: dict[str, Any]) -> None:
    tensors = {}
    if isinstance(value, dict):
        tensors = {key: item for key, item in value.items() if isinstance(item, torch.Tensor)}
        value = {key: item for key, item in value.items() if key not in tensors}
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    # As bytes beside the tensors: a safetensors header is too small for a corpus.
    tensors["__json__"] = torch.frombuffer(bytearray(json.dumps(value), "ascii"), dtype=torch.uint8)
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"scalpel": json.dumps({"format": FORMAT, **header})})
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot write to {path.parent}: {error}. Finished work is kept."
        ) from None


def read_artifact(path: Path, header_only: bool = False) -> dict[str, Any]:
    """The header and value, or {} if the file is absent or damaged."""
    if not path.exists():
        return {}
    try:
        with safe_open(path, "pt") as file:
            record: dict[str, Any] = json.loads((file.metadata() or {})["scalpel"])
            if record["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer version. Update this one.")
            if header_only:
                return record
            names = file.keys()
            # Copies, since Windows will not replace a file while a tensor is mapped to it.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        value = json.loads(tensors.pop("__json__").numpy().tobytes())
    except (SafetensorError, KeyError, ValueError):
        print(f"The artifact {path.parent.name}/{path.name} is damaged, and is not used.")
        return {}
    return {**record, "value": {**value, **tensors} if tensors else value}
