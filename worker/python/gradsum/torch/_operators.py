"""Serves PyTorch's c10d operators for gradsum's groups.

A call of Gloo or NCCL goes from the group through PyTorch's dispatcher to a backend in C++. The
dispatcher is where tensor subclasses are unwrapped, dispatch modes and the profiler see the call,
and each type of device finds its backend. A backend cannot be written in Python, so gradsum's calls
take the same way, and leave it at its last step. Those of other groups are passed on from there.
"""

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from gradsum._library import Op
from gradsum._registration import NAME
from gradsum.torch import _eager
from gradsum.torch._collectives import Collectives, Reduction
from gradsum.torch._work import Work

_c10d: Any = torch._C._distributed_c10d
_autograd: Any = torch.autograd
_LAST_STEP = torch._C.DispatchKey.BackendSelect
_BEYOND = torch._C._dispatch_keyset_full_after(_LAST_STEP)

# Each operator's name in the profiler, as Gloo or NCCL has it, and which argument is its input.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "reduce_": ("reduce", 0),
    "broadcast_": ("broadcast", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recvAnySource", 0),
    "barrier": ("barrier", 0),
}
_ASYNC = ("async_op", "asyncOp")
_NOT_PASSED = ("process_group", "sparse_indices", "root_tensor", "device_ids", "timeout", *_ASYNC)

_served: weakref.WeakKeyDictionary[dist.ProcessGroup, Collectives] = weakref.WeakKeyDictionary()


@dataclass
class _Call:
    """A call of a group's method. It carries what is lost on the way through C++: the reduction
    and its factor on the way in, and the Python side of the work on the way out."""

    group: dist.ProcessGroup
    arguments: Sequence[Any]
    work: Work | None = None


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()


def serve(group: dist.ProcessGroup, collectives: Collectives) -> None:
    _register_kernels()
    _served[group] = collectives


def call(group: dist.ProcessGroup, method: str, *arguments: Any, **keywords: Any) -> Any:
    """Calls a method of one of PyTorch's plain groups."""
    outer, _current.call = _current.call, _Call(group, (*arguments, *keywords.values()))
    try:
        work = getattr(group, method)(*arguments, **keywords)
        return _current.call.work or work
    finally:
        _current.call = outer


def _reduction(boxed: Any, made: _Call | None) -> Reduction:
    given = (getattr(each, "reduceOp", each) for each in made.arguments) if made else ()
    op: Any = next((each for each in given if isinstance(each, dist.ReduceOp)), dist.ReduceOp.SUM)
    name = dist.ReduceOp.RedOpType(getattr(op, "op", op) if made else boxed.op()).name
    if name != "PREMUL_SUM":
        return Reduction(Op["MEAN" if name == "AVG" else name])
    if type(op) is not dist.ReduceOp:
        raise ValueError("PREMUL_SUM needs its factor, and a call through torch.distributed")
    return Reduction(Op.SUM, cast(Any, op).__getstate__()[1])


def _tensors_in(argument: Any) -> list[Tensor]:
    if isinstance(argument, list):
        return [tensor for item in argument for tensor in _tensors_in(item)]
    return [argument] if isinstance(argument, Tensor) else []


class _Kernel:
    def __init__(self, name: str) -> None:
        self._operator = getattr(torch.ops.c10d, name).default
        self._method = name.strip("_")
        self._title, self._input = _OPERATORS[name]
        self._parameters = [each.name for each in self._operator._schema.arguments]
        self._group = self._parameters.index("process_group")
        self._returns_outputs = len(self._operator._schema.returns) == 2

    def run(self, keys: Any, *arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[self._group])
        collectives = _served.get(group)
        if not collectives or not self._is_for(collectives, arguments):
            return self._operator.redispatch(keys & _BEYOND, *arguments)
        made = _current.call if _current.call and _current.call.group is group else None
        try:
            work = self._start(collectives, arguments, made)
        except BaseException:
            # PyTorch would leave a batch open, and no later call would wait for its result.
            collectives.stop_batching()
            raise
        if made:
            made.work = work
        # Whether PyTorch lists every work for compiled code to wait for.
        is_listed = _c10d._allow_inflight_collective_as_graph_input()
        boxed = (work.for_cpp(is_listed=is_listed) if is_listed or not made else work).boxed()
        return (arguments[0], boxed) if self._returns_outputs else boxed

    def _is_for(self, collectives: Collectives, arguments: Sequence[Any]) -> bool:
        tensors = _tensors_in(arguments[0]) or _tensors_in(arguments[1])
        return self._method == "barrier" or tensors[0].device.type in collectives.devices

    def _start(self, collectives: Collectives, arguments: Sequence[Any], made: Any) -> Work:
        named = dict(zip(self._parameters, arguments, strict=False))  # without trailing defaults
        if "reduce_op" in named:
            named["reduce_op"] = _reduction(named["reduce_op"], made)
        passed = [value for name, value in named.items() if name not in _NOT_PASSED]
        record = None
        if _autograd._profiler_enabled():
            inputs = _tensors_in(arguments[self._input])
            record = _autograd._record_function_with_args_enter(f"{NAME}:{self._title}", *inputs)
        milliseconds = named.get("timeout", -1)
        limit = milliseconds / 1000 if milliseconds > 0 else math.inf
        work = Work(self._title, getattr(collectives, self._method)(*passed), limit)
        if record is not None:
            work.end_record(record)
        collectives.track(work, is_async=named.get("async_op", True))
        return work


@functools.cache
def _register_kernels() -> object:
    """Not with torch.library, which would take them back before the last exit handler has run."""
    library: Any = torch._C._dispatch_library("IMPL", "c10d", "")
    for name in _OPERATORS:
        library.impl(name, _LAST_STEP, _eager.function(_Kernel(name).run), True)
    return library
