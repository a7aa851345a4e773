"""Make the published run of `demo` the prepared work: `python scripts/update_prepared.py [DIR]`.

DIR is that run's `--artifacts`. Its results must be in results/demo.
"""

import shutil
import sys
from pathlib import Path

from scalpel_utils import prepared
from scalpel_utils.catch_up import MAKERS
from scalpel_utils.folders import artifacts_folder, results_folder

TABLES = [name for name in MAKERS if name.startswith("tables/")]


def copy(artifacts: Path, results: Path, target: Path) -> None:
    files = [p for p in artifacts.glob("*.safetensors") if p.stem.split("_layer_")[0] in MAKERS]
    if not files or any(artifacts.glob("*.[0-9].safetensors")):
        sys.exit(f"{artifacts} must hold one run, made from nothing.")
    for stale in [*target.glob("*.safetensors"), *target.glob("tables/*")]:
        stale.unlink()
    (target / "tables").mkdir(parents=True, exist_ok=True)
    for path in files:
        shutil.copyfile(path, target / path.name)
    for name in ["run.json", *TABLES]:
        shutil.copyfile(results / name, target / name)


if __name__ == "__main__":
    copy(artifacts_folder(*sys.argv[1:]) / "demo", results_folder("demo"), prepared.FOLDER)
