"""Makes any use of a parameter wait until it is up to date.

For that time the parameter is of a subclass of its own class, through which PyTorch sends every
function and attribute.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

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


def hold(parameter: Tensor, prepare: Prepare, harmless: Collection[object] = ()) -> None:
    """`prepare` is called before the next use, other than by the `harmless` functions. It must
    release the parameter."""
    release(parameter)
    vars(parameter)[_GUARD] = type(parameter), prepare, harmless
    parameter.__class__ = _guarded(type(parameter))


def release(parameter: Tensor) -> None:
    if guard := vars(parameter).pop(_GUARD, None):
        parameter.__class__ = guard[0]


def _use(tensor: Tensor, function: object = None) -> None:
    if guard := vars(tensor).get(_GUARD):
        _, prepare, harmless = guard
        if function not in _DESCRIPTION and function not in harmless:
            prepare(tensor)


def _call(_: type, function: Any, __: object, arguments: Any = (), keywords: Any = None) -> Any:
    tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
    for tensor in tensors:
        _use(tensor, function)
    is_held = any(_GUARD in vars(tensor) for tensor in tensors)
    with torch._C.DisableTorchFunctionSubclass() if is_held else contextlib.nullcontext():
        return function(*arguments, **(keywords or {}))


def _unguarded(name: str) -> Callable[..., Any]:
    """These methods would give a copy the guarded class."""

    def method(parameter: Tensor, argument: object) -> Any:
        _use(parameter)
        return getattr(parameter, name)(argument)

    return method


@functools.cache
def _guarded(base: type) -> Any:
    methods = {name: _unguarded(name) for name in ("__deepcopy__", "__reduce_ex__")}
    call: object = classmethod(torch.compiler.disable(_call))
    return type(base.__name__, (base,), {"__torch_function__": call, **methods})
