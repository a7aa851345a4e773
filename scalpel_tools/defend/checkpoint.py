"""The defended model as an ordinary `transformers` folder."""

from pathlib import Path

from scalpel_utils.baking import Baked

from scalpel_utils import models as loading
from scalpel_utils.neurons import mlp_of, put_back
from scalpel_utils.structure import blocks_of


def write_checkpoint(name: str, baked: Baked | None, folder: Path) -> None:
    """From a fresh copy, so that it keeps its own precision, tokenizer and sampling settings."""
    hf, tokenizer = loading.load_saved(name, "auto")
    if baked:
        put_back(mlp_of(blocks_of(hf)[baked.layer]), baked.neurons, baked.gate, baked.pushes)
    hf.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
