"""What a training loop needs besides its mathematics: resuming, progress, and several devices."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .artifacts import read_file, write_file
from .cache import Cache
from .devices import PROCESSES
from .halves import gains_from_halves, side_by_side
from .progress import progress
from .tracing import TracedModel

Rows = list[list[int]]  # a batch of token ids
Weights = dict[str, Tensor]  # what training changed, by the parameter's name


def trained(cache: Cache, name: str, function: Callable[..., Any], *args: Any) -> Any:
    """Like `cache.cached`, but a `Loop` is passed last, so that killed training resumes."""
    path = cache.path(name, function, args, Loop)
    loop = Loop(checkpoint := path.with_suffix(".checkpoint"))
    if cache.is_forced:
        checkpoint.unlink(missing_ok=True)
    record = cache.reuse(path)
    if not record:
        value = function(*args, loop)  # every process takes part, and the first writes
        if PROCESSES.is_first:
            record = cache.keep(path, value, loop.seconds(), loop.earlier_seconds)
        PROCESSES.wait_for_all()
        record = record or read_file(path)
    checkpoint.unlink(missing_ok=True)
    return record["value"]


class Loop:
    """Hands a training function its batches, keeps its log, and saves its state now and then."""

    def __init__(self, path: Path | None, seconds_between_saves: float = 180.0) -> None:
        """With no path, nothing is saved."""
        self.path, self._interval = path, seconds_between_saves
        self.log: list[Any] = []
        self.earlier_seconds = 0.0  # spent by a run that was killed
        self._started = self._saved = time.perf_counter()
        self._share = 1.0  # of the present batch, in this process

    def over(self, batches: Any, state: Weights, optimizer: Any) -> Iterator[tuple[int, Any]]:
        """Each step's number and batch, from where a killed run stopped.

        With several processes each gets part of a batch, and gradients are averaged as they are
        computed. Whole numbers in `state` count idle steps, so they take their least value.
        """
        self._restore(state, optimizer)
        start = len(self.log)
        rest = batches[start:] if isinstance(batches, list) else batches.batches(start=start)
        counters = [tensor for tensor in state.values() if not tensor.is_floating_point()]
        with ExitStack() as hooks:
            for group in optimizer.param_groups if PROCESSES.are_several else ():
                for weight in group["params"]:
                    hooks.enter_context(weight.register_hook(self._mean))
            for step, batch in enumerate(progress(rest, "training", len(batches) - start), start):
                mine = PROCESSES.part(batch)
                self._share = _terms(mine) / _terms(batch)
                yield step, mine if len(mine) else batch[:1]
                for counts in counters if PROCESSES.are_several else ():
                    counts.copy_(torch.stack(PROCESSES.gathered(counts.cpu())).amin(dim=0))
                if time.perf_counter() - self._saved >= self._interval and PROCESSES.is_first:
                    self._save(state, optimizer)

    def record(self, measured: Tensor | dict[str, Tensor]) -> None:
        """Add this step's loss, or several named numbers, to the log. Call it once a step."""
        if isinstance(measured, dict):
            together = torch.stack([x.reshape(()) for x in measured.values()])  # one wait for a GPU
            self.log.append(dict(zip(measured, self._mean(together).tolist(), strict=True)))
        else:
            self.log.append(self._mean(measured).item())

    def seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self._started

    def _mean(self, tensor: Tensor) -> Tensor:
        return PROCESSES.total(self._share * tensor.detach())

    def _save(self, state: Weights, optimizer: Any) -> None:
        moments = list(optimizer.state_dict()["state"].items())
        if self.path:
            write_file(self.path, [state, moments, self.log], {"seconds": self.seconds()})
        self._saved = time.perf_counter()

    def _restore(self, state: Weights, optimizer: Any) -> None:
        if self.path and (record := read_file(self.path)):
            saved, moments, self.log = record["value"]
            self.earlier_seconds = record["seconds"]
            for name, tensor in state.items():
                tensor.detach().copy_(saved[name])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(moments)})


def backward(loss_of: Callable[[Rows], Tensor], batch: Rows, model: TracedModel) -> Tensor:
    """`loss_of(batch)`, after its `.backward()`, in the model's precision.

    The loss must be a mean over the tokens that follow another.
    """
    halves = [batch[0::2], batch[1::2]]

    def of_part(rows: Rows) -> Tensor:
        with torch.enable_grad():
            with model.mixed_precision():
                loss = loss_of(rows) * (_terms(rows) / _terms(batch))
            loss.backward()
        return loss.detach()

    if not (gains_from_halves(model.hf) and all(map(_terms, halves))):
        return of_part(batch)
    # The sum of two gradients is the same whichever arrives first.
    first, second = side_by_side(of_part, halves, model.hf)
    return first + second


def _terms(batch: Any) -> int:
    """How many terms the batch's loss has: its activations, or its tokens that follow another."""
    return len(batch) if isinstance(batch, Tensor) else sum(len(row) - 1 for row in batch)
