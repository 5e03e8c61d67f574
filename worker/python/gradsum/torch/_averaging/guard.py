"""Makes any use of a parameter wait until it is up to date.

For that time the parameter is of a subclass of its own class, through which PyTorch sends every
function and attribute.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Prepare = Callable[[Tensor], None]

_GUARD = "_gradsum_guard"

_Tensor: Any = Tensor
_DESCRIPTION = [
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "requires_grad")),
    *(Tensor.size, Tensor.dim, Tensor.numel),
]
GRADIENT = [_Tensor.grad.__get__, _Tensor.grad.__set__]


class _Guard(NamedTuple):
    own_class: type[Tensor]
    prepare: Prepare
    harmless: Collection[object]


def hold(parameter: Tensor, prepare: Prepare, harmless: Collection[object] = ()) -> None:
    """`prepare` is called before the next use, other than by the `harmless` functions. It must
    release the parameter."""
    release(parameter)
    vars(parameter)[_GUARD] = _Guard(type(parameter), prepare, harmless)
    parameter.__class__ = _guarded(type(parameter))


def release(parameter: Tensor) -> None:
    if guard := vars(parameter).pop(_GUARD, None):
        parameter.__class__ = guard.own_class


def has_views(parameter: Tensor) -> bool:
    """Whether other tensors share its memory. No guard would notice their use."""
    storage = parameter.untyped_storage()  # which counts as a user, as the parameter does
    return torch._C._storage_Use_Count(storage._cdata) > 2


def _prepare(tensor: object) -> None:
    if isinstance(tensor, Tensor) and (guard := vars(tensor).get(_GUARD)):
        guard.prepare(tensor)


def _call(_: type, function: Any, __: object, arguments: Any = (), keywords: Any = None) -> Any:
    guard = arguments and isinstance(arguments[0], Tensor) and vars(arguments[0]).get(_GUARD)
    if guard and (function in guard.harmless or function in _DESCRIPTION):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(keywords or {}))
    for each in tree_leaves((arguments, keywords)):
        _prepare(each)
    return function(*arguments, **(keywords or {}))


def _unguarded(name: str) -> Callable[..., Any]:
    """These methods would give a copy the guarded class."""

    def method(parameter: Tensor, argument: object) -> Any:
        _prepare(parameter)
        return getattr(parameter, name)(argument)

    return method


@functools.cache
def _guarded(base: type) -> Any:
    methods = {name: _unguarded(name) for name in ("__deepcopy__", "__reduce_ex__")}
    call: object = classmethod(torch.compiler.disable(_call))
    return type(base.__name__, (base,), {"__torch_function__": call, **methods})
