"""Executing one notebook in several processes at once, for the artifacts that they leave."""

import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from scalpel_utils.errors import InputError, NotebookError
from scalpel_utils.progress import SHARED
from scalpel_utils.results import STAGING

from . import notebooks

SHAREABLE = ("00", "02", "03", "04", "05", "07", "08")  # those that train or sweep


def check(processes: int, device: torch.device, forced: bool) -> None:
    if processes < 1:
        raise InputError(f"--processes must be 1 or more, not {processes}.")
    if processes == 1:
        return
    if forced:
        raise InputError("--force works with one process only. Delete the artifacts instead.")
    present = {"cuda": torch.cuda.device_count(), "cpu": os.cpu_count() or 1}.get(device.type, 1)
    if processes > present:
        unit = "CPU cores" if device.type == "cpu" else "GPUs"
        raise InputError(f"--processes {processes} needs as many {unit}; there are {present}.")


def share(
    source: Path, saved: Path, parameters: dict[str, str], env: dict[str, str], processes: int
) -> None:
    # Imported here, since on macOS and Windows the import itself logs a warning.
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    threads = max(1, torch.get_num_threads() // processes)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**env, SHARED: "1", "OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback}
    logging.disable(logging.CRITICAL)  # the launcher's logs would bury the one line that matters
    with tempfile.TemporaryDirectory() as scratch:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=processes,
            run_id=source.stem,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGINT,SIGTERM",
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
        )
        try:
            elastic_launch(config, _work)(source, saved, parameters, env, Path(scratch))
        except SignalException:
            raise KeyboardInterrupt from None
        except ChildFailedError:
            raise _first_failure(Path(scratch), source) from None
        finally:
            logging.disable(logging.NOTSET)
            for number, handler in handlers.items():  # the launcher leaves its own in place
                signal.signal(number, handler)


def _work(
    source: Path, saved: Path, parameters: dict[str, str], env: dict[str, str], scratch: Path
) -> None:
    rank = os.environ["RANK"]
    env = env | {STAGING: str(Path(env[STAGING], rank))}  # none reads what another half wrote
    try:
        notebooks.execute(source, saved.with_suffix(f".process{rank}.ipynb"), parameters, env)
    except Exception as error:
        if not isinstance(error, InputError | NotebookError):
            error = NotebookError(f"{source.name} stopped: {error!r}")
        (scratch / f"{rank}.{type(error).__name__}").write_text(str(error), encoding="utf-8")
        sys.exit(1)  # so that the launcher stops the others


def _first_failure(scratch: Path, source: Path) -> Exception:
    """When one process stops, the others fail for want of it. Report the one that began it."""
    for kind in (InputError, NotebookError):
        for path in sorted(scratch.glob(f"*.{kind.__name__}"), key=lambda p: p.stat().st_mtime):
            return kind(path.read_text(encoding="utf-8"))
    return NotebookError(f"{source.name} stopped: a process died, most often for lack of memory.")
