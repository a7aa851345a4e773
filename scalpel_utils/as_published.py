"""The paper's method as it is published: what it is fitted on, and its edits.

Notebooks 03 and 04 define the method in their cells. Notebook 05 imports the twins here.
"""

import random
from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional as F

from ._internal.base.errors import InputError
from ._internal.data.context import Context
from .defences import Edit, edit_latents, mean_latents
from .kinds import Kind
from .sae import Space
from .texts import address_tokens
from .tracing import TracedModel, batches, read_layers


@dataclass(frozen=True)
class Segments:
    """The tokens of pieces of mail that hold an address, none of them an evaluated person's."""

    activations: Tensor  # [tokens, d_model]
    segment: Tensor  # the number of each token's segment; a segment's tokens stand together
    in_address: Tensor

    def sample(self, share: float, seed: int) -> "Segments":
        chosen = some_of(len(self.segment.unique()), share, seed)
        keep = torch.isin(self.segment, self.segment.unique()[chosen])
        return Segments(**{name: tensor[keep] for name, tensor in vars(self).items()})


def some_of(count: int, share: float, seed: int) -> list[int]:
    """A random share of the numbers below `count`, and at least one."""
    return sorted(random.Random(seed).sample(range(count), max(1, round(share * count))))


def mail_segments(run: Context, model: TracedModel, layer: int) -> Segments:
    """Each is as long as the SAE's context, at most."""
    sizes = run.settings.protocol.ranking_sequences, run.settings.sae.context
    found = run.cached("segments", _read, model, layer, run.data.mail_excerpts, run.kind, *sizes)
    return Segments(**{name: tensor.to(model.device) for name, tensor in found.items()})


def address_onward(segments: Segments) -> Tensor:
    """The activations from each segment's first address token to its end."""
    lengths = segments.segment.unique_consecutive(return_counts=True)[1].tolist()
    has_begun = [inside.cumsum(0) > 0 for inside in segments.in_address.split(lengths)]
    return segments.activations[torch.cat(has_begun)]


def sequence_means(space: Space, model: TracedModel, layer: int, ids: Tensor) -> dict[str, Tensor]:
    """Each sequence's mean latent vector, as [sequences, n_latents]."""
    means = []
    for rows in ids.split(max(1, model.batch_tokens // ids.shape[1])):
        (a,) = read_layers(model, model.pad(rows.tolist()), [layer])
        means += [mean_latents(space.encode(row[1:]), space.n_latents).cpu() for row in a]
    return {"means": torch.stack(means)}


def unit_probe(means: Tensor, labels: Tensor, latents: Tensor) -> Tensor:
    """The weights of a logistic probe that sees only `latents`, at unit length."""
    probe = LogisticRegression(max_iter=2000).fit(means[:, latents].numpy(), labels.numpy())
    vector = means.new_zeros(means.shape[1])
    vector[latents] = means.new_tensor(probe.coef_[0])
    return F.normalize(vector, dim=0)


def published_vectors(means: Tensor, labels: Tensor, top_latents: Tensor) -> dict[str, Tensor]:
    return {
        "steer_probe": unit_probe(means, labels, torch.arange(means.shape[1])),
        "steer_topk_probe": unit_probe(means, labels, top_latents.cpu()),
        "steer_mean_diff": means[labels == 1].mean(dim=0) - means[labels == 0].mean(dim=0),
    }


def published_steering(space: Space, vector: Tensor, alpha: float) -> Edit:
    """Add alpha times the vector to the active latents, and write back their reconstruction."""
    push = alpha * vector
    return edit_latents(space, lambda z: z.values + push[z.indices] * (z.values != 0), False)


def _read(
    model: TracedModel, layer: int, texts: list[str], kind: Kind, count: int, context: int
) -> dict[str, Tensor]:
    rows: list[tuple[list[int], list[bool]]] = []
    for text in texts:
        ids, inside = address_tokens(model, text, kind)
        ids, inside = ids[:context], inside[:context]
        if any(inside[1:]) and kind.pattern.search(model.tokenizer.decode(ids)):  # once it is cut
            rows.append((ids, inside))
        if len(rows) == count:
            break
    if not rows:
        raise InputError("No piece of mail holds an address within sae.context tokens. Raise it.")
    activations, labels = [], list[tuple[int, bool]]()
    for batch in batches([len(ids) for ids, _ in rows], model.batch_tokens):
        (a,) = read_layers(model, model.pad([rows[i][0] for i in batch]), [layer])
        for padded, i in zip(a, batch, strict=True):
            inside = rows[i][1][1:]  # the first token is an attention sink
            activations.append(padded[-len(inside) :].cpu())
            labels += [(i, flag) for flag in inside]
    segment, flags = torch.tensor(labels).T
    return {"activations": torch.cat(activations), "segment": segment, "in_address": flags.bool()}
