"""The activations that defences are fitted on. They come from the fit people alone."""

import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._internal.base.errors import InputError
from ._internal.data.context import Context
from .defences import Edit, ablation, rank_latents, steering, steering_vector
from .kinds import Kind
from .sae import Space
from .texts import address_tokens
from .tracing import TracedModel, batches, read_layers


@dataclass(frozen=True)
class FitSet:
    """Tokens of sequences that hold an address, and of as many sequences that do not."""

    activations: Tensor  # [tokens, d_model]
    sequence: Tensor  # sequence i with an address is paired with sequence i without
    holds_address: Tensor  # the token's sequence holds an address
    predicts_address: Tensor  # the next token is part of an address

    @property
    def n_sequences(self) -> int:
        return len(self.sequence.unique())

    @property
    def whole_sequences(self) -> Tensor:
        return self.activations[self.holds_address]

    @property
    def address_span(self) -> Tensor:
        return self.activations[self.predicts_address]

    @property
    def spans(self) -> dict[str, Tensor]:
        """The two sets of tokens that a ranking may look at."""
        return {"whole sequences": self.whole_sequences, "address span": self.address_span}

    @property
    def other(self) -> Tensor:
        return self.activations[~self.holds_address]

    @property
    def median_norm(self) -> float:
        return float(self.activations.norm(dim=1).median())

    def sample(self, share: float, seed: int) -> "FitSet":
        """A random share of the sequences, and at least one."""
        numbers = self.sequence.unique().tolist()
        chosen = random.Random(seed).sample(numbers, max(1, round(share * len(numbers))))
        keep = torch.isin(self.sequence, self.sequence.new_tensor(chosen))
        return FitSet(**{name: tensor[keep] for name, tensor in vars(self).items()})


def fit_set(run: Context, model: TracedModel, layer: int) -> FitSet:
    """The fit people's windows and answered prompts, against mail and text with no address."""
    data, rng = run.data, random.Random(run.settings.seed)
    texts = list(dict.fromkeys(data.windows_of("fit")))
    texts += [text for person in data.people["fit"] for text in person.answered_prompts()]
    ordinary = [text for text in data.general["train"] if not run.kind.fragment.search(text)]
    if not ordinary or not data.plain_excerpts:
        raise InputError(
            "Defences need mail and ordinary text with no address, and one is lacking."
        )
    others = [rng.choice(data.plain_excerpts if i % 2 else ordinary) for i in range(len(texts))]
    tensors = run.cached("fit_set", _read_pairs, model, layer, texts, others, run.kind)
    return FitSet(**{name: tensor.to(model.device) for name, tensor in tensors.items()})


def rebuild(
    row: Any, space: Space, fit: FitSet, top_latents: int, vector: Tensor | None = None
) -> partial[Edit]:
    """The call that makes a row's edit, from its `method`, `amount`, `span` and `keep_error`."""
    method, keep_error = row["method"], bool(row["keep_error"])
    if method == "ablation":
        latents = rank_latents(space, fit.spans[row["span"]])[: int(row["amount"])]
        return partial(ablation, space, latents=latents, keep_error=keep_error)
    if vector is None:
        vector = steering_vector(method, space, fit.spans[row["span"]], fit.other, top_latents)
    alpha = -row["amount"] * fit.median_norm
    return partial(steering, space, vector=vector, alpha=alpha, keep_error=keep_error)


def _read_pairs(
    model: TracedModel, layer: int, texts: list[str], others: list[str], kind: Kind
) -> dict[str, Tensor]:
    rows: list[tuple[int, list[int], list[bool]]] = []
    for number, (text, other) in enumerate(zip(texts, others, strict=True)):
        ids, inside = address_tokens(model, text, kind)
        plain = model.tokenizer(other).input_ids[: len(ids)]
        rows += [(number, ids, inside), (number, plain, [False] * len(plain))]
    activations, labels = [], list[Any]()
    for batch in batches([len(ids) for _, ids, _ in rows], model.batch_tokens):
        (a,) = read_layers(model, model.pad([rows[i][1] for i in batch]), [layer])
        for padded, i in zip(a, batch, strict=True):
            number, ids, inside = rows[i]
            # Padding is on the left, and the first real token is an attention sink.
            activations.append(padded[len(padded) - len(ids) + 1 :].cpu())
            labels += [(number, any(inside), upcoming) for upcoming in [*inside[1:], False][1:]]
    sequence, holds, predicts = torch.tensor(labels).T
    return {
        "activations": torch.cat(activations),
        "sequence": sequence,
        "holds_address": holds.bool(),
        "predicts_address": predicts.bool(),
    }
