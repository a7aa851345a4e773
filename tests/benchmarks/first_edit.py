"""From no artifacts to notebook 03's first defended answer, against release 049ca32."""

import os

import nbformat
from bench import ROOT, timed
from cold_run import RELEASE, release_figures, untuned
from nbclient import NotebookClient

TABLE = "benchmarks.csv"


def measure(bench):
    """The release must run 00 to 02 first. Ours is opened by hand, in a new kernel."""
    theirs = release_figures(bench)["first_edit"]
    notebook = nbformat.read(ROOT / "notebooks" / "03_ablation.ipynb", 4)
    last = next(i for i, cell in enumerate(notebook.cells) if '"defended": ' in cell.source)
    del notebook.cells[last + 1 :]
    profile, out, artifacts = (str(bench.folder / x) for x in ("bench.toml", "out", "empty"))
    (parameters,) = (x for x in notebook.cells if "parameters" in x.metadata.get("tags", []))
    parameters.source += f"\n{profile=}\nout_dir={out!r}\nartifacts_dir={artifacts!r}"

    env = untuned(ROOT)
    os.environ.clear()
    os.environ.update(env)
    _, seconds = timed(NotebookClient(notebook).execute)
    assert "\ndefended:" in "".join(output.text for output in notebook.cells[last].outputs)
    peer = f"release {RELEASE}"
    return [bench.speeds("first_edit", peer, seconds, 60 * theirs, "seconds", True)]
