"""A shuffled stream of single-token activations, with one buffer in memory at a time."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ._internal.base.errors import InputError
from ._internal.data import pile, sources
from ._internal.data.context import Context
from .devices import spread
from .texts import cut
from .tracing import TracedModel, read_layers

SINK_FACTOR = 10  # a token this many times the median norm would dominate the squared error
STREAMED_CHARACTERS = 8000


def token_activations(
    layers: list[int],
    model: TracedModel,
    sequences: list[list[int]],
    device: torch.device | str = "cpu",
) -> list[dict[str, Tensor]]:
    """For each layer, [tokens, d_model], without padding, first positions and sink tokens."""
    found: list[list[Tensor]] = [[] for _ in layers]
    rows = max(1, model.batch_tokens // max(map(len, sequences)))
    for start in range(0, len(sequences), rows):
        inputs = model.pad(sequences[start : start + rows])
        wanted = inputs["position_ids"] > 0  # padding and each row's first token have position 0
        for parts, a in zip(found, read_layers(model, inputs, layers), strict=True):
            parts.append(a[wanted].to(device))
    return [{"a": _without_sinks(torch.cat(parts))} for parts in found]


def _without_sinks(a: Tensor) -> Tensor:
    norms = a.norm(dim=1)
    return a[norms < SINK_FACTOR * norms.median()]


@dataclass(frozen=True, repr=False)
class ActivationStream:
    """Training batches for one layer. The order depends on the seed alone."""

    run: Context
    model: TracedModel
    layer: int
    buffers: list[list[list[int]]]  # the token sequences that fill each buffer
    sizes: list[int]  # activations in each buffer
    epochs: int | None = None  # in place of the profile's sae.epochs

    def for_epochs(self, epochs: int) -> "ActivationStream":
        return replace(self, epochs=min(epochs, self._epochs))

    @property
    def _epochs(self) -> int:
        return self.epochs or self.run.settings.sae.epochs

    @property
    def cache_key(self) -> Any:
        plan = self.run.settings.sae
        order = (self._epochs, plan.batch_size, self.run.settings.seed)
        return self.model, self.layer, self.buffers, self.sizes, order

    def __len__(self) -> int:
        plan = self.run.settings.sae
        return self._epochs * sum(size // plan.batch_size for size in self.sizes)

    def batches(self, start: int = 0) -> Iterator[Tensor]:
        plan, step = self.run.settings.sae, 0
        generator = torch.Generator().manual_seed(self.run.settings.seed)
        for _ in range(self._epochs):
            for sequences, size in zip(self.buffers, self.sizes, strict=True):
                order = torch.randperm(size, generator=generator)
                whole = order[: size - size % plan.batch_size].view(-1, plan.batch_size)
                wanted, step = whole[max(0, start - step) :], step + len(whole)
                if len(wanted):
                    (a,) = _stored(self.run, self.model, [self.layer], sequences)
                    a = a.to(self.model.device)
                    yield from (a[rows] for rows in wanted.to(a.device))


class _PileStream(ActivationStream):
    """The same, from text that is streamed. Nothing is stored, so each epoch runs the model."""

    @property
    def cache_key(self) -> Any:
        text = sources.identify(self.run.data_dir)["pile"], self.run.data.people
        return super().cache_key, text, self.run.settings.sae.context

    def batches(self, start: int = 0) -> Iterator[Tensor]:
        plan, step = self.run.settings.sae, 0
        generator = torch.Generator().manual_seed(self.run.settings.seed)
        for _ in range(self._epochs):
            stream = self._sequences()
            for size in self.sizes:
                sequences = list(islice(stream, -(-size // (plan.context - 1))))
                whole = torch.randperm(size, generator=generator).view(-1, plan.batch_size)
                wanted, step = whole[max(0, start - step) :], step + len(whole)
                if len(wanted):
                    device = self.model.device
                    a = token_activations([self.layer], self.model, sequences, device)[0]["a"]
                    # A few tokens come twice, in place of the sinks that were left out.
                    yield from (a[rows] for rows in (wanted % len(a)).to(device))

    def _sequences(self) -> Iterator[list[int]]:
        lead, plan = self.model.start_ids, self.run.settings.sae
        body, count = plan.context - len(lead), 0
        for text in pile.documents_without(self.run.data_dir, self.run.data.people):
            # The start of each document only, so that no long one fills a buffer.
            text = text[:STREAMED_CHARACTERS]
            ids = self.model.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            for i in range(0, len(ids) - body + 1, body):
                count += plan.context - 1
                yield lead + ids[i : i + body]
        raise InputError(f"The Pile ran out after {count:,} tokens. Lower sae.streamed_tokens.")


def activation_streams(
    run: Context, model: TracedModel, layers: list[int]
) -> dict[int, ActivationStream]:
    """Run the SAE's text through the model once, keeping these layers' activations on disk."""
    plan, data, layers = run.settings.sae, run.data, sorted(set(layers))
    if plan.streamed_tokens:
        size = plan.buffer_tokens - plan.buffer_tokens % plan.batch_size
        equal = [size] * (plan.streamed_tokens // size)
        return {layer: _PileStream(run, model, layer, [], equal) for layer in layers}
    sequences = cut(model, data.general["train"], plan.context, run.settings.data.general_tokens)
    sequences += [row[: plan.context] for row in model.tokenizer(data.mail_excerpts).input_ids]
    random.Random(run.settings.seed).shuffle(sequences)
    count = -(-len(sequences) * plan.context // plan.buffer_tokens)
    buffers = [sorted(sequences[i::count], key=len) for i in range(count)]
    sizes = spread(
        lambda buffer: [len(a) for a in _stored(run, model, layers, buffer)],
        buffers,
        "reading activations",
    )
    if min(map(min, sizes)) < plan.batch_size:
        raise InputError(
            f"A buffer holds only {min(map(min, sizes))} activations, less than sae.batch_size. "
            "Lower it, or raise data.general_tokens."
        )
    return {
        layer: ActivationStream(run, model, layer, buffers, [size[i] for size in sizes])
        for i, layer in enumerate(layers)
    }


def _stored(
    run: Context, model: TracedModel, layers: list[int], sequences: list[list[int]]
) -> list[Tensor]:
    found = run.store.cached_each("activations", token_activations, layers, model, sequences)
    return [each["a"] for each in found]
