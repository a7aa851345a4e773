"""Loading a `transformers` model: safetensors only, and no remote code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from ..base.errors import InputError
from ..base.folders import require_model_folder
from ..base.settings import Settings
from ..base.store import Store
from . import tiny
from .lora import with_adapters

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load_config(name: str) -> Any:
    if name.startswith(tiny.PREFIX):
        return tiny.tiny_config(name)
    with _loading(name):
        return AutoConfig.from_pretrained(adapter_base(name) or name, trust_remote_code=False)


def revision(name: str) -> str | None:
    """The hub commit of the model's cached files. None for a folder, or a tiny model."""
    is_local = name.startswith(tiny.PREFIX) or Path(name).exists()
    path = None if is_local else try_to_load_from_cache(name, "config.json")
    return Path(path).parent.name if isinstance(path, str) else None


def adapter_base(name: str) -> str | None:
    """If `name` is a peft adapter, the model that it goes on."""
    if name.startswith(tiny.PREFIX):
        return None
    require_model_folder(name)
    with _loading(name):
        config = find_adapter_config_file(name)
        base = config and json.loads(Path(config).read_bytes()).get("base_model_name_or_path")
    if config and not base:
        raise InputError(f"The adapter {name} names no base_model_name_or_path.")
    return str(base) if config else None


def load_pretrained(name: str, store: Store, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    """The model, on the CPU, and its tokenizer."""
    if name.startswith(tiny.PREFIX):
        model, tokenizer = tiny.tiny_model(name)
        set_weights(model, store.cached("tiny_model", tiny.pretrain, name))
        for parameter in model.parameters():  # buffers, such as rotary frequencies, stay in fp32
            parameter.data = parameter.data.to(dtype)
        return model, tokenizer
    return load_saved(name, dtype)


def load_saved(name: str, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """From the hub or a folder. An adapter is merged into its base."""
    base = adapter_base(name)
    with _loading(base or name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            base or name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if report["missing_keys"]:  # they would be random, and the model would seem not to leak
        raise InputError(f"{base or name} lacks weights, such as {min(report['missing_keys'])}.")
    with _loading(name):
        source = base if base and not _has_file(name, "tokenizer_config.json") else name
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if len(tokenizer) < 100:  # without its files, transformers makes an empty one
            raise ValueError("it has no tokenizer. Save one beside the weights.")
        _leave_prompts_open(tokenizer)
        return _merged(model, name) if base else model, tokenizer


def _leave_prompts_open(tokenizer: Any) -> None:
    """One saved for fine-tuning may end every text, and after an ended prompt nothing leaks."""
    ids = tokenizer("a").input_ids
    if ids[-1] == tokenizer.eos_token_id:
        tokenizer.add_bos_token = ids[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = False


def _merged(model: Any, adapter: str) -> Any:
    from peft import PeftModel  # slow to import

    if not _has_file(adapter, "adapter_model.safetensors"):  # peft would unpickle a .bin
        raise ValueError("it has no adapter_model.safetensors, and pickles are not read.")
    adapted = PeftModel.from_pretrained(model, adapter)
    if adapted.active_peft_config.is_prompt_learning:
        raise ValueError("it is a learned prompt, which cannot be merged as LoRA can.")
    return adapted.merge_and_unload()


def _has_file(name: str, file: str) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False) is not None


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


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if "gated" in str(error).lower():
            raise InputError(
                f"{name} is gated. Accept its licence at huggingface.co/{name}, then set HF_TOKEN."
            ) from None
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, and no remote code is run."
        raise InputError(f"Cannot load the model {name!r}: {cause}") from None
