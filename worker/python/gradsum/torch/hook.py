"""A hook with which PyTorch's DDP uses gradsum for its gradients alone."""

# DDP compares a hook's annotations with the real types, so they must not be postponed here.

import collections
import gc
import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradsum._library import Error, Op
from gradsum.torch import _backward, backend
from gradsum.torch._averaging import agreement
from gradsum.torch.compression import EXACT, Compression, Compressor, Wire, wire_of


class HookState:
    """What allreduce_hook() needs. Every rank of the group makes one, after init_process_group().

    `process_group` is the group that DDP was given, of any backend.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        compression: Compressor = Compression.none,
        timeout: timedelta | None = None,
    ) -> None:
        wire = EXACT if wire_of(compression).residuals else wire_of(compression)
        self.group = _group_like(process_group or dist.group.WORLD, timeout, wire)
        self._numbers: dict[Tensor, int] = {}  # of parameters, in the order of the first pass
        self.compression = compression
        # Two of NCCL's communicators can deadlock unless all GPUs run their collectives in one
        # order, and DDP, join() and SyncBatchNorm start theirs whenever they like. So wherever
        # gradsum would call NCCL for CUDA tensors, it is given host memory.
        backends = dist.get_backend_config(process_group) + dist.get_backend_config()
        self._avoids_nccl = "nccl" in backends and _calls_nccl(self.group)
        self._schedules: dict[int, agreement.WeightSchedule]  # for each bucket
        self._schedules = collections.defaultdict(agreement.WeightSchedule)


def _calls_nccl(group: backend.ProcessGroup) -> bool:
    """It does within a machine, and between machines if any rank has asked for that."""
    share = os.environ.get("GRADSUM_WORKER_SHARE", "").strip().lower()
    calls = torch.tensor(int(share == "nccl" or group.library_group.local_size > 1), device="cpu")
    dist.all_reduce(calls, dist.ReduceOp.MAX, group)
    return bool(calls)


def _group_like(parent: Any, timeout: timedelta | None, wire: Wire) -> backend.ProcessGroup:
    """Only the parent's members call this. new_group() would then name the group by the number of
    groups that a rank is in, and ranks whose numbers differ would never meet."""
    c10d: Any = dist.distributed_c10d
    ranks = sorted(dist.get_process_group_ranks(parent))
    names = (f"hook-{number}-of-{parent.group_name}" for number in itertools.count(1))
    group: backend.ProcessGroup = c10d._new_process_group_helper(
        len(ranks),
        ranks.index(dist.get_rank()),
        ranks,
        dist.Backend(backend.NAME),
        c10d._get_default_store(),
        next(name for name in names if name not in c10d._world.pg_names.values()),
        wire,
        timeout=dist.constants.default_pg_timeout if timeout is None else timeout,
    )[0]
    c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


def allreduce_hook(state: HookState, bucket: GradBucket) -> Future[Tensor]:
    """For DDP's register_comm_hook(): averages gradients through gradsum."""
    if not isinstance(state, HookState):  # PyTorch's own hooks take a group, or None
        raise TypeError(f"allreduce_hook's state must be a gradsum.torch.HookState, not {state!r}")
    check_weights = _start_weight_check(state, bucket)
    buffer = bucket.buffer()
    compression = Compression.none if buffer.is_sparse else state.compression
    if wire_of(compression).residuals and buffer.dtype == torch.float32:
        return _average_with_feedback(state, bucket, check_weights)
    sent, context = compression.compress(buffer)
    is_staged = state._avoids_nccl and sent.is_cuda
    if is_staged and sent.is_sparse:
        sent = sent.cpu()
    elif is_staged:
        sent = torch.empty_like(sent, device="cpu", pin_memory=True).copy_(sent)

    def decompress(mean: Tensor) -> Tensor:
        return compression.decompress(mean, context)

    def finish(done: Future[list[Tensor]]) -> Tensor:
        mean = done.value()[0]
        check_weights()
        return _upload(mean, decompress, buffer) if is_staged else decompress(mean)

    work = dist.all_reduce(sent, dist.ReduceOp.AVG, state.group, async_op=True)
    future: Future[list[Tensor]] = work.get_future()
    return future.then(finish)


def _average_with_feedback(
    state: HookState, bucket: GradBucket, check_weights: Callable[[], None]
) -> Future[Tensor]:
    """Residuals belong to parameters, since DDP rearranges its buckets after its first step."""
    buffer, numbers = bucket.buffer(), state._numbers
    named = {
        f"parameter {numbers.setdefault(p, len(numbers))} of {state.group.group_name}": gradient
        for p, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True)
    }

    def finish(done: Future[list[Tensor]]) -> Tensor:
        done.value()
        check_weights()
        return buffer

    work = state.group.push_pull(named, Op.MEAN, wire_of(state.compression))
    future: Future[list[Tensor]] = work.get_future()
    return future.then(finish)


def _upload(mean: Tensor, decompress: Callable[[Tensor], Tensor], buffer: Tensor) -> Tensor:
    """A future of host memory orders no streams, so this returns once the bucket holds the mean."""
    stream = torch.cuda.Stream(buffer.device)
    with torch.cuda.stream(stream):
        buffer.copy_(decompress(mean.to(buffer.device, non_blocking=True)))
    stream.synchronize()
    return buffer


def _start_weight_check(state: HookState, bucket: GradBucket) -> Callable[[], None]:
    """Returns what finishes it."""
    group, parameters = state.group.library_group, bucket.parameters()
    if not state._schedules[bucket.index()].advance(group, parameters):
        return lambda: None
    # Under join(), a rank that has run out of data calls the hook by hand, with old weights.
    has_joined = not _backward.is_running()
    digests = agreement.weight_digests(parameters)
    comparison = agreement.Comparison(group, digests, abstains=has_joined)

    def finish() -> None:
        if differing := comparison.differing():
            raise Error(agreement.describe_drift(differing, lambda i: _name_of(parameters[i])))

    return finish


def _name_of(parameter: Tensor) -> str:
    """A hook is not told which model it serves."""
    models = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    named = (pair for model in models for pair in model.named_parameters())
    unknown = f"a parameter of shape {list(parameter.shape)}"
    return next((name.removeprefix("module.") for name, p in named if p is parameter), unknown)
