"""Writing `scalpel_utils/method/` from the notebooks' cells that are tagged `export`.

A notebook's first cell does this. By hand, it is `python -m scalpel_utils.cells`.
"""

import ast
import importlib.util
import json
import linecache
import os
import symtable
import sys
from pathlib import Path

from .errors import InputError
from .files import write_text
from .folders import IS_CHECKOUT, NOTEBOOKS, PACKAGE

METHOD = PACKAGE / "method"
NO_EXPORT = "SCALPEL_NO_EXPORT"  # the tests set it, so that a stale export stays stale and fails
_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign
_IMPORTS = ast.Import | ast.ImportFrom


def export_method() -> None:
    """Bring `method` up to date with the saved notebooks, on disk and in this kernel."""
    if not IS_CHECKOUT:
        print("This is no checkout, so edits to this notebook's cells stay in this notebook.")
    elif NO_EXPORT not in os.environ:
        for name, source in method_sources(NOTEBOOKS).items():
            path = METHOD / name
            if not path.is_file() or path.read_text(encoding="utf-8") != source:
                write_text(path, source)
                # Python would trust bytecode of the same size from the same second.
                Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        _forget_method()


def method_sources(notebooks: Path) -> dict[str, str]:
    """The module of each notebook that exports cells, by its file name."""
    sources = {}
    for path in sorted(notebooks.glob("[0-9][0-9]_*.ipynb")):
        if path.stem[3:].isidentifier() and (source := _module_of(path)):  # and no "-Copy1"
            sources[f"{path.stem[3:]}.py"] = source
    return sources


def _module_of(notebook: Path) -> str:
    """Its exported cells, after those of its imports that they use."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
    except (ValueError, KeyError):
        raise InputError(f"{notebook} is not a notebook. Has a merge been left in it?") from None
    imports, exported, used = list[ast.Import | ast.ImportFrom](), [], set[str]()
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        source = "".join(cell["source"]).strip()
        is_exported = "export" in cell["metadata"].get("tags", [])
        where = f"{notebook.name}, in the exported cell that begins {source[:30]!r}"
        try:
            tree = ast.parse(source)
        except SyntaxError as error:
            if is_exported:
                raise InputError(f"{where}: line {error.lineno} is not Python.") from None
            continue  # any other cell may use IPython's own syntax
        imports += [node for node in tree.body if isinstance(node, _IMPORTS)]
        if is_exported:
            if stray := [x for x in tree.body if not isinstance(x, _DEFINITIONS | _IMPORTS)]:
                raise InputError(f"{where}: line {stray[0].lineno} is no definition. Move it out.")
            exported.append(source)
            used |= _globals_read(symtable.symtable(source, notebook.name, "exec"))
    if not exported:
        return ""
    title = f'"""Exported from notebooks/{notebook.name}. Edit that, and not this."""'
    return "\n\n\n".join([f"{title}\n\n{_imports_of(used, imports)}".strip(), *exported]) + "\n"


def _globals_read(scope: symtable.SymbolTable) -> set[str]:
    read = {x.get_name() for x in scope.get_symbols() if x.is_global() and x.is_referenced()}
    return read.union(*map(_globals_read, scope.get_children()))


def _imports_of(used: set[str], imports: list[ast.Import | ast.ImportFrom]) -> str:
    lines = set()
    for node in imports:
        start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
        for alias in node.names:
            if (alias.asname or alias.name).partition(".")[0] in used:
                lines.add(f"{start} {ast.unparse(alias)}")
    return "\n".join(sorted(lines))


def _forget_method() -> None:
    """A running kernel would otherwise keep the definitions that it imported before."""
    for name in [name for name in sys.modules if name.startswith("scalpel_utils.method.")]:
        del sys.modules[name]
        vars(sys.modules["scalpel_utils.method"]).pop(name.rpartition(".")[2], None)
    linecache.checkcache()
    if traced := sys.modules.get("nnsight.tracing.globals"):  # nnsight keeps a trace's source
        for kept in (traced.SOURCES, traced.BLOCKS):
            kept.clear()
    importlib.invalidate_caches()


if __name__ == "__main__":
    export_method()
