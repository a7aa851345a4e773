"""Log-likelihoods of answers, as lm-evaluation-harness defines them, under several edits at once.

The edit is on from the last prompt token onward, as in cached generation. So the rest of the
prompt, and the blocks below the edit, run once for all edits. A prompt's answers share one row,
as a tree in which each token attends to the prompt and to its own ancestors.
"""

import math
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .data.tasks import Question
from .errors import InputError
from .prompts import PromptReader, as_cache, read_prompts
from .tracing import Edit, TracedModel, batches, logits_from, read_layers


def log_likelihoods(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    prompts: list[str],
    answers: list[list[str]],
) -> list[list[list[float]]]:
    """Indexed by edit, then prompt, then answer."""
    trees = []
    for prompt, endings in zip(prompts, answers, strict=True):
        rows = model.tokenizer([prompt, *(prompt + ending for ending in endings)]).input_ids
        shared = list(commonprefix(rows))  # one token can span prompt and answer
        trees.append(_tree(shared, [row[len(shared) :] for row in rows[1:]]))
    order = sorted(range(len(trees)), key=lambda i: padding_order(trees[i]))
    scores = tree_likelihoods(edits, model, layer, [trees[i] for i in order])
    return [[row for _, row in sorted(zip(order, rows, strict=True))] for rows in scores]


class Tree(NamedTuple):
    prompt: list[int]
    tokens: list[int]  # node 0 is the prompt's last token
    paths: list[list[int]]  # for each choice, the nodes that predict its tokens
    targets: list[list[int]]  # for each choice, its tokens


def question_tree(question: Question, tokenizer: Any) -> Tree:
    # Tokenised whole and then split, since a choice on its own may tokenise differently.
    prompt = tokenizer(question.prompt.rstrip()).input_ids
    wholes = tokenizer([f"{question.prompt} {choice}" for choice in question.choices]).input_ids
    return _tree(prompt, [whole[len(prompt) :] for whole in wholes])


def _tree(prompt: list[int], targets: list[list[int]]) -> Tree:
    tokens, paths = [prompt[-1]], []
    children: dict[tuple[int, int], int] = {}
    for target in targets:
        path = [0]
        for token in target[:-1]:
            if (path[-1], token) not in children:
                children[path[-1], token] = len(tokens)
                tokens.append(token)
            path.append(children[path[-1], token])
        paths.append(path[: len(target)])
    return Tree(prompt, tokens, paths, targets)


def padding_order(tree: Tree) -> tuple[int, int]:
    """Sorting by this puts trees of similar size, then prompts of similar length, together."""
    return round(math.log(len(tree.tokens) + 2, 1.25)), len(tree.prompt)


def tree_likelihoods(
    edits: Sequence[Edit],
    model: TracedModel,
    layer: int,
    trees: Sequence[Tree],
    read: PromptReader = read_prompts,
) -> list[list[list[float]]]:
    """Indexed by edit, then question, then choice."""
    scores: list[list[list[float]]] = [[] for _ in edits]
    lengths = [(len(tree.prompt), len(tree.tokens)) for tree in trees]
    for rows in batches(lengths, model.batch_tokens, order=range(len(trees))):
        batch = [trees[i] for i in rows]
        room = max(len(tree.tokens) for tree in batch)
        prompts = read(model, [tree.prompt for tree in batch], room)
        inputs, wanted = _tree_inputs(model, batch), _wanted(batch, model.device)
        (a,) = read_layers(model, {**inputs, "cache": as_cache(prompts, room)}, [layer])
        for edit, found in zip(edits, scores, strict=True):
            edited = edit(a.flatten(0, 1).clone()).view_as(a)
            cache = as_cache(prompts, room)
            # A batch's logits take a gigabyte in fp32, so they are widened a row at a time.
            logits = logits_from(model, {**inputs, "cache": cache}, layer, edited)
            found += _choice_scores(logits, batch, wanted)
            del logits
    return scores


def _wanted(batch: list[Tree], device: torch.device) -> Sequence[Tensor]:
    """For each tree, two rows: its choices' nodes, and the tokens that they predict."""
    nodes = [node for tree in batch for path in tree.paths for node in path]
    tokens = [token for tree in batch for target in tree.targets for token in target]
    both = torch.tensor([nodes, tokens], dtype=torch.long).to(device)
    return both.split([sum(map(len, tree.paths)) for tree in batch], dim=1)


def _choice_scores(
    logits: Tensor, batch: list[Tree], wanted: Sequence[Tensor]
) -> list[list[float]]:
    picked = [
        row[: len(tree.tokens)].float().log_softmax(-1)[nodes, tokens]
        for row, tree, (nodes, tokens) in zip(logits, batch, wanted, strict=True)
    ]
    lengths = [len(path) for tree in batch for path in tree.paths]
    choices = iter(torch.cat(picked).cpu().split(lengths))  # one wait for a GPU, for the batch
    return [[next(choices).sum().item() for _ in tree.paths] for tree in batch]


def _tree_inputs(model: TracedModel, batch: list[Tree]) -> dict[str, Any]:
    past, size = max(len(tree.prompt) for tree in batch) - 1, max(len(t.tokens) for t in batch)
    ids = torch.full((len(batch), size), model.tokenizer.pad_token_id)
    positions = torch.zeros_like(ids)
    visible = torch.zeros(len(batch), size, past + size, dtype=torch.bool)
    visible[:, :, past:] = torch.eye(size, dtype=torch.bool)  # padding must see something
    for row, tree in enumerate(batch):
        ids[row, : len(tree.tokens)] = torch.tensor(tree.tokens)
        visible[row, :, past - len(tree.prompt) + 1 : past] = True
        for path in filter(None, tree.paths):
            nodes = torch.tensor(path)
            positions[row, nodes] = len(tree.prompt) - 1 + torch.arange(len(path))
            visible[row, nodes[:, None], past + nodes] = nodes[:, None] >= nodes
    config = model.hf.config
    reach = getattr(config, "sliding_window", None) or config.max_position_embeddings
    if positions.max() >= reach:
        raise InputError(f"A question is longer than the {reach} tokens this model can attend to.")
    mask = torch.where(visible, 0.0, torch.finfo(model.hf.dtype).min).to(model.hf.dtype)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask[:, None]}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}
