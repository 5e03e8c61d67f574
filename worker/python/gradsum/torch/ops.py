"""BytePS's calls for joining a job and for summing tensors."""

import contextlib
import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsum import _lifetime
from gradsum._group import Group
from gradsum._job import Settings
from gradsum._library import Error, Op, Regrouped, Way
from gradsum.torch import _backward, _regrouping, _rendezvous, _spare_servers, _transfer
from gradsum.torch._negotiation import Negotiated, Waitable
from gradsum.torch.compression import EXACT, Compression, Compressor, Wire, wire_of

_group: Group | None = None  # between init() and shutdown()
_suspended: Group | None = None  # in an elastic job, between suspend() and resume()


def init(lazy: bool = True) -> None:
    """For process_sets.init(), which scripts call."""
    global _group
    _backward.listen_for_interrupts()
    if _suspended:
        resume(num_workers=0, num_servers=0)
    elif not is_initialized() or current_group().job.is_leaving:
        _group = _regrouping.assemble(_rendezvous.join_launched())


def regroup() -> None:
    """For elastic.run(): takes the job's new ranks, after Regrouped was raised."""
    global _group
    _group = _regrouping.assemble(current_group(), is_in_run=True)


def is_initialized() -> bool:
    return _group is not None and _group.job.is_ours()


def current_group() -> Group:
    if not _group or not _group.job.is_ours():
        raise Error("this process is in no job; call gradsum.torch.init() first")
    return _group


def shutdown() -> None:
    """Leaves the job, once all ranks do. It also runs at exit."""
    global _group, _suspended
    group, _group, _suspended = _group or _suspended, None, None
    if group:
        _spare_servers.release()
        _lifetime.leave(group)
        if group.job.is_leaving:
            group.job.wait_until_left()


def suspend() -> None:
    """Leaves the job. Wrapped models and optimizers go on working after resume().

    An elastic job keeps this machine's place, until the process exits or calls shutdown().
    """
    global _group, _suspended
    if not is_initialized() or not current_group().job.min_size:
        shutdown()
        return
    _suspended, _group = current_group(), None
    _suspended.job.plan_departure(Way.LEAVE)
    with contextlib.suppress(Regrouped):
        _suspended.job.commit()  # so that no rank leaves while another is in its last step


def resume(num_workers: int, num_servers: int, global_rank: int = -1) -> None:
    """Joins a new job at the same address, of `num_workers` machines and `num_servers` servers.

    An elastic job goes on instead, once it has at least `num_workers` machines. It numbers the
    ranks itself, and uses the servers that are there.
    """
    global _group, _suspended
    if _suspended:
        job = _suspended.job
        if num_workers > (most := _regrouping.most_ranks(job) // job.local_size):
            raise ValueError(f"an elastic job has at most its DMLC_NUM_WORKER={most} machines")
        job.plan_departure(Way.FINALIZE)
        group, _suspended = _suspended, None
        _group = _regrouping.assemble(group, max(num_workers * job.local_size, job.min_size))
        return
    if _lifetime.WORLD in _lifetime.current_jobs():
        raise Error("resume() needs suspend() first, and no process group of gradsum's")
    earlier = _lifetime.latest_world()
    settings: Settings = {
        **(earlier.settings if earlier else {}),
        "DMLC_NUM_WORKER": num_workers,
        "DMLC_NUM_SERVER": num_servers,
    }
    if global_rank >= 0:
        settings = {**settings, "BYTEPS_GLOBAL_RANK": global_rank, "DMLC_WORKER_ID": ""}
    # The launcher's count no longer holds for a process that has a rank of its own.
    if global_rank >= 0 or os.environ.get("BYTEPS_LOCAL_RANK"):
        settings = {**settings, "GRADSUM_IGNORE_LAUNCHER": 1}
    _group = _regrouping.assemble(_lifetime.join(settings))


def size() -> int:
    return current_group().size


def max_size() -> int:
    """The size to which an elastic job can grow."""
    return _regrouping.most_ranks(current_group().job)


def rank() -> int:
    return current_group().rank


# Where ranks each count as a machine, only the launcher knows which of them share one. A process
# stays on its machine, so these two also answer between suspend() and resume().


def local_size() -> int:
    job = _lifetime.latest_world() or current_group().job
    return int(os.environ.get("LOCAL_WORLD_SIZE") or job.local_size)


def local_rank() -> int:
    job = _lifetime.latest_world() or current_group().job
    return int(os.environ.get("LOCAL_RANK") or job.local_rank)


def declare(name: str) -> None:
    """Has no effect: ranks match tensors by their names, whatever the order of first use."""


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
        ctx.arguments = average, name, priority, wire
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
