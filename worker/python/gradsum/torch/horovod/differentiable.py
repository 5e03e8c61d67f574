"""Horovod's collectives as autograd sees them. Every rank must run their backward passes.

The gradients are scaled as Horovod's are: a broadcast and an allgather pass back the mean of the
ranks' gradients, and a reducescatter leaves out the division by their number.
"""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradsum._group import Group
from gradsum.torch.compression import EXACT, Wire
from gradsum.torch.horovod import operations
from gradsum.torch.horovod.operations import Average, Max, Min, Product, Reduction, Sum
from gradsum.torch.ops import synchronize

Gradients = tuple[Tensor | None, ...]


def allreduce(
    group: Group,
    tensors: Sequence[Tensor],
    op: Reduction,
    name: str | None = None,
    wire: Wire = EXACT,
) -> list[Tensor]:
    return list(_Allreduce.apply((group, op, name, wire), *tensors))


class _Allreduce(Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, ctx.op, name, ctx.wire = arguments
        outputs = [tensor.clone() for tensor in tensors]
        synchronize(operations.allreduce(ctx.group, outputs, ctx.op, name, wire=ctx.wire))
        if ctx.op in (Min, Max, Product):
            ctx.save_for_backward(*tensors, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        if ctx.op not in (Min, Max, Product):
            return None, *allreduce(ctx.group, gradients, ctx.op, wire=ctx.wire)
        saved, sums = ctx.saved_tensors, allreduce(ctx.group, gradients, Sum)
        slope = _slope_of_product if ctx.op == Product else _slope_of_extreme
        return None, *(
            each * slope(ctx.group, saved[i], saved[len(sums) + i]) for i, each in enumerate(sums)
        )


def _slope_of_extreme(group: Group, tensor: Tensor, output: Tensor) -> Tensor:
    """The gradient goes to the ranks that hold the minimum or maximum, in equal parts."""
    holds = tensor.eq(output).to(tensor.dtype)
    return holds / allreduce(group, [holds], Sum)[0]


def _slope_of_product(group: Group, tensor: Tensor, _: Tensor) -> Tensor:
    """The product of the other ranks' values, with no division by zero."""
    is_zero = tensor.eq(0).int()
    factor = tensor.masked_fill(is_zero.bool(), 1)
    others_have_zero = allreduce(group, [is_zero], Sum)[0] > is_zero
    return (allreduce(group, [factor], Product)[0] / factor).masked_fill(others_have_zero, 0)


def broadcast(group: Group, tensor: Tensor, root: int, name: str | None) -> Tensor:
    output: Tensor = _Broadcast.apply((group, root, name), tensor)
    return output


class _Broadcast(Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, tensor: Tensor) -> Any:
        ctx.group, ctx.root, name = arguments
        return synchronize(operations.broadcast(ctx.group, tensor.clone(), ctx.root, name))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        [mean] = allreduce(ctx.group, [gradient], Average)
        return None, mean.where(mean.new_tensor(ctx.group.rank == ctx.root, dtype=torch.bool), 0)


def allgather(group: Group, tensors: Sequence[Tensor], name: str | None = None) -> list[Tensor]:
    return list(_Allgather.apply((group, name), *map(torch.atleast_1d, tensors)))


class _Allgather(Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group, name = arguments
        operation = operations.allgather(ctx.group, tensors, name)
        outputs = synchronize(operation)
        ctx.lengths = list(zip(*operation.details, strict=True))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        pairs = zip(allreduce(ctx.group, gradients, Average), ctx.lengths, strict=True)
        return None, *(mean.split(lengths)[ctx.group.rank] for mean, lengths in pairs)


def reducescatter(
    group: Group, tensors: Sequence[Tensor], op: Reduction, name: str | None, wire: Wire
) -> list[Tensor]:
    return list(_Reducescatter.apply((group, op, name, wire), *tensors))


class _Reducescatter(Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, *tensors: Tensor) -> Any:
        ctx.group, ctx.op, name, wire = arguments
        operation = operations.reducescatter(ctx.group, tensors, ctx.op, name, wire=wire)
        return tuple(synchronize(operation))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        factor = ctx.group.size if ctx.op == Sum else 1
        return None, *allgather(ctx.group, [operations.scaled(each, factor) for each in gradients])


def alltoall(
    group: Group, tensor: Tensor, splits: Tensor | Sequence[int] | None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    output, received = _Alltoall.apply((group, splits, name), tensor)
    return output, received


class _Alltoall(Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.group, splits, name = arguments
        operation = operations.alltoall(ctx.group, tensor, splits, name)
        output, received = synchronize(operation)
        ctx.received = [each[ctx.group.rank] for each in operation.details]
        ctx.rows = len(tensor)
        ctx.mark_non_differentiable(received)
        return output, received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: object) -> Gradients:
        back, _ = alltoall(ctx.group, gradient, ctx.received)
        unsent = back.new_zeros(ctx.rows - len(back), *back.shape[1:])
        return None, torch.cat([back, unsent]) if len(unsent) else back
