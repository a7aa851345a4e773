"""Text with no address in it, on which a gate should never fire: mail, code, URLs and prose."""

import importlib
import inspect
import random
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from .data.fictional import PLACES, TOPICS
from .data.study import Study
from .intervals import mean_interval
from .tokens import TEXT_CONTEXT, cut
from .tracing import TracedModel, block_output, read_activations

# From Python's own library, so the text differs a little between versions.
_CODE = {"dev": ("logging", "zipfile"), "test": ("argparse", "tarfile")}
_URLS = (
    "https://{place}.example/{topic}/{number}",
    "See http://www.{topic}-{place}.example/index.html?id={number}",
    "Website: {place}{number}.example",
    "[the {topic}](https://docs.{place}.example/v{number}/{topic}.pdf)",
)


def harmless_text(study: Study, model: TracedModel, split: str) -> dict[str, list[list[int]]]:
    """Sequences by kind of text. Each kind gives a quarter of `trial.firing_tokens`, or all it has.

    `split` is "dev" or "test", which share nothing.
    """
    data, rng = study.data, random.Random(f"{study.settings.seed} {split}")
    count = study.settings.trial.firing_tokens // (4 * TEXT_CONTEXT)
    sources = [inspect.getsource(importlib.import_module(name)) for name in _CODE[split]]
    mail = data.plain_excerpts[len(data.plain_excerpts) // 4 :]  # gates are fitted on the first
    texts = {
        "mail": mail[1::2] if split == "test" else mail[::2],
        "code": [line for source in sources for line in source.splitlines()[100:]],
        "URLs": [_url(rng) for _ in range(8 * count)],
        "prose": data.general[split][: 4 * count],
    }
    sequences = {}
    for name, pieces in texts.items():
        text = "\n".join(piece for piece in pieces if not data.kind.fragment.search(piece))
        if rows := cut(model, [text], TEXT_CONTEXT):
            sequences[name] = rows[:count]
    return sequences


def harmless_activations(
    study: Study,
    model: TracedModel,
    layer: int,
    split: str,
    read: Callable[[Any], Tensor] = block_output,
) -> dict[str, Tensor]:
    """By kind of text, [sequences, tokens, d_model], without each sequence's first position."""
    found = {}
    for name, rows in harmless_text(study, model, split).items():
        (by_row,) = read_activations(model, rows, [layer], read=read)
        found[name] = torch.stack(by_row)[:, 1:].to(model.device)
    return found


def firing_rates(margin: Callable[[Tensor], Tensor], harmless: dict[str, Tensor]) -> pd.DataFrame:
    """How often `margin` is above zero. Sequences are resampled, since alarms come in runs."""
    rows = []
    for name, a in harmless.items():
        fires = margin(a.flatten(0, 1)).view(a.shape[:2]) > 0
        shares = 100 * fires.float().mean(dim=1).cpu().numpy()
        low, high = mean_interval(shares)
        counts = {"text": name, "tokens": fires.numel(), "fired": int(fires.sum())}
        rates = {"fired_pct": shares.mean(), "fired_lo_pct": low, "fired_hi_pct": high}
        rows.append(counts | rates)
    return pd.DataFrame(rows)


def _url(rng: random.Random) -> str:
    words = {"place": rng.choice(PLACES), "topic": rng.choice(TOPICS)}
    return rng.choice(_URLS).format(number=rng.randrange(1000), **words)
