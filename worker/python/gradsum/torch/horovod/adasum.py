"""Adasum, which adds tensors as far as they are orthogonal, and averages them as far as they agree.

Ranks combine in pairs, then the pairs in pairs, and so on. The result is a weighted sum whose
weights follow from the tensors' dot products. So each rank takes one slice of every rank's tensor,
the slices' dot products are summed, and the combined slices are gathered.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradsum._group import Group
from gradsum._library import Op
from gradsum.torch import _transfer


def combine(group: Group, tensors: Sequence[Tensor]) -> None:
    """In place, each tensor by itself. It waits."""
    padded = [
        torch.nn.functional.pad(each.detach().flatten(), (0, -each.numel() % group.size))
        for each in tensors
    ]
    slices = [each.new_empty(group.size, len(each) // group.size) for each in padded]
    pairs = list(zip(padded, slices, strict=True))
    _wait(_transfer.all_to_all(group, own.view_as(rows), rows) for own, rows in pairs)
    products = torch.stack([(wide := rows.double()) @ wide.T for rows in slices]).cpu()
    _transfer.allreduce(group, products, products, Op.SUM).wait()
    # Horovod averages the GPUs of a machine first, and its scripts set their learning rate for it.
    averaged = group.local_size if tensors[0].is_cuda else 1
    weights = (_weights(each, averaged).to(tensors[0].device) for each in products)
    combined = [(w @ rows.double()).to(rows.dtype) for w, rows in zip(weights, slices, strict=True)]
    _wait(_transfer.allgather(group, *pair) for pair in zip(combined, padded, strict=True))
    for tensor, result in zip(tensors, padded, strict=True):
        tensor.data.copy_(result[: tensor.numel()].view(tensor.shape))


def _wait(transfers: Iterable[_transfer.Transfer]) -> None:
    for transfer in list(transfers):
        transfer.wait()


def _weights(products: Tensor, averaged: int) -> Tensor:
    """Each rank's weight in the result. Runs of `averaged` ranks begin with their mean."""

    def pair(a: Tensor, b: Tensor) -> Tensor:
        def factor(own: Tensor) -> Tensor | int:
            square = own @ products @ own
            return 1 - (a @ products @ b) / (2 * square) if square > 0 else 1

        return a * factor(a) + b * factor(b)

    each_alone = torch.eye(len(products), dtype=products.dtype, device=products.device)
    level: list[Tensor] = [run.mean(0) for run in each_alone.split(averaged)]
    while len(level) > 1:
        unpaired = level[len(level) // 2 * 2 :]
        level = [*map(pair, level[::2], level[1::2]), *unpaired]
    return level[0]
