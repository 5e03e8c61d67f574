"""Horovod's collectives, in all their forms.

A form that ends in `_` works in place, and one with `async` returns a handle for synchronize(). The
others are differentiable. Ranks may submit names in any order, and calls without a name are matched
by their order.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from gradsum._library import Op
from gradsum._reductions import chosen
from gradsum.torch import _sparse
from gradsum.torch._negotiation import Negotiated
from gradsum.torch.compression import Compression, Compressor, wire_of
from gradsum.torch.horovod import differentiable, operations
from gradsum.torch.horovod.operations import Average, Factors, Reduction, scaled
from gradsum.torch.ops import synchronize
from gradsum.torch.process_sets import ProcessSet, global_process_set, group_of, position_of

_only = itemgetter(0)


def _compressed(
    reduce: Callable[..., list[Tensor]],
    tensors: Sequence[Tensor],
    compression: Compressor,
    factors: Factors,
) -> list[Tensor]:
    wire_of(compression).check_needs_no_name("Horovod's collectives")
    pairs = [compression.compress(scaled(tensor, factors[0])) for tensor in tensors]
    outputs = reduce([sent for sent, _ in pairs], wire=wire_of(compression))
    return [
        scaled(compression.decompress(output, context), factors[1])
        for output, (_, context) in zip(outputs, pairs, strict=True)
    ]


# ---- Allreduce ----


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the reduction over all ranks, by default the mean."""
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, name, compression, op, *factors, process_set)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    factors = prescale_factor, postscale_factor
    return grouped_allreduce_([tensor], average, name, op, *factors, process_set)[0]


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    factors = prescale_factor, postscale_factor
    return allreduce_async_(tensor.detach().clone(), average, name, op, *factors, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    """`tensor` holds the result once synchronize() has returned."""
    op, factors = chosen(average, op), (prescale_factor, postscale_factor)
    return operations.allreduce(group_of(process_set), [tensor], op, name, factors, _only)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    op, group = chosen(average, op), group_of(process_set)
    reduce = functools.partial(differentiable.allreduce, group, op=op, name=name)
    return _compressed(reduce, tensors, compression, (prescale_factor, postscale_factor))


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    factors = prescale_factor, postscale_factor
    synchronize(grouped_allreduce_async_(tensors, average, name, op, *factors, process_set))
    return list(tensors)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    outputs, factors = (
        [each.detach().clone() for each in tensors],
        (prescale_factor, postscale_factor),
    )
    return grouped_allreduce_async_(outputs, average, name, op, *factors, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    op, factors = chosen(average, op), (prescale_factor, postscale_factor)
    return operations.allreduce(group_of(process_set), tensors, op, name, factors)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits for the result, which is sparse too."""
    among = operations.negotiator_of(group_of(process_set))
    return functools.partial(synchronize, _sparse.submit(among, tensor, None, op, name))


# ---- Allgather ----


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Joins all ranks' tensors along the first dimension, in which alone they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Negotiated:
    return operations.allgather(group_of(process_set), [tensor], name, _only)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    return differentiable.allgather(group_of(process_set), tensors, name)


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Negotiated:
    return operations.allgather(group_of(process_set), tensors, name)


# ---- Broadcast ----


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns a copy of the root's tensor."""
    group = group_of(process_set)
    return differentiable.broadcast(group, tensor, position_of(root_rank, process_set), name)


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    synchronize(broadcast_async_(tensor, root_rank, name, process_set))
    return tensor


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    return broadcast_async_(tensor.detach().clone(), root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    group = group_of(process_set)
    return operations.broadcast(group, tensor, position_of(root_rank, process_set), name)


# ---- All-to-all ----


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, or equally many to each. With `splits`, it returns the
    output and the number of its rows that came from each rank."""
    output, received = differentiable.alltoall(group_of(process_set), tensor, splits, name)
    return output if splits is None else (output, received)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Negotiated:
    """Its result is always a pair."""
    return operations.alltoall(group_of(process_set), tensor, splits, name)


# ---- Reduce-scatter ----


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's rows of the reduction."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], name, compression, op, process_set, *factors)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Negotiated:
    factors = prescale_factor, postscale_factor
    return operations.reducescatter(group_of(process_set), [tensor], op, name, factors, _only)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    reduce = functools.partial(
        differentiable.reducescatter, group_of(process_set), op=op, name=name
    )
    return _compressed(reduce, tensors, compression, (prescale_factor, postscale_factor))


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Negotiated:
    factors = prescale_factor, postscale_factor
    return operations.reducescatter(group_of(process_set), tensors, op, name, factors)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    synchronize(operations.barrier(group_of(process_set)))
