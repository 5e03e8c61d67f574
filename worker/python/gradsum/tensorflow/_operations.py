"""Starts Horovod's operations on lists of eager tensors. Each is negotiated first, so a name may
come with a new shape, and the job outlives a disagreement."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradsum._group import Group
from gradsum._library import Op
from gradsum._negotiation import Offer, Started
from gradsum._reductions import checked_splits
from gradsum.tensorflow import _transfer
from gradsum.tensorflow._graph import Pending
from gradsum.tensorflow._negotiation import describe, filled, submit

Tensors = Sequence[tf.Tensor]


def _start_allreduce(group: Group, tensors: Tensors, op: Op, wire: str) -> Started:
    return _transfer.together([_transfer.allreduce(group, each, op, wire=wire) for each in tensors])


def allreduce(group: Group, name: str | None, tensors: Tensors, op: Op, wire: str) -> Pending:
    terms = {"tensors": list(map(describe, tensors)), "op": op.name, "wire": wire}
    offer = Offer("allreduce", terms, allows_join=True)
    return submit(group, name, offer, lambda among, _: _start_allreduce(among, tensors, op, wire))


def stand_in(among: Group, offer: Offer) -> None:
    """For a rank in join(). What it contributes leaves a sum, an extreme or a product as it is."""
    op = Op[offer.terms["op"]]
    tensors = [filled(each, _neutral(op, tf.as_dtype(each[0]))) for each in offer.terms["tensors"]]
    _start_allreduce(among, tensors, op, offer.terms["wire"])


def _neutral(op: Op, dtype: tf.DType) -> Any:
    if op not in (Op.MIN, Op.MAX):
        return int(op == Op.PRODUCT)
    lowest, highest = (-math.inf, math.inf) if dtype.is_floating else (dtype.min, dtype.max)
    return highest if op == Op.MIN else lowest


def broadcast(group: Group, name: str | None, tensors: Tensors, root: int) -> Pending:
    def start(among: Group, _: object) -> Started:
        return _transfer.together([_transfer.broadcast(among, each, root) for each in tensors])

    terms = {"tensors": list(map(describe, tensors)), "root": root}
    return submit(group, name, Offer("broadcast", terms), start)


def allgather(group: Group, name: str | None, tensors: Tensors) -> Pending:
    """After the outputs comes, for each, the number of its rows that precede this rank's."""

    def start(among: Group, lengths: list[Any]) -> Started:
        pairs = list(zip(tensors, zip(*lengths, strict=True), strict=True))
        parts = [_transfer.allgather(among, rows, counts) for rows, counts in pairs]
        offsets = [tf.constant(sum(counts[: among.rank]), tf.int64) for _, counts in pairs]
        transfers, finish = _transfer.together(parts)
        return Started(transfers, lambda: finish() + offsets)

    terms = {"rows": [describe(each, skip=1) for each in tensors]}
    return submit(group, name, Offer("allgather", terms, list(map(len, tensors))), start)


def reducescatter(group: Group, name: str | None, tensors: Tensors, op: Op, wire: str) -> Pending:
    if not all(each.shape.rank for each in tensors):
        raise ValueError("reducescatter cannot split a tensor that has no dimensions")

    def start(among: Group, _: object) -> Started:
        parts = [_transfer.reduce_scatter(among, each, op, wire) for each in tensors]
        return _transfer.together(parts)

    terms = {"tensors": list(map(describe, tensors)), "op": op.name, "wire": wire}
    return submit(group, name, Offer("reducescatter", terms), start)


def alltoall(group: Group, name: str | None, rows: tf.Tensor, splits: tf.Tensor) -> Pending:
    """The outputs are the rows, and how many of them came from each rank."""
    sent = checked_splits(rows.shape.as_list(), splits.numpy().tolist(), group.size)

    def start(among: Group, everyones: list[Any]) -> Started:
        received = [each[among.rank] for each in everyones]
        transfers, finish = _transfer.all_to_all(among, rows, sent, received)
        return Started(transfers, lambda: [finish(), tf.constant(received, tf.int64)])

    return submit(group, name, Offer("alltoall", {"rows": describe(rows, skip=1)}, sent), start)


def exchange(group: Group, name: str | None, purpose: str, value: object) -> Pending:
    """The outputs are the ranks' values, which travel as JSON."""
    offer = Offer(purpose, detail=value)
    return submit(group, name, offer, lambda _, values: Started(finish=lambda: values))
