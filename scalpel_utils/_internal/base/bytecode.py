"""What a loaded function does and names. It differs between versions of Python."""

import bisect
import dis
import inspect
from functools import cache
from types import CodeType


@cache
def instructions(code: CodeType, as_format_1: bool = False) -> str:
    """The code without its comments, docstring or layout.

    On Python 3.11, the keys of format 1 leave out the names of a call's keyword arguments.
    """
    steps = [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [op.offset for op in steps]

    def argument(op: dis.Instruction) -> object:
        if op.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, op.argval)
        if op.opname == "KW_NAMES" and not as_format_1:
            return code.co_consts[op.arg or 0]
        if isinstance(op.argval, frozenset):
            return sorted(op.argval, key=repr)
        return instructions(op.argval, as_format_1) if inspect.iscode(op.argval) else op.argval

    return repr([(op.opname, argument(op)) for op in steps])


def global_names(code: CodeType) -> frozenset[str]:
    return _names(code, ("LOAD_GLOBAL",))


def attribute_names(code: CodeType) -> frozenset[str]:
    return _names(code, ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"))


@cache
def _names(code: CodeType, loads: tuple[str, ...]) -> frozenset[str]:
    names = frozenset(op.argval for op in dis.get_instructions(code) if op.opname in loads)
    return names.union(*(_names(inner, loads) for inner in code.co_consts if inspect.iscode(inner)))
