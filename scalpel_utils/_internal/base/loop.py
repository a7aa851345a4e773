"""What a training loop needs besides its mathematics: resuming, progress, and several devices."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Checkpoint
from .processes import PROCESSES
from .progress import progress


class Loop(Checkpoint):
    """Hands a training function its batches, and keeps its log."""

    log: list[Any]
    _share = 1.0  # of the present batch, in this process

    def over(
        self, batches: Any, state: dict[str, Tensor], optimizer: Any
    ) -> Iterator[tuple[int, Any]]:
        """Each step's number and batch, from where a killed run stopped.

        With several processes each gets part of a batch, and gradients are averaged as they are
        computed. Whole numbers in `state` count idle steps, so they take their least value.
        """
        self.log = self.restore(state, optimizer)
        start = len(self.log)
        rest = batches[start:] if isinstance(batches, list) else batches.batches(start=start)
        with ExitStack() as hooks:
            for group in optimizer.param_groups if PROCESSES.are_several else ():
                for weight in group["params"]:
                    hooks.enter_context(weight.register_hook(self._mean))
            for step, batch in enumerate(progress(rest, "training", len(batches) - start), start):
                mine = PROCESSES.part(batch)
                self._share = _scored(mine) / _scored(batch)
                yield step, mine if len(mine) else batch[:1]
                for counts in state.values() if PROCESSES.are_several else ():
                    if not counts.is_floating_point():
                        counts.copy_(torch.stack(PROCESSES.gathered(counts.cpu())).amin(dim=0))
                self.save(state, optimizer, self.log)

    def record(self, measured: Tensor | dict[str, Tensor]) -> None:
        """Add this step's loss, or several named numbers, to the log. Call it once a step."""
        if isinstance(measured, dict):
            together = torch.stack([x.reshape(()) for x in measured.values()])  # one wait for a GPU
            self.log.append(dict(zip(measured, self._mean(together).tolist(), strict=True)))
        else:
            self.log.append(self._mean(measured).item())

    def _mean(self, tensor: Tensor) -> Tensor:
        return PROCESSES.total(self._share * tensor.detach())


def _scored(batch: Any) -> int:
    """How many terms the batch's loss has: its activations, or its tokens that follow another."""
    return len(batch) if isinstance(batch, Tensor) else sum(len(row) - 1 for row in batch)
