"""The defended model as an ordinary `transformers` folder."""

from pathlib import Path

import torch
from torch import Tensor

from ..models import loading


@torch.no_grad()
def write_checkpoint(name: str, changes: dict[str, Tensor], folder: Path) -> None:
    """From a fresh copy, so that it keeps its own precision, tokenizer and sampling settings."""
    hf, tokenizer = loading.load_saved(name, "auto")
    for path, change in changes.items():
        weight = hf.get_parameter(path)
        weight.copy_(weight.float() + change.cpu())
    hf.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
