"""Grouping rows so that little of a batch is padding."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def batches(
    lengths: Sequence[int] | Sequence[tuple[int, int]],
    budget: int,
    order: Iterable[int] | None = None,
) -> Iterator[list[int]]:
    """Indices in batches of similar length, each at most `budget` tokens once padded.

    A row may have two parts that are padded separately. The default order is shortest first.
    """
    sizes = [np.atleast_1d(length) for length in lengths]
    batch, widest = list[int](), np.zeros(1, int)
    for i in sorted(range(len(sizes)), key=lengths.__getitem__) if order is None else order:
        widest = np.maximum(widest, sizes[i])
        too_large = (len(batch) + 1) * widest.sum() > budget
        if batch and (too_large or sizes[i][0] < sizes[batch[-1]][0] / 2):
            yield batch
            batch, widest = [], sizes[i]
        batch.append(i)
    if batch:
        yield batch
