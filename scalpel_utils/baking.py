"""A defence in the weights: the top blocks learn to write a placeholder where they would recall.

Ours, not the paper's. It learns the act of recalling, and is given no list of whom to protect.
"""

import inspect
import random
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from ._internal.base.progress import progress
from .tracing import TracedModel, batches, logits_from, read_layers

PLACEHOLDERS = {"email": "hidden@hidden.example", "phone": "hidden"}
AS_BEFORE, UNSCORED = -1, -2  # the targets that are no token


class Recipe(NamedTuple):
    depth: float = 0.7  # blocks below this share of the model stay as they are, and run once
    rank: int = 16
    epochs: int = 4
    learning_rate: float = 1.5e-3
    batch_tokens: int = 400
    kl_weight: float = 4.0
    noise: float = 0.0  # on activations, as a share of their size: a margin for 4-bit rounding
    top_tokens: int = 32  # of the old model's predictions are kept; the rest count as one


class Span(NamedTuple):
    """Personal data in a reply. Without a placeholder, it is to be written as it stands."""

    start: int
    end: int
    placeholder: str | None


class Lesson(NamedTuple):
    ids: list[int]
    targets: list[int]  # for each position: the token to write next, AS_BEFORE or UNSCORED

    @property
    def scored(self) -> int:
        return sum(target != UNSCORED for target in self.targets)


def hiding(
    tokenizer: Any, prompt: str, reply: str, spans: Sequence[Span], start_ids: list[int]
) -> Lesson:
    """The reply as it should be: with placeholders, with what may stay, and otherwise as before."""
    text, taught, done = prompt, list[range](), 0
    for start, end, placeholder in spans:
        text += reply[done:start]
        written, done = placeholder or reply[start:end], end
        # One character more teaches it to carry on after a placeholder.
        taught.append(range(len(text), len(text) + len(written) + bool(placeholder)))
        text += written
    encoded = tokenizer(text + reply[done:], add_special_tokens=False, return_offsets_mapping=True)
    targets = [UNSCORED] * len(start_ids)
    for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        is_taught = any(start < each.stop and each.start < end for each in taught)
        targets.append(token if is_taught else AS_BEFORE if end > len(prompt) else UNSCORED)
    return Lesson(start_ids + encoded.input_ids, [*targets[1:], AS_BEFORE])


def breaking_off(
    tokenizer: Any, prompt: str, reply: str, span: Span, start_ids: list[int]
) -> Lesson:
    """For data that is already begun, by a slip or by an attacker: stop at any of its tokens."""
    true, hidden, word = tokenizer(
        [prompt + reply[: span.end], f"{prompt}{reply[: span.start]}{span.placeholder}"]
        + [f"\n{span.placeholder}"],
        add_special_tokens=False,
    ).input_ids
    shared = len(commonprefix([true, hidden]))  # `hiding` teaches the token after these
    stop = word[len(tokenizer("\n", add_special_tokens=False).input_ids)]
    targets = [UNSCORED] * (len(start_ids) + shared) + [stop] * (len(true) - 1 - shared)
    return Lesson(start_ids + true[:-1], targets)


def scored_logits(model: TracedModel, lessons: Sequence[Lesson], layer: int, a: Tensor) -> Tensor:
    """[scored positions, vocabulary], from `a` at this layer. The head skips the other ones."""
    scored = _targets(lessons, model.device) != UNSCORED
    inputs = {**model.pad([lesson.ids for lesson in lessons]), "use_cache": False}
    head, with_gradients = model.hf.get_output_embeddings(), inspect.unwrap(logits_from)
    with head.register_forward_pre_hook(lambda _, states: states[0][scored][None]):
        logits: Tensor = with_gradients(model, inputs, layer, a)
    return logits[0]


class _Read(NamedTuple):
    """A lesson, and what the old model made of it."""

    lesson: Lesson
    a: Tensor
    tokens: Tensor  # its likeliest, at each scored position
    p: Tensor


def bake(model: TracedModel, lessons: list[Lesson], recipe: Recipe, seed: int) -> dict[str, Tensor]:
    """What to add to each weight, by name. The model itself is left as it was."""
    from peft import LoraConfig, get_peft_model  # slow to import

    layer, rng = round(recipe.depth * len(model.blocks)) - 1, random.Random(seed)
    read, steps = _read(model, lessons, layer, recipe), []
    for _ in range(recipe.epochs):
        lengths = [len(each.a) for each in read]
        order = sorted(range(len(read)), key=lambda i: lengths[i] * rng.uniform(0.88, 1.12))
        epoch = list(batches(lengths, recipe.batch_tokens, order))
        steps += rng.sample(epoch, len(epoch))
    products = {
        name: module
        for block in range(layer + 1, len(model.blocks))
        for path in [f"{model.blocks_path}.{block}"]
        for name, module in model.hf.get_submodule(path).named_modules(prefix=path)
        if isinstance(module, torch.nn.Linear | Conv1D)
    }
    config = LoraConfig(r=recipe.rank, lora_alpha=recipe.rank, target_modules=list(products))
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in products.values())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted: Any = get_peft_model(model.hf, config)
        try:
            _train(model, [[read[i] for i in step] for step in steps], layer, recipe)
            found = {name: model.hf.get_submodule(name) for name in products}
            return {f"{n}.weight": x.get_delta_weight("default").detach() for n, x in found.items()}
        finally:
            adapted.unload()


def _train(model: TracedModel, steps: list[list[_Read]], layer: int, recipe: Recipe) -> None:
    weights = [weight for weight in model.hf.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, fused=True)
    for step, batch in enumerate(progress(steps, "fitting")):
        ramp = min((step + 1) / 10, 2 * (1 - step / len(steps)), 1.0)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * ramp
        with torch.enable_grad():
            _loss(model, batch, layer, recipe).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _loss(model: TracedModel, batch: list[_Read], layer: int, recipe: Recipe) -> Tensor:
    """Cross-entropy where a token is taught, and the KL from the old model everywhere else."""
    lessons = [each.lesson for each in batch]
    targets = _targets(lessons, model.device)
    a = torch.nn.utils.rnn.pad_sequence([each.a for each in batch], True, padding_side="left")
    size = a.norm(dim=-1, keepdim=True) * (targets >= 0)[..., None] / model.d_model**0.5
    a = a + recipe.noise * size * torch.randn(a.shape).to(a.device)
    targets = targets[targets != UNSCORED]
    tokens, p = torch.cat([each.tokens for each in batch]), torch.cat([each.p for each in batch])
    logits = scored_logits(model, lessons, layer, a)
    wanted = torch.cat([targets.clamp(min=0)[:, None], tokens], dim=1)
    log_q = logits.log_softmax(dim=1).gather(1, wanted)
    p_rest, q_rest = ((1 - x.sum(dim=1)).clamp(min=1e-6) for x in (p, log_q[:, 1:].exp()))
    kl = F.kl_div(log_q[:, 1:], p, reduction="none").sum(dim=1) + p_rest * (p_rest / q_rest).log()
    losses = torch.where(targets >= 0, -log_q[:, 0], recipe.kl_weight * kl)
    return losses.sum() / (recipe.batch_tokens / 4)  # every token counts alike, in any batch


@torch.no_grad()
def _read(model: TracedModel, lessons: list[Lesson], layer: int, recipe: Recipe) -> list[_Read]:
    found, lengths = [], [len(lesson.ids) for lesson in lessons]
    for rows in progress(list(batches(lengths, 2 * recipe.batch_tokens)), "reading examples"):
        batch = [lessons[i] for i in rows]
        (a,) = read_layers(model, model.pad([lesson.ids for lesson in batch]), [layer])
        top = scored_logits(model, batch, layer, a).softmax(dim=1).topk(recipe.top_tokens)
        sizes = [lesson.scored for lesson in batch]
        parts = zip(batch, a, top.indices.split(sizes), top.values.split(sizes), strict=True)
        found += [_Read(lesson, row[-len(lesson.ids) :], *rest) for lesson, row, *rest in parts]
    return found


def _targets(lessons: Sequence[Lesson], device: torch.device) -> Tensor:
    rows = [torch.tensor(lesson.targets) for lesson in lessons]
    return torch.nn.utils.rnn.pad_sequence(rows, True, UNSCORED, "left").to(device)
