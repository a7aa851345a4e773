"""A digest of what source code does, the same on every version of Python.

Comments, layout, docstrings, annotations and the wording of errors play no part in it.
"""

import ast
import hashlib
from typing import Any

_IGNORED = ("annotation", "returns", "type_comment", "kind", "ctx")


def substance(source: str) -> str:
    return hashlib.sha256(repr(_plain(ast.parse(source))).encode()).hexdigest()[:12]


def _plain(node: Any) -> Any:
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_prose(item)]
    if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
        return "Raise", _plain(node.exc.func)
    if isinstance(node, ast.AnnAssign) and node.value:
        return _plain(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty pieces
        return "JoinedStr", _plain([v for v in node.values if getattr(v, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = [(name, _plain(v)) for name, v in ast.iter_fields(node) if name not in _IGNORED]
        return type(node).__name__, sorted(item for item in fields if item[1] not in ([], "None"))
    return ascii(node)


def _is_prose(node: Any) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant and isinstance(node.value.value, str)
