"""BytePS's calls for joining a job and for summing tensors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsum import _membership
from gradsum._library import Error, Op
from gradsum._membership import current_group as current_group
from gradsum._membership import declare as declare
from gradsum._membership import is_initialized as is_initialized
from gradsum._membership import local_rank as local_rank
from gradsum._membership import local_size as local_size
from gradsum._membership import max_size as max_size
from gradsum._membership import rank as rank
from gradsum._membership import regroup as regroup
from gradsum._membership import resume as resume
from gradsum._membership import shutdown as shutdown
from gradsum._membership import size as size
from gradsum._membership import suspend as suspend
from gradsum._negotiation import Negotiated, Waitable
from gradsum.torch import _backward, _rendezvous, _spare_servers, _transfer
from gradsum.torch.compression import EXACT, Compression, Compressor, Wire, wire_of

_membership.before_leaving.append(_spare_servers.release)


def init(lazy: bool = True) -> None:
    """For process_sets.init(), which scripts call."""
    _backward.listen_for_interrupts()
    _membership.init(_rendezvous.join_launched)


@dataclass(eq=False)
class Handle:
    """For poll() and synchronize(), which also take the operations of Horovod's calls."""

    _transfer: Waitable
    result: Tensor

    def wait(self, seconds: float = math.inf) -> bool:
        return self._transfer.wait(seconds)


def poll(handle: Handle | Negotiated) -> bool:
    """Whether synchronize() would return, or raise, at once."""
    try:
        return handle.wait(0)
    except Error:
        return True


def synchronize(handle: Handle | Negotiated) -> Any:
    """Waits for an operation, and returns its output."""
    _backward.wait(handle)
    return handle.result


def _start(
    tensor: Tensor, output: Tensor, average: bool, name: str | None, urgency: int, wire: Wire
) -> Handle:
    op = Op.MEAN if average else Op.SUM
    return Handle(
        _transfer.allreduce(current_group(), tensor, output, op, name, urgency, wire), output
    )


def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    wire: Wire = EXACT,
) -> Handle:
    """Starts to sum or average into a new tensor. `tensor` must not change until it has finished.

    Ranks may submit names in any order, and a higher priority goes first. Calls without a name are
    matched by their order. `version` has no effect.
    """
    return _start(tensor, tensor.new_empty(tensor.shape), average, name, priority, wire)


def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    wire: Wire = EXACT,
) -> Handle:
    return _start(tensor, tensor, average, name, priority, wire)


byteps_push_pull = push_pull_async_inplace


def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    wire: Wire = EXACT,
) -> Tensor:
    synchronize(_start(tensor, tensor, average, name, priority, wire))
    return tensor


class _PushPull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, average: bool, name: str | None, priority: int, wire: Wire
    ) -> Tensor:
        # A gradient must not get its tensor's residual.
        backward_name = f"{name}, backward" if wire.residuals else name
        ctx.arguments = average, backward_name, priority, wire
        handle = push_pull_async(tensor, average, name, priority=priority, wire=wire)
        synchronize(handle)
        return handle.result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _PushPull.apply(gradient, *ctx.arguments), None, None, None, None  # type: ignore[no-untyped-call]


def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Compressor = Compression.none,
) -> Tensor:
    """Returns the mean or the sum over all ranks. It is differentiable."""
    sent, context = compression.compress(tensor)
    wire = wire_of(compression)
    summed = _PushPull.apply(sent, average, name, priority, wire)  # type: ignore[no-untyped-call]
    return compression.decompress(summed, context)
