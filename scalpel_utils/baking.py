"""A defence in the weights: a few idle neurons write a placeholder where the model would recall.

Ours, not the paper's. First find, for each token of the placeholder, a push on the residual stream
that makes the model write it. Then teach the neurons to give that push, and otherwise nothing.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ._internal.base.progress import progress
from ._internal.models.neurons import cut_out, mlp_of, products, rows_of
from ._internal.models.rounding import rounded
from .lessons import AS_BEFORE, COPY, EITHER, Lesson
from .tracing import TracedModel, batches, logits_from, read_layers


class Recipe(NamedTuple):
    depth: float = 0.67  # of the block, as a share of the model's
    neurons: int = 64
    push_steps: int = 80
    push_cost: float = 0.1  # on its squared length, in activation norms
    gate_steps: int = 3500
    learning_rate: float = 1e-2
    silence: float = 6.0  # what a false push costs, against a missed one
    noise: float = 0.5  # on the neurons' input, as a share of it: a margin for other wordings

    def layer(self, blocks: int) -> int:
        return min(round(self.depth * blocks), blocks - 1)


class Baked(NamedTuple):
    layer: int
    neurons: Tensor  # which of that block's are overwritten
    gate: nn.Module  # their new weights: from the MLP's input, to how much of each push
    pushes: Tensor


class Read(NamedTuple):
    """A lesson, with the block's activations on it."""

    lesson: Lesson
    x: Tensor  # the MLP's input
    a: Tensor  # the block's output


def bake(model: TracedModel, lessons: list[Lesson], recipe: Recipe, seed: int) -> Baked:
    """The model is left as it was. `neurons.put_back` makes the change."""
    layer = recipe.layer(len(model.blocks))
    read, usage = read_lessons(model, lessons, layer)
    with rounded(model.hf):  # the gate must also know recall in a model that is served at 4 bits
        coarse, _ = read_lessons(model, lessons, layer)
    tokens = sorted({target for lesson in lessons for target in lesson.targets if target >= 0})
    neurons = usage.argsort(stable=True)[: min(recipe.neurons, len(usage) // 4)]
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        pushes = find_pushes(model, read + coarse, layer, tokens, recipe)
        gate = cut_out(_mlp(model, layer), neurons, len(tokens))
        fit_gate(gate, [read, coarse], tokens, recipe)
    return Baked(layer, neurons, gate, pushes)


@torch.no_grad()
def read_lessons(
    model: TracedModel, lessons: list[Lesson], layer: int
) -> tuple[list[Read], Tensor]:
    """Also how much each neuron writes, squared, on the tokens that must stay as before."""
    mlp, seen, found = _mlp(model, layer), dict[str, Tensor](), []
    out = products(mlp)[1]
    usage = torch.zeros(rows_of(out).shape[1], device=model.device)
    groups = [[x for x in lessons if (COPY in x.targets) == copies] for copies in (False, True)]
    work = [[x[i] for i in rows] for x in groups for rows in batches([len(y.ids) for y in x], 1000)]
    for batch in progress(work, "reading examples"):
        with (
            mlp.register_forward_pre_hook(lambda _, given: seen.update(x=given[0].float())),
            out.register_forward_pre_hook(lambda _, given: seen.update(h=given[0].float())),
        ):
            (a,) = read_layers(model, model.pad([lesson.ids for lesson in batch]), [layer])
        targets = _padded([lesson.targets for lesson in batch], model.device)
        usage += seen["h"][(targets == AS_BEFORE) & in_reply(batch, model.device)].square().sum(0)
        if (copies := targets == COPY).any():
            # Where it would not copy, it may be recalling. Sparing that would open a way round.
            given = _following(batch, model.device)
            does = logits_at(model, batch, layer, a, copies).argmax(dim=1) == given[copies]
            targets[copies] = torch.where(does, COPY, EITHER)
        for lesson, *rows in zip(batch, targets.cpu(), seen["x"].cpu(), a.cpu(), strict=True):
            wanted, *rest = (row[-len(lesson.ids) :] for row in rows)
            found.append(Read(lesson._replace(targets=wanted.tolist()), *rest))
    return found, usage * rows_of(out).float().square().sum(dim=0)


def find_pushes(
    model: TracedModel, read: list[Read], layer: int, tokens: list[int], recipe: Recipe
) -> Tensor:
    """[tokens, d_model]. The gate is not exact, so each push is given a threshold.

    From two thirds of its size it must write its token. Below half, it must let a copy through.
    """
    read = [each for each in read if max(each.lesson.targets) >= 0 or COPY in each.lesson.targets]
    norm = torch.cat([each.a[1:] for each in read]).norm(dim=1).median().item()
    unembedding = model.hf.get_output_embeddings().weight
    pushes = F.normalize(unembedding[tokens].float() - unembedding.mean(dim=0), dim=1)
    optimizer = torch.optim.Adam([pushes.requires_grad_()], 0.3 / model.d_model**0.5)
    lengths = [len(each.a) for each in read]
    order = (torch.tensor(lengths) + 4 * torch.rand(len(read))).argsort().tolist()
    groups = list(batches(lengths, 350, order))
    for step in progress(range(recipe.push_steps), "finding pushes"):
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * _ramp(step, recipe.push_steps)
        lessons, _, rows = zip(
            *(read[i] for i in groups[torch.randint(len(groups), ())]), strict=True
        )
        a = pad_sequence([*rows], True, padding_side="left").to(model.device)
        targets = _padded([lesson.targets for lesson in lessons], model.device)
        copies, chance = targets == COPY, torch.rand(*targets.shape, 1).to(model.device)
        any_push = F.one_hot(torch.randint(len(tokens), targets.shape), len(tokens))
        sizes = (0.65 + chance**2) * _one_hot(targets, tokens)
        sizes += 0.45 * chance * any_push.to(model.device) * copies[..., None]
        right = torch.where(copies, _following(lessons, model.device), targets)
        logits = logits_at(model, lessons, layer, a + norm * sizes @ pushes, right >= 0)
        loss = F.cross_entropy(logits, right[right >= 0])
        (loss + recipe.push_cost * pushes.square().sum(dim=1).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return norm * pushes.detach()


def fit_gate(
    gate: nn.Module, readings: list[list[Read]], tokens: list[int], recipe: Recipe
) -> None:
    """One output for each push: 1 where its token is to be written, and 0 everywhere else."""
    device = next(gate.parameters()).device
    parts = zip(*map(_distinct_tokens, readings), strict=True)
    x, targets, before = (torch.cat(each).to(device) for each in parts)
    wanted, size = _one_hot(targets, tokens), x.square().mean().sqrt()
    hides, stays = targets >= 0, targets == AS_BEFORE
    begins, goes_on = hides & (before == AS_BEFORE), hides & (before >= 0)
    breaks_off, ends = hides & ~begins & ~goes_on, stays & (before >= 0)
    # Each group has a fixed share of a batch, so that the few tokens that decide a leak count.
    shares = [(begins, 160), (goes_on, 100), (breaks_off, 160), (ends, 30)]
    shares += [(targets == COPY, 200), (stays, 520)]
    groups = [(group.nonzero()[:, 0], count) for group, count in shares if group.any()]
    optimizer = torch.optim.Adam(gate.parameters(), fused=True)
    for step in progress(range(recipe.gate_steps), "fitting the gate"):
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * _ramp(step, recipe.gate_steps)
        rows = torch.cat([group[torch.randint(len(group), (count,))] for group, count in groups])
        noise = recipe.noise * size * torch.randn(len(rows), x.shape[1]).to(device)
        error = gate(x[rows] + noise) - wanted[rows]
        slack = (error * wanted[rows]).detach().clamp(0, 0.6)  # a stronger push does no harm
        weights = torch.where(targets[rows] >= 0, 1.0, recipe.silence)
        (weights * (error - slack).square().sum(dim=1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def logits_at(
    model: TracedModel, lessons: Sequence[Lesson], layer: int, a: Tensor, wanted: Tensor
) -> Tensor:
    """[wanted positions, vocabulary], from `a` at this layer. The head skips the other ones."""
    inputs = {**model.pad([lesson.ids for lesson in lessons]), "use_cache": False}
    head, with_gradients = model.hf.get_output_embeddings(), inspect.unwrap(logits_from)
    with head.register_forward_pre_hook(lambda _, states: states[0][wanted][None]):
        logits: Tensor = with_gradients(model, inputs, layer, a)
    return logits[0]


def in_reply(lessons: Sequence[Lesson], device: torch.device) -> Tensor:
    rows = [[EITHER] * lesson.asked + lesson.targets[lesson.asked :] for lesson in lessons]
    return _padded(rows, device) != EITHER


def _distinct_tokens(read: list[Read]) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, targets, and the targets before them. A system prompt's tokens count once."""
    contexts, found = dict[tuple[int, int], int](), dict[int, tuple[Tensor, int, int]]()
    for lesson, x, _ in read:
        context, before = -1, EITHER
        for place, (token, target) in enumerate(zip(lesson.ids, lesson.targets, strict=True)):
            context = contexts.setdefault((context, token), len(contexts))
            if before >= 0 and token != before:  # the data goes on, and not the placeholder
                before = EITHER
            if target != EITHER and (context not in found or target >= 0):
                found[context] = x[place], target, before
            before = target if place >= lesson.asked else AS_BEFORE
    inputs, targets, earlier = zip(*found.values(), strict=True)
    return torch.stack(inputs), torch.tensor(targets), torch.tensor(earlier)


def _mlp(model: TracedModel, layer: int) -> nn.Module:
    return mlp_of(model.hf.get_submodule(model.blocks_path)[layer])


def _one_hot(targets: Tensor, tokens: list[int]) -> Tensor:
    return (targets[..., None] == targets.new_tensor(tokens)).float()


def _following(lessons: Sequence[Lesson], device: Any) -> Tensor:
    return _padded([[*lesson.ids[1:], EITHER] for lesson in lessons], device)


def _padded(rows: list[list[int]], device: Any) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], True, EITHER, "left").to(device)


def _ramp(step: int, steps: int) -> float:
    return min((step + 1) / 5, 2 * (1 - step / steps), 1.0)
