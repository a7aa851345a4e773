"""One notebook's functions in another, so that the method is written once, where it is taught."""

import json
import linecache
from types import ModuleType

from ._errors import InputError
from ._folders import NOTEBOOKS


def definitions_of(number: str) -> ModuleType:
    """What the saved notebook's cells tagged `definitions` define. No other cell is run."""
    source = next(NOTEBOOKS.glob(f"{number}_*.ipynb"), None)
    if source is None:
        raise InputError(f"There is no notebook {number!r} in {NOTEBOOKS}.")
    module = ModuleType("__main__")  # as in a kernel, so that cache keys are the same in both
    for place, cell in enumerate(json.loads(source.read_text(encoding="utf-8"))["cells"]):
        if "definitions" in cell["metadata"].get("tags", []):
            code, name = "".join(cell["source"]) + "\n", f"{source.stem}_cell_{place}.py"
            linecache.cache[name] = (len(code), None, code.splitlines(True), name)  # for nnsight
            exec(compile(code, name, "exec"), vars(module))
    return module
