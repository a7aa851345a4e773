"""A stand-in for a GPU. Its tensors say that they are elsewhere, and their values are on the CPU.

It objects where CUDA does: to operands on two devices, a CPU's generator, and `.numpy()`. It also
counts the host's waits. Importing it changes torch for good, so only a child process may.
"""

from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "second"
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SIZED_BY_VALUES = (aten.nonzero, aten.bincount, aten._unique2, aten.masked_select)
FACTORIES = (aten._copy_from.default, aten.empty.memory_format, aten.empty_strided.default)
waits = []  # the name of each operation whose result the host has to wait for


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # or moving a model unties its weights


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        shape = (values.shape, values.stride(), values.storage_offset())
        remote = cls._make_wrapper_subclass(cls, *shape, dtype=values.dtype, device=DEVICE)
        remote.real_values = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("Copy this tensor to the CPU before it goes to NumPy.")

    def __repr__(self):
        return f"Remote({self.real_values!r})"

    def __format__(self, spec):
        return format(self.cpu(), spec)


def refuse_a_mix(operation, args, kwargs):
    if operation.overloadpacket in INDEXING:  # indices may come from the CPU
        args = (args[0], *args[2:])
    is_a_copy = operation.overloadpacket in (aten.copy_, aten._copy_from)
    for place, operand in enumerate(tree_leaves((args, kwargs))):
        if isinstance(operand, torch.Generator):
            raise RuntimeError(f"{operation} got a generator of the CPU.")
        is_local = isinstance(operand, torch.Tensor) and operand.is_cpu and not is_a_copy
        if is_local and (operand.ndim or (place == 0 and operation._schema.is_mutable)):
            raise RuntimeError(f"{operation} got tensors on two devices.")


def here(thing):
    if isinstance(thing, torch.device):
        return torch.device("cpu")
    return thing.real_values if isinstance(thing, Remote) else thing


def compute(operation, *args, **kwargs):
    refuse_a_mix(operation, args, kwargs)
    if operation is aten._copy_from.default:
        here(args[1]).copy_(here(args[0]))
        return args[1]
    result = operation(*tree_map(here, args), **tree_map(here, kwargs))
    leaves = (kwargs.get("device") or DEVICE).type == "cpu"
    is_masked = operation.overloadpacket in INDEXING and any(
        isinstance(index, Remote) and index.dtype == torch.bool for index in args[1]
    )
    is_a_number = isinstance(result, bool | int | float)
    if leaves or is_masked or is_a_number or operation.overloadpacket in SIZED_BY_VALUES:
        waits.append(str(operation))
    if leaves:
        return result
    if operation._schema.is_mutable:
        return written(tree_leaves((args, kwargs)), result)
    return tree_map(lambda x: Remote(x) if isinstance(x, torch.Tensor) else x, result)


def written(operands, result):
    """An operation in place returns its own operands, which `squeeze_` may have reshaped."""

    def operand(values):
        found = next((x for x in operands if here(x) is values), None)
        if isinstance(found, Remote) and found.shape != values.shape:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                found.data = Remote(values)
        return Remote(values) if found is None and values is not None else found

    return tree_map(operand, result)


# Factories have no Remote operand to send them to `compute`.
_operations, _every = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for factory in FACTORIES:
    _operations.impl(factory, partial(compute, factory), "PrivateUse1")
_every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
