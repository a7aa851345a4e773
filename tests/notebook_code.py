"""A notebook's own functions, so that tests and benchmarks run the code that readers see."""

import json
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[1]


def definitions(number, folder):
    """What the cells tagged `definitions` define. nnsight needs them in a real file."""
    (source,) = (ROOT / "notebooks").glob(f"{number}_*.ipynb")
    cells = json.loads(source.read_text(encoding="utf-8"))["cells"]
    tagged = [cell for cell in cells if "definitions" in cell["metadata"].get("tags", [])]
    path = folder / f"{source.stem}.py"
    path.write_text("\n\n".join("".join(cell["source"]) for cell in tagged), encoding="utf-8")
    module = ModuleType(source.stem)
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module
