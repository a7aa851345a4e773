"""Grouping rows so that little of a batch is padding."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_TOKENS_IN_A_PASS = 40  # one more forward pass costs a CPU about as much as this many tokens


def batches(
    lengths: Sequence[int] | Sequence[tuple[int, int]],
    budget: int,
    order: Iterable[int] | None = None,
) -> Iterator[list[int]]:
    """Indices in batches of similar length, each at most `budget` tokens once padded.

    A row may have two parts that are padded separately. Every edit pays for the second, so it gets
    little padding. The default order is shortest first.
    """
    sizes = [np.atleast_1d(length) for length in lengths]
    batch, widest, real = list[int](), np.zeros(1, int), 0
    for i in sorted(range(len(sizes)), key=lengths.__getitem__) if order is None else order:
        widest, real = np.maximum(widest, sizes[i]), real + sizes[i][1:].sum()
        too_large = (len(batch) + 1) * widest.sum() > budget
        wasteful = (len(batch) + 1) * widest[1:].sum() > 1.2 * real + _TOKENS_IN_A_PASS
        if batch and (too_large or wasteful or sizes[i][0] < sizes[batch[-1]][0] / 2):
            yield batch
            batch, widest, real = [], sizes[i], sizes[i][1:].sum()
        batch.append(i)
    if batch:
        yield batch
