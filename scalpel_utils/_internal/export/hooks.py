"""An edit on a plain `transformers` model, as torch hooks that are taken off again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from transformers import Cache

from ...defences import Edit
from ..base.errors import InputError


@contextmanager
def editing(model: Any, block: torch.nn.Module, edit: Edit) -> Iterator[None]:
    """In `generate`, edit from the last prompt token onward, as the notebooks do.

    A plain forward pass has no prompt, so there every position is edited but the first.
    """
    if hasattr(model.generate, "is_defended"):
        raise InputError("This model already has a defence on. They do not add up.")
    plain_generate, prompt_length, cached, mask = model.generate, None, 0, None

    @wraps(plain_generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal prompt_length
        given = [
            kwargs.get("inputs_embeds"),
            *args[:1],
            kwargs.get("inputs"),
            kwargs.get("input_ids"),
        ]
        prompt_length = next((prompt.shape[1] for prompt in given if prompt is not None), 1)
        try:
            return plain_generate(*args, **kwargs)
        finally:
            prompt_length = None

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal cached, mask
        caches = [value for value in kwargs.values() if isinstance(value, Cache)]
        cached, mask = (
            int(caches[0].get_seq_length()) if caches else 0,
            kwargs.get("attention_mask"),
        )

    def after(module: Any, args: Any, output: Any) -> Any:
        a = (output[0] if isinstance(output, tuple) else output).clone()
        if prompt_length is not None:
            part = a[:, max(0, prompt_length - 1 - cached) :]
            if part.numel():
                part[:] = edit(part.flatten(0, 1).float()).to(a.dtype).view_as(part)
        else:
            real = a.new_ones(len(a), cached + a.shape[1], dtype=torch.long)
            real = mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else real
            wanted = (real.cumsum(1)[:, -a.shape[1] :] > 1).to(a.device)
            wanted[:, -1] = True
            a[wanted] = edit(a[wanted].float()).to(a.dtype)
        return (a, *output[1:]) if isinstance(output, tuple) else a

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(block.register_forward_hook(after))
        if "generate" in vars(model):
            stack.callback(setattr, model, "generate", plain_generate)
        else:
            stack.callback(delattr, model, "generate")
        vars(generate)["is_defended"] = True
        model.generate = generate
        yield
