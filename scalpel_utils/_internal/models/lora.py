"""Low-rank adapters through peft, for a model whose full fine-tune would not fit."""

import warnings
from typing import Any

import torch


def with_adapters(model: Any, rank: int, seed: int = 0) -> Any:
    """The model, frozen, with a trainable float32 adapter on each linear layer of its blocks."""
    from peft import LoraConfig, get_peft_model  # slow to import, and most profiles need none

    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*fan_in_fan_out")  # peft corrects it for GPT-2
        torch.manual_seed(seed)
        return get_peft_model(model, config)
