"""Executing one notebook with papermill, and cleaning the result for publication."""

import errno
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError

from scalpel_utils.errors import DISK_FULL, InputError, NotebookError
from scalpel_utils.files import write_text
from scalpel_utils.folders import ROOT

_KERNEL = "scalpel"
_KEPT = ("tags", "jupyter", "cellView")  # the last two fold a cell, in Jupyter and on Colab
_WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(source: Path, saved: Path, parameters: dict[str, str], env: dict[str, str]) -> Any:
    """Run `source`, saving it to `saved` as it goes, and return the finished notebook."""
    saved.parent.mkdir(parents=True, exist_ok=True)
    for name in ("papermill", "traitlets", "blib2to3"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with _own_kernel(env):
        try:
            return papermill.execute_notebook(
                _literal(source),
                _literal(saved),
                parameters,
                kernel_name=_KERNEL,
                progress_bar=False,
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == InputError.__name__:
                raise InputError(error.evalue) from None
            if os.strerror(errno.ENOSPC) in error.evalue:
                raise InputError(DISK_FULL) from None
            cause = f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            cause = "its kernel died, most often for lack of memory (see model.batch_tokens)"
    raise NotebookError(f"{source.name} stopped: {cause}. The notebook is saved as {saved}.")


def publish(notebook: Any, source: Path, target: Path, profile: str, folders: list[Path]) -> None:
    """Save the outputs, without this machine's paths or papermill's bookkeeping."""
    cells = notebook.cells
    # papermill returns normally, with every cell marked complete, if a cell calls sys.exit(0).
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        if not cell.execution_count or any(out.output_type == "error" for out in cell.outputs):
            raise NotebookError(f"{source.name} stopped before its end.")
    notebook.metadata = json.loads(source.read_text(encoding="utf-8"))["metadata"]
    for cell in cells:
        tags = cell.metadata.get("tags", [])
        cell.metadata = {key: cell.metadata[key] for key in _KEPT if cell.metadata.get(key)}
        if "injected-parameters" in tags:
            cell.source, cell.id = f"profile = {json.dumps(profile)}", "injected"
        if cell.cell_type == "code":
            cell.outputs = _tidied(cell.outputs)
        for output in cell.get("outputs", []):
            if "text/markdown" in output.get("data", {}):
                output.data.pop("text/plain", None)
            if output.output_type == "stream":
                output.text = _without_paths(output.text, folders)
    write_text(target, nbformat.writes(notebook) + "\n")


def _tidied(outputs: list[Any]) -> list[Any]:
    """Printed lines in one block, and no library's progress widget, which GitHub cannot show."""
    kept: list[Any] = []
    for output in outputs:
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        elif _WIDGET not in output.get("data", {}):
            kept.append(output)
    return kept


def _without_paths(text: str, folders: list[Path]) -> str:
    private = {*folders, ROOT, Path(sys.prefix), Path.home(), Path(tempfile.gettempdir())}
    for folder in sorted(map(str, private), key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?=[/\\\s]|$)", "…", text) if len(folder) > 3 else text
    return text


def _literal(path: Path) -> str:
    return str(path).replace("{", "{{").replace("}", "}}")  # papermill formats its paths


@contextmanager
def _own_kernel(env: dict[str, str]) -> Iterator[None]:
    """A kernelspec for this interpreter, so that another environment's cannot win."""
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    # Leaves file descriptor 2 on the terminal, which is where progress bars go.
    argv += ["--IPKernelApp.capture_fd_output=False", "--IPKernelApp.log_level=CRITICAL"]
    argv += ["--HistoryManager.enabled=False"]
    with tempfile.TemporaryDirectory() as folder:
        spec = {"argv": argv, "display_name": _KERNEL, "language": "python"}
        write_text(Path(folder, "kernels", _KERNEL, "kernel.json"), json.dumps(spec))
        # Under Colab's older ipykernel, the debugger would print a warning for each notebook.
        changes = {**env, "JUPYTER_PATH": folder, "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)
