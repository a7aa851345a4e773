"""Content hashes for cache keys: of settings, data, weights, and the code that uses them.

A function stands for all the code that it can reach, in a notebook or in this package: the globals
that it names, and of each class or module that it meets, the members whose names it uses.
Libraries count by name only. We hash the code as loaded, since its file may be newer.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import BaseModel

from .bytecode import attribute_names, global_names, instructions

Piece = str | memoryview

# These keep, report or refuse a result. They cannot change one.
_BOOKKEEPING = ("artifacts", "checkpoint", "errors", "files", "fingerprint", "progress", "store")
_NAMED = types.BuiltinFunctionType | types.MethodDescriptorType | np.ufunc
_CONSTANT = (str, int, float, tuple, list, dict)
_HASHED: WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = WeakKeyDictionary()


def fingerprint(*things: Any) -> str:
    return digest(Walk().whole(things))


def digest(pieces: Iterable[Piece]) -> str:
    found = hashlib.sha256()
    for piece in pieces:
        found.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        found.update(b"\0")
    return found.hexdigest()[:20]


class Walk:
    """One pass over some things. Afterwards, `functions` and `constants` hold the code it met."""

    def __init__(self) -> None:
        self.functions: dict[types.FunctionType, int] = {}
        self.constants: dict[str, Any] = {}
        self._attributes: set[str] = set()
        self._owners: dict[Any, None] = {}  # classes and modules, in the order of meeting
        self._rules: dict[int, Any] = {}

    def whole(self, thing: Any) -> Iterator[Piece]:
        yield from self.value(thing)
        done: set[tuple[Any, str]] = set()
        while members := [member for member in self._members() if member[:2] not in done]:
            for owner, name, member in members:
                done.add((owner, name))
                yield from self._global(name, member, lenient=True)

    def value(self, thing: Any, lenient: bool = False) -> Iterator[Piece]:
        """Without the methods of its class. Stored files are named by this, so it cannot change."""
        if isinstance(thing, np.generic):
            thing = thing.item()
        if thing is None or isinstance(thing, str | bytes | int | float | range | slice):
            yield repr(thing)
        elif isinstance(thing, torch.Tensor | np.ndarray):
            tensor = torch.as_tensor(thing).detach().cpu().contiguous()
            yield f"{tensor.dtype}{tuple(tensor.shape)}"
            yield tensor.flatten().view(torch.uint8).numpy().data
        elif isinstance(thing, types.FunctionType):
            yield from self._function(inspect.unwrap(thing))
        else:
            self._meet(thing)
            parts = _parts(thing, lenient)
            yield f"{type(thing).__name__}[{len(parts)}]"
            for part in parts:
                yield from self.value(part, lenient)

    def _function(self, function: Any) -> Iterator[Piece]:
        if not _is_followed(function):
            yield function.__name__
        elif function in self.functions:
            yield f"function {self.functions[function]} again"
        else:
            self.functions[function], code = len(self.functions), function.__code__
            self._attributes |= attribute_names(code)
            # The package's globals include libraries' objects, which never change.
            lenient = _is_ours(function.__module__)
            captured = [cell.cell_contents for cell in function.__closure__ or ()]
            yield instructions(code)
            yield from self.value((function.__defaults__, function.__kwdefaults__, captured))
            for name in sorted(global_names(code) & function.__globals__.keys()):
                yield from self._global(name, function.__globals__[name], lenient)

    def _global(self, name: str, thing: Any, lenient: bool) -> Iterator[Piece]:
        if isinstance(thing, _CONSTANT):
            self.constants[name] = thing
        yield name
        yield from self.value(thing, lenient)

    def _meet(self, thing: Any) -> None:
        if isinstance(thing, types.ModuleType):
            self._owners |= {thing: None} if _is_ours(thing.__name__) else {}
            return
        for owner in (thing if isinstance(thing, type) else type(thing)).__mro__:
            if _is_written_here(owner):
                self._owners[owner] = None
        if not isinstance(thing, type) and hasattr(thing, "code_key"):  # code that it holds as data
            self._rules[id(thing)] = thing

    def _members(self) -> Iterator[tuple[Any, str, Any]]:
        for number, thing in list(self._rules.items()) if self.functions else ():
            yield number, "code_key", thing.code_key
        for owner in list(self._owners):
            is_readers = getattr(owner, "__module__", "") == "__main__"
            for name, member in sorted(vars(owner).items()) if is_readers or self.functions else ():
                for wrapped in ("__func__", "fget", "func"):  # static methods and properties
                    if isinstance(owner, type) and not isinstance(member, functools.partial):
                        member = getattr(member, wrapped, member)
                if _is_generated(owner, name, member):
                    continue
                if is_readers or name in self._attributes or _is_implicit(owner, name, member):
                    yield owner, name, member


def _parts(thing: Any, lenient: bool) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, set | frozenset):
        return sorted(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, types.ModuleType | type | _NAMED):
        return [thing.__name__]
    if isinstance(thing, re.Pattern):
        return [thing.pattern, thing.flags]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if hasattr(thing, "cache_key"):
        return [thing.cache_key]
    if isinstance(thing, torch.nn.Module):
        options = {name: value for name, value in vars(thing).items() if name[0] != "_"}
        return [options, _digest_of_weights(thing)]
    if isinstance(thing, BaseModel):
        return [thing.model_dump()]
    if dataclasses.is_dataclass(thing):
        return [vars(thing)]
    if lenient:
        return []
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
    sums = {
        name: [w.sum(i) for i in range(w.ndim)] if w.ndim > 1 else w for name, w in weights.items()
    }
    sign = fingerprint(sums)
    if module not in _HASHED or _HASHED[module][0] != sign:
        _HASHED[module] = sign, fingerprint(weights)
    return _HASHED[module][1]


def _is_ours(module: str | None) -> bool:
    return str(module).partition(".")[0] == "scalpel_utils"


def _is_bookkeeping(module: str) -> bool:
    wing, _, name = module.rpartition(".")
    return wing == __package__ and name in _BOOKKEEPING


def _is_written_here(owner: type) -> bool:
    module = owner.__module__
    return module == "__main__" or (_is_ours(module) and not _is_bookkeeping(module))


def _is_followed(function: Any) -> bool:
    module = str(function.__module__)
    if _is_ours(module):
        return not _is_bookkeeping(module)
    if not isinstance(function, types.FunctionType):
        return False
    installed = re.search(r"(site|dist)-packages|lib.python", function.__code__.co_filename, re.I)
    return not installed and module.partition(".")[0] not in sys.stdlib_module_names


def _is_generated(owner: Any, name: str, member: Any) -> bool:
    """What Python, `dataclass` or `NamedTuple` puts into a class."""
    if not isinstance(member, types.FunctionType):
        return isinstance(owner, type) and (
            name.startswith(("__", "_abc")) or not _is_plain(member)
        )
    is_record = dataclasses.is_dataclass(owner) or hasattr(owner, "_fields")
    from_text = inspect.unwrap(member).__code__.co_filename == "<string>"
    return name.startswith("__annotate") or (is_record and from_text and name.startswith("__"))


def _is_plain(member: Any) -> bool:
    return isinstance(member, (*_CONSTANT, torch.Tensor, functools.partial))


def _is_implicit(owner: Any, name: str, member: Any) -> bool:
    """A method that Python or a library calls, such as `__len__`, `forward` or `backward`."""
    if not (isinstance(owner, type) and isinstance(member, types.FunctionType)):
        return False
    libraries = [base for base in owner.__mro__ if not _is_written_here(base)]
    return name.startswith("__") or any(hasattr(base, name) for base in libraries)
