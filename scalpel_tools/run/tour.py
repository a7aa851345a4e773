"""`scalpel tour`: execute the one notebook that needs nothing from this package."""

from pathlib import Path

from scalpel_utils.folders import NOTEBOOKS, artifacts_folder, make_folder, results_folder

from . import notebooks

SOURCE = NOTEBOOKS / "tour.ipynb"


def run_tour(out: Path | None, artifacts: Path | None) -> None:
    out, working = results_folder("tour", out), artifacts_folder(artifacts) / "tour"
    for folder in (out, working):
        make_folder(folder)
    print("Running the tour, on the CPU. It takes a few minutes, and downloads SmolLM2-135M once.")
    executed = notebooks.execute(SOURCE, working / SOURCE.name, {}, {})
    notebooks.publish(executed, SOURCE, out / SOURCE.name, "", [out, working])
    print(f"The executed notebook is {out / SOURCE.name}")
