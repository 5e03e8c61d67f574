"""Sparse tensors and gradients, against dense sums and against training in one process."""

import itertools

import pytest
import torch
import torch.distributed as dist

import gradsum
import gradsum.torch as bps
from gradsum._library import Op
from gradsum.torch import _sparse, _transfer
from python import ranks

ROWS = 10**12  # which no dense tensor could have


def entries(rank, dtype, device, sparse_dim=1):
    """Rank 0 has none. The others have some twice."""
    generator = torch.Generator().manual_seed(rank)
    indices = torch.randint(3, (sparse_dim, 5 * rank), generator=generator)
    values = torch.randint(-9, 9, (5 * rank, *[3] * (2 - sparse_dim)), generator=generator)
    tensor = torch.sparse_coo_tensor(indices, values.to(dtype), (3, 3), check_invariants=True)
    return tensor.to(device)


def check_sums(rank, size, device):
    group = bps.ops.current_group()
    dtypes = torch.float32, torch.bfloat16, torch.int64, torch.complex64
    cases = list(itertools.product(dtypes, (1, 2), (Op.SUM, Op.MEAN)))
    started = {}
    for case in cases[:: -1 if rank else 1]:
        tensor = entries(rank, case[0], device, case[1])
        started[case] = tensor, _sparse.allreduce(group, tensor, case[2], str(case))
    for (dtype, sparse_dim, op), (tensor, operation) in started.items():
        wanted = sum(
            entries(each, torch.float32, device, sparse_dim).to_dense() for each in range(size)
        )
        if op == Op.MEAN:
            wanted = wanted.div(size, rounding_mode="floor" if dtype == torch.int64 else None)
        assert operation.wait() and tensor.is_coalesced()
        torch.testing.assert_close(tensor.to_dense(), wanted.to(dtype))


def check_call_order(rank, size, device):
    """The last rank starts only once the others have started the next collective too."""
    group, dense = bps.ops.current_group(), torch.ones(1, device=device)
    tensor = torch.sparse_coo_tensor(
        [[rank, ROWS - 1]], [[1.0], [rank]], (ROWS, 1), device=device, check_invariants=True
    )
    if rank == size - 1:
        dist.barrier()
    operations = (
        _sparse.allreduce(group, tensor, Op.SUM),
        _transfer.allreduce(group, dense, dense, Op.SUM),
    )
    if rank < size - 1:
        assert not operations[0].wait(0)
        dist.barrier()
    assert all(each.wait() for each in operations) and dense.item() == size
    assert tensor.indices().tolist() == [[*range(size), ROWS - 1]]
    assert tensor.values().flatten().tolist() == [1] * size + [sum(range(size))]


def check_refusals(rank, size, device):
    group = bps.ops.current_group()
    with pytest.raises(NotImplementedError, match="MAX of sparse"):
        _sparse.allreduce(group, entries(1, torch.float32, device), Op.MAX)
    with pytest.raises(gradsum.Error, match=r"with 1 sparse dim.* rank 1 as .* with 2 sparse dim"):
        _sparse.allreduce(group, entries(1, torch.float32, device, 1 + rank % 2), Op.SUM).wait()


def use_sparse_tensors(device):
    rank, size = ranks.join("gloo")
    bps.init()
    for check in (
        check_sums,
        check_call_order,
        check_refusals,
    ):
        check(rank, size, device)
    dist.destroy_process_group()
    bps.shutdown()


def test_sparse_tensors_sum_and_train_as_in_one_process():
    ranks.succeed(use_sparse_tensors, "cpu", machines=(0, 1, 2))
