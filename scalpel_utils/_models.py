"""Loading a `transformers` model: safetensors only, and no remote code."""

from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from . import _tiny
from ._errors import InputError
from ._lora import with_adapters
from ._settings import Settings
from ._store import Store

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_config(name: str) -> Any:
    if name.startswith(_tiny.PREFIX):
        return _tiny.tiny_config(name)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _cannot_load(name, error) from None


def load_pretrained(name: str, store: Store, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """The model, on the CPU, and its tokenizer."""
    if name.startswith(_tiny.PREFIX):
        model, tokenizer = _tiny.tiny_model(name)
        set_weights(model, store.cached("tiny_model", _tiny.pretrain, name))
        for parameter in model.parameters():  # buffers, such as rotary frequencies, stay in fp32
            parameter.data = parameter.data.to(dtype)
        return model, tokenizer
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _cannot_load(name, error) from None


def check_fits(settings: Settings, config: Any) -> None:
    """Refuse settings that this model cannot have."""
    blocks = config.num_hidden_layers
    for layer in (settings.layer, *settings.sae.other_layers):
        if layer != "best" and layer >= blocks:
            raise InputError(
                f"There is no layer {layer}: {settings.model.name} has layers 0 to {blocks - 1}. "
                "Check layer and sae.other_layers."
            )
    if settings.ablation.raw_counts[-1] > config.hidden_size:
        raise InputError(f"ablation.raw_counts may not exceed the width, {config.hidden_size}.")


def fine_tuned(model: Any, weights: dict[str, torch.Tensor], lora_rank: int) -> Any:
    """A plain model with what a fine-tune trained: new weights, or adapters merged into them."""
    model = with_adapters(model, lora_rank) if lora_rank else model
    set_weights(model, weights)
    return model.merge_and_unload() if lora_rank else model


@torch.no_grad()
def centre_logits(model: Any) -> None:
    """Move logits that lie far from zero towards it, which changes no probability.

    GPT-2's lie near -100, where bf16 rounds in steps of 0.5.
    """
    tokens = torch.arange(100, 108, device=model.device)[None]
    if model.dtype == torch.bfloat16 and model(tokens).logits.float().mean().abs() > 32:
        head = model.get_output_embeddings()
        weight = head.weight.float()
        head.weight = torch.nn.Parameter((weight - weight.mean(0)).to(model.dtype))


def set_weights(model: Any, weights: dict[str, torch.Tensor]) -> None:
    for name, tensor in weights.items():
        model.get_parameter(name).detach().copy_(tensor)


def _cannot_load(name: str, error: Exception) -> InputError:
    if "gated" in str(error).lower():
        return InputError(
            f"{name} is gated. Accept its licence at huggingface.co/{name}, then set HF_TOKEN."
        )
    return InputError(f"Cannot load the model {name!r}: {str(error).splitlines()[0]}")
