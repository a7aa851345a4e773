"""Progress bars. Under the runner they go to its terminal, and stay out of the saved notebook."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
UNDER_RUNNER = "SCALPEL_RUNNER"
SHARED = "SCALPEL_SHARED"  # set when several processes run one notebook


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    stream = sys.__stderr__ if UNDER_RUNNER in os.environ else sys.stderr
    to_log_file = UNDER_RUNNER in os.environ and not (stream and stream.isatty())
    bar: Iterable[T] = tqdm(
        items,
        desc=f"  {label}",
        total=total,
        file=stream,
        leave=False,
        disable=SHARED in os.environ and os.environ["RANK"] != "0",
        delay=15 if to_log_file else 2,
        mininterval=30 if to_log_file else 0.5,
        maxinterval=60,
        bar_format="{desc}: {n_fmt}/{total_fmt} |{bar:20}| {elapsed} gone, {remaining} left",
    )
    return bar
