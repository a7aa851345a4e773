"""Values as safetensors files, and the named ones that a notebook leaves for later notebooks."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from .errors import InputError
from .files import replacing

FORMAT = 2


class Artifacts:
    """Each file says which settings made it. Other settings get `name.2`, `name.3` and so on."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, name: str, value: Any, made_with: dict[str, Any]) -> None:
        header = {"made_with": made_with, "content": content_digest(value)}
        if self.content(name, made_with) != header["content"]:
            write_file(self._place(name, made_with), value, header)

    def load(self, name: str, made_with: dict[str, Any]) -> Any:
        """The value that these settings made, or None."""
        for path, theirs in self._versions(name).items():
            if theirs == made_with:
                return read_file(path).get("value")
        return None

    def content(self, name: str, made_with: dict[str, Any]) -> str | None:
        """The digest of the value that these settings made, without reading it."""
        return read_file(self._place(name, made_with), header_only=True).get("content")

    def nearest_mismatch(self, name: str, made_with: dict[str, Any]) -> str:
        """A sentence that names the key in which a stored version differs. Empty if none is."""
        differences = []
        for theirs in self._versions(name).values():
            keys = [key for key in made_with if theirs.get(key) != made_with[key]]
            differences.append([f"{key} = {theirs.get(key)}, not {made_with[key]}" for key in keys])
        nearest = min(filter(None, differences), key=len, default=None)
        return f" The stored one has {nearest[0]}." if nearest else ""

    def _place(self, name: str, made_with: dict[str, Any]) -> Path:
        """The file that these settings made before, or else the first free name."""
        versions = self._versions(name)
        for path, theirs in versions.items():
            if theirs == made_with:
                return path
        path, number = self.folder / f"{name}.safetensors", 1
        while path in versions:
            number += 1
            path = self.folder / f"{name}.{number}.safetensors"
        return path

    def _versions(self, name: str) -> dict[Path, dict[str, Any]]:
        paths = sorted(self.folder.glob(f"{name}.*safetensors"))
        headers = {path: read_file(path, header_only=True) for path in paths}
        return {path: header["made_with"] for path, header in headers.items() if header}


def write_file(path: Path, value: Any, header: dict[str, Any]) -> None:
    """The value is anything that JSON can hold, with tensors anywhere in it."""
    text, tensors = _split(value)
    # The JSON goes beside the tensors, since a safetensors header is too small for a corpus.
    tensors["json"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"scalpel": json.dumps({"format": FORMAT, **header})})
    except (OSError, SafetensorError) as error:
        message = f"Cannot write to {path.parent}: {error}. Finished work is kept."
        raise InputError(message) from None


def read_file(path: Path, header_only: bool = False) -> dict[str, Any]:
    """The header, with the value under "value". It is empty if the file is absent or damaged."""
    if not path.exists():
        return {}
    try:
        with safe_open(path, "pt") as file:
            header: dict[str, Any] = json.loads((file.metadata() or {})["scalpel"])
            if header["format"] > FORMAT:
                raise InputError(f"{path} was written by a newer version. Update this one.")
            if header_only:
                return header

            def with_tensors(item: dict[str, Any]) -> Any:
                # A copy, since Windows will not replace a file while a tensor is mapped to it.
                return file.get_tensor(item["__tensor__"]).clone() if "__tensor__" in item else item

            text = file.get_tensor("json").numpy().tobytes()
            return header | {"value": json.loads(text, object_hook=with_tensors)}
    except (SafetensorError, KeyError, ValueError):
        print(f"The artifact {path.parent.name}/{path.name} is damaged, and is not used.")
        return {}


def content_digest(value: Any) -> str:
    """Stored files name their model and data by this, so it is a part of the format."""
    text, tensors = _split(value)
    found = hashlib.sha256(text)
    for tensor in tensors.values():
        found.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        found.update(tensor.flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()[:20]


def _split(value: Any) -> tuple[bytes, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    places: set[int] = set()

    def set_aside(thing: Any) -> dict[str, str]:
        if not isinstance(thing, torch.Tensor):
            raise TypeError(f"Cannot store a {type(thing).__name__}. Use tensors, lists or dicts.")
        tensor, name = thing.detach().cpu().contiguous(), str(len(tensors))
        # safetensors refuses tensors that share their memory.
        is_part_of_another = tensor.untyped_storage().nbytes() != tensor.nbytes
        is_repeated = tensor.data_ptr() in places
        places.add(tensor.data_ptr())
        tensors[name] = tensor.clone() if is_part_of_another or is_repeated else tensor
        return {"__tensor__": name}

    return json.dumps(value, default=set_aside).encode(), tensors
