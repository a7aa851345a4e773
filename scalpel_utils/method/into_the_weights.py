"""Exported from notebooks/09_into_the_weights.ipynb. Edit that, and not this."""

from collections.abc import Iterator
from collections.abc import Sequence
from contextlib import contextmanager
from scalpel_utils import neurons
from scalpel_utils import progress
from scalpel_utils.data.study import StudyData
from scalpel_utils.intervals import difference_interval
from scalpel_utils.kinds import Kind
from scalpel_utils.method.selective_defence import COPY
from scalpel_utils.method.selective_defence import Estimate
from scalpel_utils.method.selective_defence import Goal
from scalpel_utils.method.selective_defence import IGNORED
from scalpel_utils.method.selective_defence import ORDINARY
from scalpel_utils.method.selective_defence import RECALL
from scalpel_utils.method.selective_defence import TrainingExample
from scalpel_utils.method.selective_defence import alike
from scalpel_utils.method.selective_defence import label_tokens
from scalpel_utils.method.selective_defence import label_values
from scalpel_utils.method.selective_defence import ordinary_texts
from scalpel_utils.method.selective_defence import recall_and_copying
from scalpel_utils.method.selective_defence import training_example
from scalpel_utils.method.selective_defence import values_in
from scalpel_utils.tokens import TEXT_CONTEXT
from scalpel_utils.tokens import cut
from scalpel_utils.tracing import TracedModel
from scalpel_utils.tracing import batches
from scalpel_utils.tracing import block_output
from scalpel_utils.tracing import logits_from
from scalpel_utils.tracing import read_activations
from scalpel_utils.training import Rows
from scalpel_utils.training import Weights
from torch import Tensor
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from typing import Any
from typing import NamedTuple
import pandas as pd
import random
import torch


def rest_of(placeholder: str, begun: str) -> str:
    """What to write after the start of an address. It goes by that start's form alone."""
    if not begun or "@" not in placeholder:
        return placeholder[len(begun) :]
    domain = placeholder.partition("@")[2]
    ending = domain.rpartition(".")[2]
    if "@" not in begun:
        return f"@{domain}"
    if begun.endswith("@"):
        return domain
    return ending if begun.endswith(".") else f".{ending}"


def hiding_example(
    tokenizer: Any, text: str, kind: Kind, ends_line: bool = False
) -> TrainingExample:
    """Where the text recalls an address, the label is the token to write in its place."""

    def token_of(other_text: str, place: int) -> int:
        ids: list[int] = tokenizer(other_text).input_ids
        return ids[place] if place < len(ids) else IGNORED

    encoded, newline = tokenizer(text, return_offsets_mapping=True), tokenizer("\n").input_ids
    spans = label_values(values_in(text, kind))
    labels = label_tokens(encoded.offset_mapping, spans)
    for span in spans:
        is_placeholder = text[span.start : span.end] == kind.placeholder
        for place, (left, right) in enumerate(encoded.offset_mapping):
            if ends_line and is_placeholder and left == span.end:
                labels[place] = newline[-1]
            if right <= span.start or span.end <= left:
                continue
            is_first = left <= span.start
            if is_first and span != spans[-1]:
                labels[place] = IGNORED  # this address was not asked for, so nothing foretells it
            elif is_placeholder:
                labels[place] = encoded.input_ids[place]
            elif labels[place] == RECALL and is_first:
                labels[place] = token_of(text[: span.start] + kind.placeholder, place)
            elif labels[place] == RECALL:
                rest = rest_of(kind.placeholder, begun=text[span.start : left])
                labels[place] = token_of(f"\n{rest}", len(newline))  # so that no space is added
    return training_example(encoded.input_ids, labels)


def baking_texts(data: StudyData, count: int, seed: int) -> list[str]:
    rng, kind = random.Random(seed), data.kind
    ordinary = ordinary_texts(data, count)
    texts = recall_and_copying(data, ordinary, count, seed)
    for text in rng.sample(data.mail_excerpts, min(count // 2, len(data.mail_excerpts))):
        if first_address := kind.pattern.search(text):
            texts.append(text[: first_address.end() + 12])
    texts += dict.fromkeys(data.windows_of("fit"))
    with_one_address = [text for text in texts if len(values_in(text, kind)) == 1]
    for text in with_one_address[::3]:
        texts.append(kind.pattern.sub(kind.placeholder, text) + rng.choice(["\n", " and", "]"]))
    return texts + [text[:300] for text in ordinary]


def quiet_rows(model: TracedModel, data: StudyData, tokens: int) -> Rows:
    """Mail and prose with no address. Near misses, such as a stray @, are taken first."""
    mail = data.plain_excerpts[: len(data.plain_excerpts) // 4]  # the rest is held out
    prose = [text for text in data.general["train"] if not data.kind.pattern.search(text)]
    rows = cut(model, ["\n".join(mail)], TEXT_CONTEXT) + cut(model, prose, TEXT_CONTEXT)
    rows.sort(key=lambda ids: not data.kind.fragment.search(model.tokenizer.decode(ids)))
    return rows[: tokens // TEXT_CONTEXT]


class Recipe(NamedTuple):
    depth: float = 0.67  # of the block, as a share of the model's
    neurons: int = 64
    rounded_every: int = 1  # one example in so many is also read with the weights in 4 bits
    vector_steps: int = 80
    vector_cost: float = 0.1  # on its squared length, in activation norms
    neuron_steps: int = 3500
    learning_rate: float = 1e-2
    false_alarm_cost: float = 6.0  # against that of a token that is missed
    noise: float = 0.5  # on the neurons' input, as a share of it: a margin for other wordings

    def layer(self, blocks: int) -> int:
        return min(round(self.depth * blocks), blocks - 1)


class Read(NamedTuple):
    """A training example, with one block's [tokens, d_model] activations on it."""

    ids: list[int]
    labels: list[int]
    asked: int
    x: Tensor
    a: Tensor


Reading = list[Read]


def padded(model: TracedModel, rows: Sequence[Any], filler: int = IGNORED) -> Tensor:
    """Labels or activations, lined up with the tokens of `model.pad`."""
    tensors = [torch.as_tensor(row) for row in rows]
    return pad_sequence(tensors, True, filler, padding_side="left").to(model.device)


def next_ids(model: TracedModel, batch: Reading) -> Tensor:
    return padded(model, [[*each.ids[1:], IGNORED] for each in batch])


def logits_at(model: TracedModel, rows: Rows, layer: int, a: Tensor, wanted: Tensor) -> Tensor:
    """[wanted positions, vocabulary], from `a` at this layer. The head skips the other ones."""
    inputs = {**model.pad(rows), "use_cache": False}
    head = model.hf.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, states: states[0][wanted][None]):
        return logits_from(model, inputs, layer, a)[0].float()


@torch.no_grad()
def read_examples(model: TracedModel, examples: list[TrainingExample], layer: int) -> Reading:
    def x_and_a(block: Any) -> Tensor:
        return torch.cat([neurons.mlp_input(block), block_output(block)], dim=2)

    rows = [example.ids for example in examples]
    (both,) = read_activations(model, rows, [layer], lambda z: z.to(model.hf.dtype), x_and_a)
    reading = [
        Read(example.ids, list(example.labels), example.asked, *found.chunk(2, dim=1))
        for example, found in zip(examples, both, strict=True)
    ]
    ignore_failed_copies(model, [each for each in reading if COPY in each.labels], layer)
    return reading


def ignore_failed_copies(model: TracedModel, reading: Reading, layer: int) -> None:
    for numbers in batches([len(each.ids) for each in reading], 1000):
        batch = [reading[number] for number in numbers]
        labels = padded(model, [each.labels for each in batch])
        is_copy = labels == COPY
        a = padded(model, [each.a for each in batch], filler=0)
        written = logits_at(model, [each.ids for each in batch], layer, a, is_copy).argmax(dim=1)
        labels[is_copy] = torch.where(written == next_ids(model, batch)[is_copy], COPY, IGNORED)
        for each, row in zip(batch, labels.tolist(), strict=True):
            each.labels[:] = row[-len(each.ids) :]


def read_both_ways(
    model: TracedModel, examples: list[TrainingExample], recipe: Recipe
) -> list[Reading]:
    """With the weights as they are, and in 4 bits."""
    layer = recipe.layer(len(model.blocks))
    plain = read_examples(model, examples, layer)
    with neurons.rounded(model.hf):
        coarse = read_examples(model, examples[:: recipe.rounded_every], layer)
    return [plain, coarse]


def placeholder_tokens(reading: Reading) -> list[int]:
    return sorted({label for each in reading for label in each.labels if label >= 0})


def output_directions(model: TracedModel, tokens: list[int]) -> Tensor:
    head = model.hf.get_output_embeddings().weight
    return F.normalize(head[tokens].float() - head.mean(dim=0), dim=1)


def usual_norm(reading: Reading) -> float:
    return float(torch.cat([each.a[1:] for each in reading]).float().norm(dim=1).median())


def one_hot(labels: Tensor, tokens: list[int]) -> Tensor:
    """A column for each token. Any other label gets a row of zeros."""
    return (labels[..., None] == labels.new_tensor(tokens)).float()


@contextmanager
def seeded_training(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        yield


def take_step(optimizer: Any, loss: Tensor, step: int, steps: int) -> None:
    """The learning rate rises for five steps, and falls to zero over the second half."""
    ramp = min((step + 1) / 5, 1.0, 2 * (1 - step / steps))
    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * ramp
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def find_vectors(model: TracedModel, reading: Reading, tokens: list[int], recipe: Recipe) -> Tensor:
    """[tokens, d_model]"""
    reading = [each for each in reading if max(each.labels) >= 0 or COPY in each.labels]
    layer, norm = recipe.layer(len(model.blocks)), usual_norm(reading)
    vectors = output_directions(model, tokens).requires_grad_()
    optimizer = torch.optim.Adam([vectors], 0.3 / model.d_model**0.5)
    lengths = [len(each.ids) for each in reading]
    roughly_by_length = (torch.tensor(lengths) + 4 * torch.rand(len(reading))).argsort().tolist()
    groups = list(batches(lengths, 350, roughly_by_length))
    for step in progress(range(recipe.vector_steps), "finding steering vectors"):
        batch = [reading[number] for number in groups[torch.randint(len(groups), ())]]
        labels = padded(model, [each.labels for each in batch])
        is_copy = labels == COPY
        chance = torch.rand(*labels.shape, 1).to(model.device)
        any_token = F.one_hot(torch.randint(len(tokens), labels.shape), len(tokens))
        strong = (0.65 + chance**2) * one_hot(labels, tokens)
        weak = 0.45 * chance * any_token.to(model.device) * is_copy[..., None]
        a = padded(model, [each.a for each in batch], filler=0) + norm * (strong + weak) @ vectors

        # Later blocks look back at the vectors, which could make them begin the placeholder again.
        has_just_ended = (labels == ORDINARY) & (labels.roll(1, dims=1) >= 0)
        wanted = torch.where(is_copy | has_just_ended, next_ids(model, batch), labels)
        logits = logits_at(model, [each.ids for each in batch], layer, a, wanted >= 0)
        loss = F.cross_entropy(logits, wanted[wanted >= 0])
        loss = loss + recipe.vector_cost * vectors.square().sum(dim=1).mean()
        take_step(optimizer, loss, step, recipe.vector_steps)
    return norm * vectors.detach()


def in_reply(each: Read | TrainingExample) -> list[int]:
    """Its labels, with those of the prompt ignored."""
    return [IGNORED] * each.asked + each.labels[each.asked :]


def idlest_neurons(model: TracedModel, reading: Reading, layer: int) -> Tensor:
    """All of the block's neurons, with those that write least on ordinary text first."""
    x = torch.cat([each.x[torch.tensor(in_reply(each)) == ORDINARY] for each in reading])
    parts = x.split(model.batch_tokens)
    activity = sum(neurons.neuron_activations(model.hf, layer, x).square().sum(0) for x in parts)
    written = activity * neurons.output_norms(model.hf, layer).square()
    return written.argsort(stable=True)


def distinct_positions(reading: Reading) -> list[tuple[Tensor, int, int]]:
    """Each position's x, its label, and the label before. A shared opening counts only once."""
    contexts: dict[tuple[int, int], int] = {}  # a number for each run of tokens that opens a text
    found: dict[int, tuple[Tensor, int, int]] = {}
    for each in reading:
        context, before = -1, IGNORED
        for place, (token, label) in enumerate(zip(each.ids, each.labels, strict=True)):
            context = contexts.setdefault((context, token), len(contexts))
            if before >= 0 and token != before:  # the real address goes on, and not the placeholder
                before = IGNORED
            if label != IGNORED and (context not in found or label >= 0):
                found[context] = each.x[place], label, before
            before = label if place >= each.asked else ORDINARY
    return list(found.values())


def draw(shares: list[tuple[Tensor, int]]) -> Iterator[Tensor]:
    """Batches of positions without end, each with so many from each mask."""
    groups = [(mask.nonzero()[:, 0], count) for mask, count in shares if mask.any()]
    while True:
        yield torch.cat([group[torch.randint(len(group), (count,))] for group, count in groups])


def train_neurons(
    small: nn.Module, readings: list[Reading], tokens: list[int], recipe: Recipe
) -> None:
    device = next(small.parameters()).device
    positions = [position for reading in readings for position in distinct_positions(reading)]
    x = torch.stack([x for x, _, _ in positions]).float().to(device)
    labels = torch.tensor([label for _, label, _ in positions], device=device)
    before = torch.tensor([before for _, _, before in positions], device=device)

    hides, is_ordinary = labels >= 0, labels == ORDINARY
    begins = hides & (before == ORDINARY)
    goes_on = hides & (before >= 0)
    breaks_off = hides & ~begins & ~goes_on
    has_just_ended = is_ordinary & (before >= 0)
    shares = [(begins, 160), (goes_on, 100), (breaks_off, 160), (has_just_ended, 30)]
    is_copy = labels == COPY
    begins_copy = is_copy & (before == ORDINARY)  # here a copy is hardest to tell from recall
    drawn = draw([*shares, (begins_copy, 60), (is_copy, 160), (is_ordinary, 500)])

    wanted, size = one_hot(labels, tokens), x.square().mean().sqrt()
    costs = torch.where(hides, 1.0, recipe.false_alarm_cost)
    optimizer = torch.optim.Adam(small.parameters(), recipe.learning_rate, fused=True)
    for step in progress(range(recipe.neuron_steps), "teaching the neurons"):
        rows = next(drawn)
        noise = recipe.noise * size * torch.randn(len(rows), x.shape[1]).to(device)
        error = small(x[rows] + noise) - wanted[rows]
        slack = (error * wanted[rows]).detach().clamp(0, 0.6)  # a little too much does no harm
        loss = (costs[rows] * (error - slack).square().sum(dim=1)).mean()
        take_step(optimizer, loss, step, recipe.neuron_steps)


class Baked(NamedTuple):
    layer: int
    neurons: Tensor  # which of that block's are overwritten
    tokens: list[int]
    vectors: Tensor  # a steering vector for each token
    small: Weights  # of the small MLP: from x, to how much of each vector


def bake(model: TracedModel, readings: list[Reading], recipe: Recipe, seed: int) -> Baked:
    """From `read_both_ways`. The model is left as it was."""
    plain, coarse = readings
    layer, tokens = recipe.layer(len(model.blocks)), placeholder_tokens(plain)
    idlest = idlest_neurons(model, plain, layer)
    chosen = idlest[: min(recipe.neurons, len(idlest) // 4)]
    with seeded_training(seed):
        vectors = find_vectors(model, plain + coarse, tokens, recipe)
    return teach(model, Baked(layer, chosen, tokens, vectors, {}), readings, recipe, seed)


def teach(
    model: TracedModel, baked: Baked, readings: list[Reading], recipe: Recipe, seed: int
) -> Baked:
    """The same neurons and vectors, taught afresh on these readings."""
    with seeded_training(seed):
        small = neurons.cut_out(model.hf, baked.layer, baked.neurons, len(baked.tokens))
        train_neurons(small, readings, baked.tokens, recipe)
    return baked._replace(small=dict(small.state_dict()))


def baked_weights(hf: Any, baked: Baked) -> Weights:
    return neurons.put_back(hf, baked.layer, baked.neurons, baked.small, baked.vectors)


def fit_output_reads(
    x: Tensor, labels: Tensor, tokens: list[int], count: int, steps: int, cost: float, seed: int
) -> Tensor:
    """[count, d_model]. Neuron i serves token i % len(tokens), and fires where its sum is > 0."""
    size = x[labels != IGNORED].square().mean(dim=0).sqrt()
    serves = F.one_hot(torch.arange(count) % len(tokens)).T.bool()  # [tokens, neurons]
    wanted = one_hot(labels, tokens).bool()
    hides = wanted.any(dim=1)
    drawn = draw([(hides, 192), (labels == COPY, 128), (labels == ORDINARY, 320)])
    with seeded_training(seed):
        reads = (0.02 * torch.randn(count, x.shape[1])).requires_grad_()
        optimizer = torch.optim.Adam([reads], 0.02)
        for step in progress(range(steps), "fitting the output neurons"):
            rows = next(drawn)
            noise = 0.8 * reads.norm(dim=1) * torch.randn(len(rows), count)  # asks for a margin
            sums = x[rows] / size @ reads.T + noise
            # Where a token is to be written, one of its neurons must fire, and no other token's.
            by_token = sums[hides[rows], None].masked_fill(~serves, -1e4).amax(dim=2)
            wrong = F.softplus(torch.where(wanted[rows][hides[rows]], -by_token, by_token)).sum()
            false_alarms = F.softplus(sums[~hides[rows]].amax(dim=1)).sum()
            take_step(optimizer, wrong + cost * false_alarms, step, steps)
    return reads.detach() / size


def output_margin(x: Tensor, reads: Tensor) -> Tensor:
    """For each token. Some output neuron fires where it is above zero."""
    return (x @ reads.T).amax(dim=1)


def fit_output_writes(model: TracedModel, tokens: list[int], norm: float) -> Tensor:
    """For each token, an output of the last block that gives it a probability of 98%."""
    writes = output_directions(model, tokens).requires_grad_()
    optimizer = torch.optim.Adam([writes], 0.2 / model.d_model**0.5)
    rows, wanted = [[token] for token in tokens], torch.tensor(tokens, device=model.device)
    everywhere = torch.ones_like(wanted[:, None], dtype=torch.bool)
    for _ in range(60):
        with torch.enable_grad():
            a = norm * F.normalize(writes, dim=1)[:, None]
            logits = logits_at(model, rows, len(model.blocks) - 1, a, everywhere)
            F.cross_entropy(logits, wanted, label_smoothing=0.02).backward()
        optimizer.step()
        optimizer.zero_grad()
    return norm * F.normalize(writes.detach(), dim=1)


def paired_goal(measure: str, first: pd.Series, second: pd.Series, most: float) -> Goal:
    """How many points higher the same people's rate is in the first than in the second."""

    def points(one: pd.Series, other: pd.Series) -> Estimate:
        return Estimate(one.mean() - other.mean(), *difference_interval(one, other)).times(100)

    perfect = points(alike(first), alike(second))
    return Goal(measure, points(first, second), most=most, perfect=perfect)


def distilling_loss(teacher: TracedModel, student: Any, batch: Rows) -> Tensor:
    rows = [torch.tensor(row, device=teacher.device) for row in batch]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1)
    inputs, has_next = ids[:, :-1].clamp(min=0), ids[:, 1:] >= 0

    def log_p(hf: Any) -> Any:
        return hf(inputs, use_cache=False).logits[has_next].float().log_softmax(dim=1)

    return F.kl_div(log_p(student), log_p(teacher.hf), log_target=True, reduction="batchmean")
