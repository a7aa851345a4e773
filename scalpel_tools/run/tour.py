"""`scalpel tour`: execute the one notebook that needs nothing from this package."""

from pathlib import Path

from scalpel_utils.folders import NOTEBOOKS, artifacts_folder, make_folder, results_folder

from ..replacing import is_as_published, refuse_unless_ours
from . import notebooks

SOURCE = NOTEBOOKS / "tour.ipynb"


def run_tour(out: Path | None, artifacts: Path | None) -> None:
    out, working = results_folder("tour", out), artifacts_folder(artifacts) / "tour"
    target = out / SOURCE.name
    refuse_unless_ours(target, _is_our_tour, "tour", "--out")
    for folder in (out, working):
        make_folder(folder)
    print("Running the tour, on the CPU. It takes a few minutes, and downloads SmolLM2-135M once.")
    executed = notebooks.execute(SOURCE, working / "running.ipynb", {}, {})
    notebooks.publish(executed, SOURCE, target, "", [out, working])
    print(f"The executed notebook is {target}")


def _is_our_tour(text: str) -> bool:
    return '"id": "tour_sweeps"' in text and is_as_published(text)
