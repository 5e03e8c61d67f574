"""Sums sparse tensors. Ranks gather each other's entries, and each adds them in rank order."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _transfer
from gradsum.torch._negotiation import Negotiated, Negotiator, Offer, Started, negotiator


def allreduce(
    group: Group, tensor: Tensor, op: Op, name: str | None = None, priority: int = 0
) -> Negotiated:
    """Returns at once. After wait(), `tensor` holds the coalesced result. Ranks may submit names in
    any order. They travel in the order in which they are ready everywhere, whatever `priority`."""
    operation = submit(negotiator(group, "sparse tensors"), tensor, tensor, op, name)
    if name is None:
        # It takes a place in call order too, so that a rank that does something else is found out.
        nothing = torch.empty(0, dtype=torch.float32, device="cpu")
        operation.earlier.append(_transfer.allreduce(group, nothing, nothing, Op.SUM))
    return operation


def submit(
    among: Negotiator, tensor: Tensor, output: Tensor | None, op: Op, name: str | None
) -> Negotiated:
    """Without an `output`, the result is a new tensor."""
    if tensor.layout != torch.sparse_coo or tensor.device.type not in ("cpu", "cuda"):
        raise NotImplementedError(
            "gradsum sums sparse tensors of layout torch.sparse_coo on CPUs and CUDA GPUs, not of "
            f"{tensor.layout} on {tensor.device}"
        )
    if op not in (Op.SUM, Op.MEAN) or (op == Op.MEAN and tensor.dtype == torch.bool):
        raise NotImplementedError(
            f"gradsum does not support the {op.name} of sparse {tensor.dtype}"
        )
    own = tensor.detach().coalesce()
    sparse_shape = own.shape[: own.sparse_dim()]
    strides = [math.prod(sparse_shape[i + 1 :]) for i in range(len(sparse_shape))]
    steps = own.indices().new_tensor(strides).view(-1, 1)
    places, values = (own.indices() * steps).sum(0), own.values()

    def finish(all_places: list[Tensor], all_values: list[Tensor]) -> Tensor:
        union, sums = _add(all_places, all_values, op)
        indices = union // steps % steps.new_tensor(sparse_shape).view(-1, 1)
        result = torch.sparse_coo_tensor(
            indices, sums, own.shape, check_invariants=False, is_coalesced=True
        )
        return result if output is None else output.copy_(result)

    def start(group: Group, counts: list[Any]) -> Started:
        transfers, blocks = zip(
            *(_gather(group, rows, counts) for rows in (places, values)), strict=True
        )
        return Started(transfers, functools.partial(finish, *blocks))

    terms = (
        f"{op.name} of {own.dtype}{list(own.shape)} with {own.sparse_dim()} sparse dimensions "
        f"on {own.device.type}"
    )
    return among.submit(name, Offer("sparse allreduce", terms, len(places)), own.device, start)


def zeros(like: Tensor, sparse_dim: int) -> Tensor:
    indices = like.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = like.new_empty((0, *like.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def _gather(
    group: Group, rows: Tensor, counts: list[int]
) -> tuple[_transfer.Transfer, list[Tensor]]:
    blocks = list(rows.new_empty(sum(counts), *rows.shape[1:]).split(counts))
    return _transfer.allgather(group, rows, blocks), blocks


def _add(places: list[Tensor], values: list[Tensor], op: Op) -> tuple[Tensor, Tensor]:
    """No place occurs twice in one rank's, so the result has the same bits on any processor."""
    union, positions = torch.cat(places).unique(return_inverse=True)
    dtype = values[0].dtype
    is_real_or_complex = dtype.is_floating_point or dtype.is_complex
    narrowest = torch.float32 if is_real_or_complex else torch.int64
    shape = len(union), *values[0].shape[1:]
    sums = values[0].new_zeros(shape, dtype=torch.promote_types(dtype, narrowest))
    for own, rows in zip(positions.split([len(each) for each in places]), values, strict=True):
        sums.index_add_(0, own, rows.to(sums.dtype))
    if op == Op.MEAN:
        sums.div_(len(values), rounding_mode=None if is_real_or_complex else "floor")
    return union, sums.to(dtype)
