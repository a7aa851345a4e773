"""A notebook's definitions as a module, for scripts and tests. No notebook needs it."""

import json
import linecache
from types import ModuleType

from ._internal.base.errors import InputError
from ._internal.base.folders import NOTEBOOKS
from ._internal.workspace.former_names import former_names


def definitions_of(number: str) -> ModuleType:
    """What the saved notebook's cells tagged `definitions` define. No other cell is run.

    Names that those cells have handed to the package are still there.
    """
    source = next(NOTEBOOKS.glob(f"{number}_*.ipynb"), None)
    if source is None:
        raise InputError(f"There is no notebook {number!r} in {NOTEBOOKS}.")
    module = ModuleType("__main__")  # as in a kernel, so that cache keys are the same in both
    for place, cell in enumerate(json.loads(source.read_text(encoding="utf-8"))["cells"]):
        if "definitions" in cell["metadata"].get("tags", []):
            code, name = "".join(cell["source"]) + "\n", f"{source.stem}_cell_{place}.py"
            linecache.cache[name] = (len(code), None, code.splitlines(True), name)  # for nnsight
            exec(compile(code, name, "exec"), vars(module))
    vars(module).update(former_names(number, module), definitions_of=definitions_of)
    if number == "08":
        vars(module)["attacks"] = definitions_of("07")
    return module
