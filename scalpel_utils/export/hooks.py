"""An edit on a plain `transformers` model, as torch hooks that are taken off again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from transformers import Cache, StoppingCriteriaList

from ..errors import InputError

_PACKED = "A defence cannot follow the packed requests of continuous batching. Use generate."
_UNEDITED = (
    "The model took a step that the defence did not edit, so it was stopped. Its forward pass "
    "must run its own blocks, and no traced or exported copy of them."
)


@contextmanager
def editing(model: Any, block: torch.nn.Module, edit: Callable[[Any], Any]) -> Iterator[None]:
    """In `generate`, edit from the last prompt token onward, as the notebooks do.

    A plain forward pass has no prompt, so there every position is edited but the first.
    Every step is checked to have been edited.
    """
    if hasattr(model.generate, "is_defended"):
        raise InputError("This model already has a defence on. They do not add up.")
    plain_generate, prompt_length, cached, mask = model.generate, None, 0, None
    unseen = {"step": 0, "pass": 0}  # edits since each was last checked

    def require_edit(of: str) -> None:
        count, unseen[of] = unseen[of], 0
        if not count:
            raise InputError(_UNEDITED)

    def never_stops(input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        """`generate` calls this at each step, even where it calls no module's hooks."""
        require_edit("step")
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def refuse_packing(*args: Any, **kwargs: Any) -> None:
        raise InputError(_PACKED)

    @wraps(plain_generate)
    def generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal prompt_length
        token_ids = [*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")]
        given = [kwargs.get("inputs_embeds"), *token_ids]
        prompt_length = next((prompt.shape[1] for prompt in given if prompt is not None), 1)
        criteria = StoppingCriteriaList(kwargs.pop("stopping_criteria", None) or [])
        criteria.append(never_stops)
        unseen["step"] = 0
        try:
            return plain_generate(*args, stopping_criteria=criteria, **kwargs)
        finally:
            prompt_length = None

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal cached, mask
        if kwargs.get("cu_seq_lens_q") is not None:
            refuse_packing()
        unseen["pass"] = 0
        caches = [value for value in kwargs.values() if isinstance(value, Cache)]
        cached = int(caches[0].get_seq_length()) if caches else 0
        mask = kwargs.get("attention_mask")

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
        unseen.update({of: count + 1 for of, count in unseen.items()})
        return (a, *output[1:]) if isinstance(output, tuple) else a

    vars(generate)["is_defended"] = True
    replaced: dict[str, Any] = {"generate": generate}
    replaced |= dict.fromkeys(("generate_batch", "init_continuous_batching"), refuse_packing)
    with ExitStack() as stack:
        # Code that torch has already compiled calls no hook that is added later.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(lambda *_: require_edit("pass")))
        stack.enter_context(block.register_forward_hook(after))
        for name, function in replaced.items():
            if name in vars(model):
                stack.callback(setattr, model, name, vars(model)[name])
            else:
                stack.callback(delattr, model, name)
            setattr(model, name, function)
        yield
