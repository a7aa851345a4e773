"""A shuffled stream of single-token activations, with one buffer in memory at a time."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .data import sources
from .data.study import Study, mentions_held_out
from .devices import spread
from .errors import InputError
from .tokens import cut
from .tracing import TracedModel, read_activations

SINK_FACTOR = 10  # a token this many times the median norm would dominate the squared error
STREAMED_CHARACTERS = 8000  # of each document, so that no long one fills a buffer


def token_activations(layers: list[int], model: TracedModel, rows: list[list[int]]) -> list[Tensor]:
    """For each layer, [tokens, d_model], without first positions and other attention sinks."""
    found = []
    for by_row in read_activations(model, rows, layers):
        a = torch.cat([row[1:] for row in by_row])
        norms = a.norm(dim=1)
        found.append(a[norms < SINK_FACTOR * norms.median()])
    return found


def pile_documents(study: Study) -> Iterator[str]:
    """The whole Pile in a fixed order, without its copy of Enron or any held-out address."""
    is_held_out = mentions_held_out(study.data.people)
    for row in sources.whole_pile(study.data_dir):
        if not sources.is_enron(row) and not is_held_out(row["text"]):
            yield row["text"]


@dataclass(frozen=True, repr=False)
class ActivationStream:
    """Training batches for one layer. The order depends on the seed alone."""

    study: Study
    model: TracedModel
    layer: int
    epochs: int
    sizes: list[int]  # activations in each buffer
    buffers: list[list[list[int]]]  # the token sequences of each; none if the Pile is streamed

    @property
    def cache_key(self) -> Any:
        settings = self.study.settings
        text: Any = self.buffers
        if not self.buffers:
            pile = sources.identify(self.study.data_dir)["pile"]
            text = pile, self.study.data.people, settings.sae.context
        order = self.epochs, self.sizes, settings.sae.batch_size, settings.seed
        return self.model, self.layer, text, order

    def __len__(self) -> int:
        return self.epochs * sum(size // self.study.settings.sae.batch_size for size in self.sizes)

    def batches(self, start: int = 0) -> Iterator[Tensor]:
        batch_size, step = self.study.settings.sae.batch_size, 0
        generator = torch.Generator().manual_seed(self.study.settings.seed)
        for _ in range(self.epochs):
            for size, rows in zip(self.sizes, self.buffers or self._streamed(), strict=True):
                order = torch.randperm(size, generator=generator)
                shuffled = order[: size - size % batch_size].view(-1, batch_size)
                wanted = shuffled[max(0, start - step) :]
                step += len(shuffled)
                if len(wanted):
                    a = self._read(rows).to(self.model.device)
                    # A streamed buffer gives a few tokens twice, in place of its sinks.
                    yield from (a[places] for places in (wanted % len(a)).to(a.device))

    def _read(self, rows: list[list[int]]) -> Tensor:
        if self.buffers:
            return _kept_on_disk(self.study, self.model, [self.layer], rows)[0]
        return token_activations([self.layer], self.model, rows)[0]

    def _streamed(self) -> Iterator[list[list[int]]]:
        context = self.study.settings.sae.context
        body = context - len(self.model.start_ids)

        def sequences() -> Iterator[list[int]]:
            for text in pile_documents(self.study):
                options = {"add_special_tokens": False, "verbose": False}
                ids = self.model.tokenizer(text[:STREAMED_CHARACTERS], **options).input_ids
                for start in range(0, len(ids) - body + 1, body):
                    yield self.model.start_ids + ids[start : start + body]
            raise InputError("The Pile ran out. Lower sae.streamed_tokens.")

        stream = sequences()
        for size in self.sizes:
            yield list(islice(stream, math.ceil(size / (context - 1))))


def activation_streams(
    study: Study, model: TracedModel, layers: list[int]
) -> dict[int, ActivationStream]:
    """Run the SAE's text through the model once, keeping these layers' activations on disk."""
    settings, data, layers = study.settings, study.data, sorted(set(layers))
    plan = settings.sae
    if plan.streamed_tokens:
        size = plan.buffer_tokens - plan.buffer_tokens % plan.batch_size
        equal = [size] * (plan.streamed_tokens // size)
        return {n: ActivationStream(study, model, n, plan.epochs, equal, []) for n in layers}

    sequences = cut(model, data.general["train"], plan.context, settings.data.general_tokens)
    sequences += [row[: plan.context] for row in model.tokenizer(data.mail_excerpts).input_ids]
    random.Random(settings.seed).shuffle(sequences)
    count = math.ceil(len(sequences) * plan.context / plan.buffer_tokens)
    buffers = [sorted(sequences[i::count], key=len) for i in range(count)]

    def sizes_of(rows: list[list[int]]) -> list[int]:
        return [len(a) for a in _kept_on_disk(study, model, layers, rows)]

    by_buffer = spread(sizes_of, buffers, "reading activations")
    if (smallest := min(map(min, by_buffer))) < plan.batch_size:
        raise InputError(
            f"A buffer holds only {smallest} activations, less than sae.batch_size. "
            "Lower it, or raise data.general_tokens."
        )
    return {
        layer: ActivationStream(study, model, layer, plan.epochs, list(sizes), buffers)
        for layer, sizes in zip(layers, zip(*by_buffer, strict=True), strict=True)
    }


def _kept_on_disk(
    study: Study, model: TracedModel, layers: list[int], rows: list[list[int]]
) -> list[Tensor]:
    return study.cache.cached_each("activations", token_activations, layers, model, rows)
