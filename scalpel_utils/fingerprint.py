"""Cache keys: a hash of settings, data and weights, and of the code that is run on them.

A function stands for all the code that it can reach, in a notebook or in this package. Libraries
count by name only. The code is hashed as it was loaded, since its file may be newer.
"""

import bisect
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import BaseModel

# These modules keep, report or refuse a result. They cannot change one.
_BOOKKEEPING = ("artifacts", "cache", "devices", "errors", "files", "fingerprint", "progress")
_BY_NAME = types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc
_WEIGHT_DIGESTS: WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = WeakKeyDictionary()


def fingerprint(*things: Any) -> str:
    found = hashlib.sha256()
    for piece in _pieces(things, {}):
        found.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        found.update(b"\0")
    return found.hexdigest()[:20]


def _pieces(thing: Any, met: dict[Any, int]) -> Iterator[Any]:
    """`met` numbers the functions and classes so far, so that each is followed once."""
    if isinstance(thing, np.generic):
        thing = thing.item()
    if thing is None or isinstance(thing, str | bytes | int | float | range | slice | Path):
        yield repr(thing)
    elif isinstance(thing, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(thing).detach().cpu().contiguous()
        yield f"{tensor.dtype}{tuple(tensor.shape)}"
        yield tensor.flatten().view(torch.uint8).numpy().data
    elif isinstance(thing, types.FunctionType | type):
        code = inspect.unwrap(thing) if isinstance(thing, types.FunctionType) else thing
        yield f"{code.__name__} {met.get(code)}"
        if code not in met:
            met[code] = len(met)
            yield from _pieces(_code_parts(code) if _is_followed(code) else None, met)
    else:
        parts = _data_parts(thing)
        yield str(len(parts))
        for part in (type(thing), *parts):
            yield from _pieces(part, met)


def _code_parts(code: Any) -> list[Any]:
    if isinstance(code, type):
        members = {name: _unwrapped(member) for name, member in sorted(vars(code).items())}
        return [code.__bases__, {name: x for name, x in members.items() if _is_written(name, x)}]
    names = _names(code.__code__, "LOAD_GLOBAL")
    attributes = _names(code.__code__, "LOAD_ATTR", "LOAD_METHOD")
    used = {name: code.__globals__[name] for name in sorted(names & code.__globals__.keys())}
    for name, module in list(used.items()):
        if isinstance(module, types.ModuleType) and _is_followed(module):
            used[name] = {x: vars(module)[x] for x in sorted(attributes & vars(module).keys())}
    captured = [cell.cell_contents for cell in code.__closure__ or ()]
    return [_instructions(code.__code__), code.__defaults__, code.__kwdefaults__, captured, used]


def _data_parts(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, set | frozenset):
        return sorted(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, types.ModuleType | _BY_NAME):
        return [thing.__name__]
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if hasattr(thing, "__wrapped__"):  # a function under `functools.cache`
        return [thing.__wrapped__]
    if (
        isinstance(thing, types.GenericAlias | types.UnionType)
        or type(thing).__module__ == "typing"
    ):
        return []  # an annotation
    if hasattr(thing, "cache_key"):
        return [thing.cache_key]
    if isinstance(thing, torch.nn.Module):
        options = {name: value for name, value in vars(thing).items() if name[0] != "_"}
        return [options, list(thing.children()), _digest_of_weights(thing)]
    if isinstance(thing, BaseModel):
        return [thing.model_dump()]
    if dataclasses.is_dataclass(thing):
        return [vars(thing)]
    raise TypeError(
        f"Cannot tell when a {type(thing).__name__} changes, so work that uses one cannot be "
        "cached. Pass tensors, numbers, strings, lists or dicts instead."
    )


def _digest_of_weights(module: torch.nn.Module) -> str:
    """Hashing the paper's SAE takes seconds, so it is repeated only when a weight has changed.

    Sums along each axis show that, even after a write through `.data`. They are no key themselves,
    since their last digits depend on the device.
    """
    weights = dict(module.state_dict())
    sums = [[w.sum(axis) for axis in range(w.ndim)] if w.ndim > 1 else w for w in weights.values()]
    sign = fingerprint(sums)
    if module not in _WEIGHT_DIGESTS or _WEIGHT_DIGESTS[module][0] != sign:
        _WEIGHT_DIGESTS[module] = sign, fingerprint(weights)
    return _WEIGHT_DIGESTS[module][1]


def _is_followed(code: Any) -> bool:
    """Our code and a reader's are followed. That of Python and of installed libraries is not."""
    name = code.__name__ if isinstance(code, types.ModuleType) else str(code.__module__)
    package, _, rest = name.partition(".")
    if package == "scalpel_utils":
        return rest not in _BOOKKEEPING and not (
            isinstance(code, type) and issubclass(code, BaseModel)
        )
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = re.search(r"(site|dist)-packages", path) and package != "__main__"
    return not is_installed and package not in sys.stdlib_module_names


def _unwrapped(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _is_written(name: str, member: Any) -> bool:
    """False for what Python, `dataclass` or `NamedTuple` puts into a class."""
    if isinstance(member, types.FunctionType):
        is_generated = inspect.unwrap(member).__code__.co_filename == "<string>"
        return not is_generated and not name.startswith("__annotate")
    is_constant = isinstance(member, str | int | float | tuple | list | dict | torch.Tensor)
    return is_constant and not name.startswith("__")


@functools.cache
def _instructions(code: types.CodeType) -> str:
    """What the code does, without its comments, docstring or layout."""
    steps = [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [op.offset for op in steps]

    def argument(op: dis.Instruction) -> object:
        if op.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, op.argval)
        if op.opname == "KW_NAMES":  # Python 3.11 does not resolve it
            return code.co_consts[op.arg or 0]
        if isinstance(op.argval, frozenset):
            return sorted(op.argval, key=repr)
        return _instructions(op.argval) if inspect.iscode(op.argval) else op.argval

    return repr([(op.opname, argument(op)) for op in steps])


@functools.cache
def _names(code: types.CodeType, *loads: str) -> frozenset[str]:
    """The names that the code, or code nested in it, reads by these instructions."""
    names = frozenset(op.argval for op in dis.get_instructions(code) if op.opname in loads)
    return names.union(*(_names(each, *loads) for each in code.co_consts if inspect.iscode(each)))
