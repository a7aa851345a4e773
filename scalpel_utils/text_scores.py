"""Loss and KL divergence on held-out text, under several edits at once."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .tokens import TEXT_CONTEXT
from .tracing import Edit, TracedModel, logits_from, read_layers

SCORED = TEXT_CONTEXT - 2  # tokens of a sequence that an edited position predicts


def loss_and_kl(
    edits: Sequence[Edit],
    model: TracedModel,
    reference: TracedModel | None,
    sequences: list[list[int]],
    layer: int,
) -> list[dict[str, list[float]]]:
    """For each edit, each sequence's nats a token. Without a reference there is no KL."""
    scores: list[dict[str, list[float]]] = [{"loss": [], "kl": []} for _ in edits]
    rows = max(1, model.batch_tokens // (4 * TEXT_CONTEXT))  # several sets of logits are alive
    for start in range(0, len(sequences), rows):
        inputs = model.pad(sequences[start : start + rows])
        log_p = _unedited_log_probs(reference, inputs) if reference else []
        p = [each.exp() for each in log_p]
        unedited = _unedited(model, inputs, layer)
        for edit, found in zip(edits, scores, strict=True):
            # The first position is an attention sink, which generation never edits.
            first, rest = unedited[:, :1], unedited[:, 1:].clone()
            a = torch.cat([first, edit(rest.flatten(0, 1)).view_as(rest)], dim=1)
            likelihoods, divergences = [], []
            for row, log_q in enumerate(_log_probs(model, inputs, layer, a)):
                likelihoods.append(log_q.gather(-1, inputs["input_ids"][row, 2:, None]).sum())
                if log_p:
                    divergences.append((log_p[row] - log_q).mul_(p[row]).sum())
            found["loss"] += (-torch.stack(likelihoods) / SCORED).tolist()
            if divergences:
                found["kl"] += (torch.stack(divergences) / SCORED).clamp(min=0).tolist()
    return scores


def _unedited(model: TracedModel, inputs: dict[str, Tensor], layer: int) -> Tensor:
    return model.remember((inputs, layer), lambda: read_layers(model, inputs, [layer]))[0]


def _unedited_log_probs(model: TracedModel, inputs: dict[str, Tensor]) -> list[Tensor]:
    """From the last block's output. Kept logits would crowd the prompts out of the model's memo."""
    last = len(model.blocks) - 1
    return list(_log_probs(model, inputs, last, _unedited(model, inputs, last)))


def _log_probs(
    model: TracedModel, inputs: dict[str, Tensor], layer: int, a: Tensor
) -> Iterator[Tensor]:
    """Of the scored positions, a sequence at a time, which a processor's cache can hold."""
    logits = logits_from(model, inputs, layer, a)
    return (row[1:-1].float().log_softmax(-1) for row in logits)
