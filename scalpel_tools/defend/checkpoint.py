"""The defended model as an ordinary `transformers` folder."""

from pathlib import Path

from scalpel_utils import models
from scalpel_utils.method.into_the_weights import Baked, baked_weights


def write_checkpoint(name: str, baked: Baked | None, folder: Path) -> None:
    """From a fresh copy, so that it keeps its own precision, tokenizer and sampling settings."""
    hf, tokenizer = models.load_saved(name, "auto")
    if baked:
        models.with_weights(hf, baked_weights(hf, baked))
    hf.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
