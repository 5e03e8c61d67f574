"""Horovod's collectives, and its questions about the build."""

from typing import Any

import torch
from torch import Tensor

from gradsum._library import Op, has_gpu_module
from gradsum.torch import _transfer, ops
from gradsum.torch.compression import Compression, Compressor

Average, Sum, Min, Max = Op.MEAN, Op.SUM, Op.MIN, Op.MAX


def _reduction(average: bool | None, op: Op | None) -> Op:
    if op is None:
        return Average if average is None or average else Sum
    if average is not None:
        raise ValueError("give either op or average, not both")
    if not isinstance(op, Op):
        raise TypeError(f"op must be Average, Sum, Min or Max, not {op!r}")
    return op


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else (tensor * factor).to(tensor.dtype)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> ops.Handle:
    """Starts to reduce in place. `tensor` holds the result once synchronize() has returned."""
    op = _reduction(average, op)
    if prescale_factor != 1:
        tensor.data.copy_(_scaled(tensor.data, prescale_factor))
    transfer = _transfer.allreduce(ops.current_group(), tensor, tensor, op, name)
    return ops.Handle(transfer, tensor, postscale_factor)


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> ops.Handle:
    output = tensor.detach().clone()
    return allreduce_async_(output, average, name, op, prescale_factor, postscale_factor)


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    handle = allreduce_async_(tensor, average, name, op, prescale_factor, postscale_factor)
    return ops.synchronize(handle)


class _Extreme(torch.autograd.Function):
    """The gradient goes to the ranks that hold the minimum or maximum, in equal parts."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, op: Op, name: str | None) -> Tensor:
        output = ops.synchronize(allreduce_async(tensor, name=name, op=op))
        ctx.save_for_backward(tensor, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        holds = torch.eq(*ctx.saved_tensors).to(gradient.dtype)
        return holds * allreduce(gradient, op=Sum) / allreduce(holds, op=Sum), None, None


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns the reduction over all ranks, by default the mean. It is differentiable."""
    op, tensor = _reduction(average, op), _scaled(tensor, prescale_factor)
    if op in (Min, Max):
        reduced = _Extreme.apply(tensor, op, name)  # type: ignore[no-untyped-call]
    else:
        reduced = ops.push_pull(tensor, op == Average, name, compression=compression)
    return _scaled(reduced, postscale_factor)


# These are matched by call order. As in Horovod, what they pass back is the ranks' mean gradient.


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, root: int) -> Tensor:
        ctx.is_root = ops.rank() == root
        return broadcast_(tensor.clone(), root)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = ops.push_pull(gradient)
        return mean.where(mean.new_tensor(ctx.is_root, dtype=torch.bool), 0), None


def broadcast_(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    _transfer.broadcast(ops.current_group(), tensor, root_rank).wait()
    return tensor


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Returns a copy of the root's tensor."""
    output: Tensor = _Broadcast.apply(tensor, root_rank)  # type: ignore[no-untyped-call]
    return output


class _Allgather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        blocks = _transfer.allgather_rows(ops.current_group(), rows)
        ctx.own = sum(map(len, blocks[: ops.rank()])), len(rows)
        return torch.cat(blocks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ops.push_pull(gradient).narrow(0, *ctx.own)


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Joins all ranks' tensors along the first dimension, in which alone they may differ."""
    output: Tensor = _Allgather.apply(torch.atleast_1d(tensor))  # type: ignore[no-untyped-call]
    return output


def cross_size() -> int:
    """The number of machines."""
    return ops.size() // ops.local_size()


def cross_rank() -> int:
    return ops.rank() // ops.local_size()


def _not_used(verbose: bool = False) -> bool:
    """gradsum's collectives use none of these libraries."""
    return False


def nccl_built(verbose: bool = False) -> bool:
    """Whether gradsum was built for GPUs, between which it sums with NCCL."""
    return has_gpu_module()


cuda_built = nccl_built
mpi_built = gloo_built = ccl_built = ddl_built = rocm_built = _not_used
mpi_enabled = gloo_enabled = mpi_threads_supported = _not_used
