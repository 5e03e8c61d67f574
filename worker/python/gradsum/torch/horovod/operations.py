"""Starts Horovod's operations. Each takes a list of tensors, and is negotiated first: so names may
come in any order and with new shapes, and the job outlives a disagreement."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import Op
from gradsum._reductions import Adasum as Adasum
from gradsum._reductions import Average as Average
from gradsum._reductions import Max as Max
from gradsum._reductions import Min as Min
from gradsum._reductions import Product as Product
from gradsum._reductions import Reduction as Reduction
from gradsum._reductions import Sum as Sum
from gradsum._reductions import checked_splits
from gradsum.torch import _buffer, _transfer
from gradsum.torch._negotiation import Negotiated, Negotiator, Offer, Started, negotiator
from gradsum.torch.compression import EXACT, Wire
from gradsum.torch.horovod import adasum

Factors = tuple[float, float]  # before and after the reduction
UNSCALED = 1.0, 1.0

# Makes a handle's result from the list of outputs.
Pack = Callable[[list[Tensor]], Any]


def negotiator_of(group: Group) -> Negotiator:
    return negotiator(group, "Horovod's calls")


def scaled(tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    is_exact = not tensor.is_floating_point() and not tensor.is_complex()
    return ((tensor.double() if is_exact else tensor) * factor).to(tensor.dtype)


def _scale(tensors: Sequence[Tensor], factor: float) -> None:
    for tensor in tensors if factor != 1 else ():
        tensor.data.copy_(scaled(tensor.data, factor))


def _checked(tensors: Sequence[Tensor], op: Reduction | None = None, skip: int = 0) -> list[Any]:
    """Refuses what could not start, and describes all but the first `skip` dimensions."""
    if len({tensor.device for tensor in tensors}) != 1:
        raise ValueError("a grouped call needs one or more tensors, all on one device")
    for tensor in tensors:
        _buffer.check_supported(tensor)
        if isinstance(op, Op):
            _buffer.reduction_of(op, tensor.dtype)
        if op is Adasum and not tensor.is_floating_point():
            raise NotImplementedError(f"gradsum does not support the Adasum of {tensor.dtype}")
    return [describe(tensor, skip) for tensor in tensors]


def describe(tensor: Tensor, skip: int = 0) -> list[Any]:
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape[skip:]), tensor.device.type]


def filled(description: list[Any], gpu: int, value: Callable[[torch.dtype], float]) -> Tensor:
    """A tensor as describe() has described it, with one element in memory."""
    name, shape, place = description
    dtype, device = getattr(torch, name), "cpu" if place == "cpu" else f"cuda:{gpu}"
    return torch.tensor(value(dtype), dtype=dtype, device=device).expand(shape)


def _needs_rounding(tensor: Tensor, op: Reduction) -> bool:
    """Horovod rounds a mean of integers towards zero, and the library rounds it down."""
    return op == Average and tensor.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)


def _sent(tensor: Tensor, op: Reduction) -> Tensor:
    """The complement of the complements' mean is the mean rounded up, and nothing overflows."""
    return torch.stack([tensor, ~tensor], -1) if _needs_rounding(tensor, op) else tensor


def _received(result: Tensor, op: Reduction) -> Tensor:
    if not _needs_rounding(result, op):
        return result
    down, complement = result.unbind(-1)
    return down.where(down >= 0, ~complement)


def _start_allreduce(group: Group, tensors: Sequence[Tensor], op: Reduction, wire: Wire) -> Started:
    if not isinstance(op, Op):
        adasum.combine(group, tensors)
        return Started()
    sent = [_sent(tensor, op) for tensor in tensors]

    def finish() -> None:
        for tensor, result in zip(tensors, sent, strict=True):
            if result is not tensor:
                tensor.data.copy_(_received(result, op))

    return Started([_transfer.allreduce(group, each, each, op, wire=wire) for each in sent], finish)


def allreduce(
    group: Group,
    tensors: Sequence[Tensor],
    op: Reduction,
    name: str | None,
    factors: Factors = UNSCALED,
    pack: Pack = list,
    wire: Wire = EXACT,
) -> Negotiated:
    """In place."""
    tensors = list(tensors)

    def finish(started: Started) -> Any:
        started.finish()
        _scale(tensors, factors[1])
        return pack(tensors)

    def start(group: Group, _: object) -> Started:
        _scale(tensors, factors[0])
        started = _start_allreduce(group, tensors, op, wire)
        return Started(started.transfers, lambda: finish(started))

    terms = {"tensors": _checked(tensors, op), "op": op.name, "wire": wire.name}
    offer = Offer("allreduce", terms | {"factors": list(map(float, factors))}, allows_join=True)
    return negotiator_of(group).submit(name, offer, tensors[0].device, start)


def stand_in(gpu: int, group: Group, offer: Offer) -> None:
    """For a rank in join(). What it contributes leaves a sum, an extreme or a product as it is."""
    if offer.kind == "barrier":
        return
    op = Adasum if offer.terms["op"] == Adasum.name else Op[offer.terms["op"]]
    neutral = functools.partial(_neutral, op)
    tensors = [filled(each, gpu, neutral).contiguous() for each in offer.terms["tensors"]]
    _start_allreduce(group, tensors, op, Wire(offer.terms["wire"]))


def _neutral(op: Reduction, dtype: torch.dtype) -> float:
    if op not in (Min, Max):
        return op == Product
    if dtype == torch.bool:
        return op == Min
    if dtype.is_floating_point:
        return torch.inf if op == Min else -torch.inf
    return torch.iinfo(dtype).max if op == Min else torch.iinfo(dtype).min


def broadcast(group: Group, tensor: Tensor, root: int, name: str | None) -> Negotiated:
    """In place."""

    def start(group: Group, _: object) -> Started:
        return Started([_transfer.broadcast(group, tensor, root)], lambda: tensor)

    offer = Offer("broadcast", {"tensors": _checked([tensor]), "root": root})
    return negotiator_of(group).submit(name, offer, tensor.device, start)


def allgather(
    group: Group, tensors: Sequence[Tensor], name: str | None, pack: Pack = list
) -> Negotiated:
    rows = [torch.atleast_1d(tensor.detach()) for tensor in tensors]

    def start(group: Group, lengths: list[Any]) -> Started:
        outputs, transfers = [], []
        for own, counts in zip(rows, zip(*lengths, strict=True), strict=True):
            outputs.append(output := own.new_empty(sum(counts), *own.shape[1:]))
            blocks = output if len(set(counts)) == 1 else output.split(counts)
            transfers.append(_transfer.allgather(group, own, blocks))
        return Started(transfers, lambda: pack(outputs))

    offer = Offer("allgather", {"rows": _checked(rows, skip=1)}, [len(each) for each in rows])
    return negotiator_of(group).submit(name, offer, rows[0].device, start)


def reducescatter(
    group: Group,
    tensors: Sequence[Tensor],
    op: Reduction,
    name: str | None,
    factors: Factors = UNSCALED,
    pack: Pack = list,
    wire: Wire = EXACT,
) -> Negotiated:
    """The first ranks get a row more than the others, if the rows do not divide evenly."""
    if op not in (Average, Sum) or not isinstance(op, Op):
        raise ValueError(f"reducescatter's op is Average or Sum, not {op!r}")
    if not all(tensor.dim() for tensor in tensors):
        raise ValueError("reducescatter cannot split a tensor that has no dimensions")
    terms = {"tensors": _checked(tensors, op), "op": op.name, "wire": wire.name}
    inputs = [_sent(scaled(tensor.detach(), factors[0]), op) for tensor in tensors]

    def start(group: Group, _: object) -> Started:
        outputs, transfers = [], []
        for whole in inputs:
            blocks = whole.tensor_split(group.size)
            outputs.append(output := whole.new_empty(blocks[group.rank].shape))
            source = blocks if len(whole) % group.size else whole
            transfers.append(_transfer.reduce_scatter(group, source, output, op, wire))
        results = (scaled(_received(each, op), factors[1]) for each in outputs)
        return Started(transfers, lambda: pack(list(results)))

    offer = Offer("reducescatter", terms | {"factors": list(map(float, factors))})
    return negotiator_of(group).submit(name, offer, inputs[0].device, start)


def alltoall(
    group: Group, tensor: Tensor, splits: Tensor | Sequence[int] | None, name: str | None
) -> Negotiated:
    """The result is the output, and the number of its rows that came from each rank."""
    counts = [] if splits is None else torch.as_tensor(splits).tolist()
    sent = checked_splits(tensor.shape, counts, group.size)
    offer = Offer("alltoall", {"rows": _checked([tensor], skip=1)}, sent)
    rows = tensor.detach()[: sum(sent)]
    like = splits if isinstance(splits, Tensor) else torch.empty(0, dtype=torch.int32, device="cpu")

    def start(group: Group, everyones: list[Any]) -> Started:
        received = [each[group.rank] for each in everyones]
        output = rows.new_empty(sum(received), *rows.shape[1:])
        transfer = _transfer.all_to_all(group, rows, output, sent, received)
        return Started([transfer], lambda: (output, like.new_tensor(received)))

    return negotiator_of(group).submit(name, offer, tensor.device, start)


def barrier(group: Group) -> Negotiated:
    """The negotiation is all that it needs."""
    offer, host = Offer("barrier", allows_join=True), torch.device("cpu")
    return negotiator_of(group).submit("barrier()", offer, host, lambda *_: Started())
