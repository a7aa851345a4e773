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
_BY_NAME = types.ModuleType | types.MethodDescriptorType | np.ufunc
_BY_REPR = str | bytes | int | float | range | slice | Path | torch.dtype | torch.device | None
_GENERIC = types.GenericAlias | types.UnionType
_TORCHS_OWN = {name for name in vars(torch.nn.Module()) if name.startswith("_")}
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
    if isinstance(thing, _BY_REPR):
        yield repr(thing)
    elif type(thing) in (list, tuple) and set(map(type, thing)) <= {int, str}:
        yield repr(thing)  # most of what is hashed is token ids
    elif isinstance(thing, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(thing.copy() if isinstance(thing, np.ndarray) else thing)
        yield f"{tensor.dtype}{tuple(tensor.shape)}"
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        yield flat.view(torch.uint8).numpy().data
    elif isinstance(thing, types.FunctionType | type):
        code = thing if isinstance(thing, type) else inspect.unwrap(thing, stop=_is_followed)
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
        written = {name: x for name, x in members.items() if _is_written(code, name, x)}
        fields = dataclasses.fields(code) if dataclasses.is_dataclass(code) else ()
        return [code.__bases__, written, [(x.name, x.default_factory) for x in fields]]
    names = _names(code.__code__, "LOAD_GLOBAL")
    attributes = _names(code.__code__, "LOAD_ATTR", "LOAD_METHOD")
    used = {name: code.__globals__[name] for name in sorted(names & code.__globals__.keys())}
    modules = [x for x in used.values() if isinstance(x, types.ModuleType)]
    for module in filter(_is_followed, modules):  # the list grows, for `package.module.function`
        for name in sorted(attributes & vars(module).keys()):
            member = used[f"{module.__name__}.{name}"] = vars(module)[name]
            if isinstance(member, types.ModuleType) and member not in modules:
                modules.append(member)
    captured = [cell.cell_contents for cell in code.__closure__ or ()]
    return [_instructions(code.__code__), code.__defaults__, code.__kwdefaults__, captured, used]


def _data_parts(thing: Any) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, set | frozenset):
        return sorted(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, _BY_NAME):
        return [thing.__name__]
    if isinstance(thing, types.BuiltinFunctionType):  # it may be a method, such as `vector.add`
        return [thing.__name__, thing.__self__]
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if hasattr(thing, "__wrapped__"):  # a function under `functools.cache`
        return [thing.__wrapped__]
    if isinstance(thing, _GENERIC) or type(thing).__module__ == "typing":
        return []  # an annotation
    if hasattr(thing, "cache_key"):
        return [thing.cache_key]
    if isinstance(thing, torch.nn.Module):
        options = {name: value for name, value in vars(thing).items() if name not in _TORCHS_OWN}
        return [options, list(thing.children()), _digest_of_weights(thing)]
    if isinstance(thing, BaseModel):
        return [thing.model_dump()]
    if dataclasses.is_dataclass(thing):
        return [vars(thing)]
    if not _is_followed(type(thing)):  # a library's own object, such as `scipy.stats.beta`
        library = getattr(inspect.getmodule(type(thing)), "__dict__", {})
        if names := [name for name, member in library.items() if member is thing]:
            return names[:1]
    raise TypeError(
        f"Cannot tell when a {type(thing).__name__} changes, so work that uses one cannot be "
        "cached. Pass tensors, numbers, strings, lists or dicts instead."
    )


def _digest_of_weights(module: torch.nn.Module) -> str:
    """Hashing the paper's SAE takes seconds, so it is repeated only when a weight has changed.

    Sums along each axis show that, even after a write through `.data`. They are no key themselves,
    since their last digits depend on the device.
    """
    weights = dict(module.state_dict()) | dict(module.named_buffers())  # some are never saved
    sums = [[w.sum(axis) for axis in range(w.ndim)] if w.ndim > 1 else w for w in weights.values()]
    sign = fingerprint(sums)
    if module not in _WEIGHT_DIGESTS or _WEIGHT_DIGESTS[module][0] != sign:
        _WEIGHT_DIGESTS[module] = sign, fingerprint(weights)
    return _WEIGHT_DIGESTS[module][1]


def _is_followed(code: Any) -> bool:
    """Our code and a reader's are followed. That of Python and of installed libraries is not."""
    if isinstance(code, types.FunctionType):  # a decorator copies `__module__`, but not the globals
        name = code.__globals__.get("__name__", "__main__")
    else:
        name = code.__name__ if isinstance(code, types.ModuleType) else str(code.__module__)
    package, _, rest = name.partition(".")
    if package == "scalpel_utils":
        is_settings = isinstance(code, type) and issubclass(code, BaseModel)
        return rest not in _BOOKKEEPING and not is_settings
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = re.search(r"(site|dist)-packages", path) and package != "__main__"
    return not is_installed and package not in sys.stdlib_module_names


def _unwrapped(member: Any) -> Any:
    if isinstance(member, functools.cached_property):
        return member.func
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _is_written(owner: type, name: str, member: Any) -> bool:
    """False for what Python, `dataclass` or `NamedTuple` puts into a class."""
    if not name.startswith("__"):  # a field of a NamedTuple is a descriptor, and no method
        return name != "_abc_impl" and not inspect.isdatadescriptor(member)
    if not isinstance(member, types.FunctionType) or name.startswith("__annotate"):
        return False
    is_record = dataclasses.is_dataclass(owner) or issubclass(owner, tuple)
    return not (is_record and inspect.unwrap(member).__code__.co_filename == "<string>")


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
