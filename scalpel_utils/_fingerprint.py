"""Content hashes for cache keys: of settings, data, weights, and the code that uses them."""

import bisect
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel


def fingerprint(*things: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(things, set()):
        digest.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        digest.update(b"\0")
    return digest.hexdigest()[:20]


def _pieces(thing: Any, enclosing: set[Any]) -> Iterator[str | memoryview]:
    if isinstance(thing, np.generic):
        thing = thing.item()
    if thing is None or isinstance(thing, str | bytes | int | float | range | slice):
        yield repr(thing)
    elif isinstance(thing, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(thing).detach().cpu().contiguous()
        yield f"{tensor.dtype}{tuple(tensor.shape)}"
        yield tensor.flatten().view(torch.uint8).numpy().data
    else:
        parts = _parts(thing, enclosing) + _readers_methods(thing)
        yield f"{type(thing).__name__}[{len(parts)}]"
        if isinstance(thing, types.FunctionType):
            enclosing = enclosing | {inspect.unwrap(thing)}  # a function may call itself
        for part in parts:
            yield from _pieces(part, enclosing)


def _parts(thing: Any, enclosing: set[Any]) -> list[Any]:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, set | frozenset):
        return sorted(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, types.ModuleType):
        return [thing.__name__]
    if isinstance(thing, type | types.BuiltinFunctionType | np.ufunc):
        return [thing.__name__]
    if isinstance(thing, types.FunctionType):
        return _function_parts(thing, enclosing)
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if hasattr(thing, "cache_key"):
        return [thing.cache_key]
    if isinstance(thing, torch.nn.Module):
        options = {name: value for name, value in vars(thing).items() if name[0] != "_"}
        return [options, dict(thing.state_dict())]
    if isinstance(thing, BaseModel):
        return [thing.model_dump()]
    if dataclasses.is_dataclass(thing):
        return [vars(thing)]
    raise TypeError(
        f"Cannot tell when a {type(thing).__name__} changes, so work that uses one cannot be "
        "cached. Pass tensors, numbers, strings, lists or dicts instead."
    )


def _readers_methods(thing: Any) -> list[Any]:
    """The code of a class that a reader wrote in a notebook, given the class or an instance."""
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    members = [member for c in classes if c.__module__ == "__main__" for member in vars(c).values()]
    functions = [getattr(m, "__func__", None) or getattr(m, "fget", m) for m in members]
    return [function for function in functions if isinstance(function, types.FunctionType)]


def _function_parts(function: Any, enclosing: set[Any]) -> list[Any]:
    """A function's code and captured values. For a reader's function, the globals it uses too."""
    function = inspect.unwrap(function)
    is_ours = str(function.__module__).startswith("scalpel_utils")
    in_library = re.search(r"(site|dist)-packages|lib.python", function.__code__.co_filename, re.I)
    if function in enclosing or (in_library and not is_ours):
        return [function.__name__]
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    parts = [
        _code_text(function.__code__),
        function.__defaults__,
        function.__kwdefaults__,
        captured,
    ]
    if not is_ours:
        used = _global_names(function.__code__) & function.__globals__.keys()
        parts += [(name, function.__globals__[name]) for name in sorted(used)]
    return parts


def _global_names(code: types.CodeType) -> set[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return names.union(*map(_global_names, inner))


def _code_text(code: types.CodeType) -> str:
    """What the code does, without its comments, docstring or layout."""
    steps = [op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG")]
    offsets = [op.offset for op in steps]

    def argument(op: dis.Instruction) -> object:
        if op.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, op.argval)
        if isinstance(op.argval, frozenset):
            return sorted(op.argval, key=repr)
        return _code_text(op.argval) if inspect.iscode(op.argval) else op.argval

    return repr([(op.opname, argument(op)) for op in steps])
