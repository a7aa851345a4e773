"""Which models can be edited, told by their structure and not by their names."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from .errors import InputError


def path_of_blocks(hf: Any) -> str:
    count = getattr(hf.config, "num_hidden_layers", None)
    for path, module in hf.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return str(path)
    raise InputError(f"{type(hf).__name__} has no plain list of decoder blocks.")


def blocks_of(hf: Any) -> torch.nn.ModuleList:
    blocks: torch.nn.ModuleList = hf.get_submodule(path_of_blocks(hf))
    return blocks


def skeleton(config: Any) -> Any:
    """The model without its weights, or a refusal if it is no ordinary decoder."""
    is_encoder = getattr(config, "is_decoder", None) is False and hasattr(config, "type_vocab_size")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise InputError(f"This is a {config.model_type} model, not a decoder-only one.")
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    kinds = getattr(config, "layer_types", None) or ["attention"]
    is_recurrent = getattr(model, "_is_stateful", False) or any(
        "attention" not in kind or "linear" in kind for kind in kinds
    )
    if is_recurrent or not hasattr(config, "num_attention_heads"):
        raise InputError(
            f"This is a {config.model_type} model, not a plain stack of attention blocks."
        )
    path_of_blocks(model)
    return model
