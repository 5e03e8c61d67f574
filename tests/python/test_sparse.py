"""Sparse tensors and gradients, against dense sums and against training in one process."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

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


class Lookup(nn.Module):
    """In an uneven one, rank 0 looks nothing up at first, and rank 1 once has a dense gradient."""

    def __init__(self, is_uneven):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.output = nn.Embedding(50, 3, sparse=True), nn.Linear(3, 1)
        self.is_uneven = is_uneven

    def forward(self, step, rank):
        tokens = torch.tensor([rank, step, step, 9 + rank], device=self.output.weight.device)
        if self.is_uneven and (step, rank) == (0, 0):
            return self.output.bias.sum()
        is_dense = self.is_uneven and (step, rank) == (2, 1)
        return (
            self.output(self.table.weight[tokens] if is_dense else self.table(tokens))
            .square()
            .sum()
        )


def fit(wrap, is_uneven, played, device):
    net = Lookup(is_uneven).to(device)
    model, optimizer = wrap(net, torch.optim.SGD(net.parameters(), 0.01, 0 if is_uneven else 0.5))
    layouts = []
    for step in range(4):
        optimizer.zero_grad()
        for rank in played:
            (model(step, rank) / len(played)).backward()
        layouts.append(net.table.weight.grad.is_sparse)
        optimizer.step()
    assert layouts == [True, True, not is_uneven, True]
    return net, optimizer


def check_training(rank, size, device):
    wraps = [
        lambda net, plain: (net, bps.DistributedOptimizer(plain)),
        lambda net, plain: (net, bps.DistributedOptimizer(plain, sparse_as_dense=True)),
        lambda net, plain: (bps.parallel.DistributedDataParallel(net), plain),
        lambda net, plain: (net, bps.cross_barrier.CrossBarrier(net, plain)),
    ]
    for wrap, is_uneven in itertools.product(wraps, (False, True)):
        alone, _ = fit(lambda *pair: pair, is_uneven, range(size), device)
        with mock.patch.object(_sparse, "allreduce", wraps=_sparse.allreduce) as sparse_sum:
            net, _ = fit(wrap, is_uneven, [rank], device)
            torch.testing.assert_close(net.state_dict(), alone.state_dict())
        assert sparse_sum.called == (wrap is not wraps[1])


def check_edited_gradients_and_state(rank, size, device):
    table = nn.Embedding(size, 1, sparse=True, _weight=torch.zeros(size, 1, device=device))
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(table.parameters(), size, 0.5), None, backward_passes_per_step=2
    )
    table(torch.tensor(rank, device=device)).backward()
    optimizer.step()  # before the accumulation has ended
    assert table.weight.eq(-1).all()
    if rank != 1:
        optimizer.state.clear()
    bps.broadcast_optimizer_state(optimizer, root_rank=1)
    momentum = optimizer.state[table.weight]["momentum_buffer"]
    torch.testing.assert_close(momentum, torch.full_like(table.weight, 1 / size).to_sparse(1))


def use_sparse_tensors(device):
    rank, size = ranks.join("gloo")
    bps.init()
    for check in (
        check_sums,
        check_call_order,
        check_refusals,
        check_training,
        check_edited_gradients_and_state,
    ):
        check(rank, size, device)
    dist.destroy_process_group()
    bps.shutdown()


def test_sparse_tensors_sum_and_train_as_in_one_process():
    ranks.succeed(use_sparse_tensors, "cpu", machines=(0, 1, 2))


def meet_a_barrier():
    rank, _ = ranks.join()
    with pytest.raises(
        gradsum.Error, match=r"worker 0 \S+ \S+ issued allreduce \(sum\) of f32\[0\]"
    ):
        dist.barrier() if rank else dist.all_reduce(torch.ones(2).to_sparse())


def test_a_sparse_sum_is_not_taken_for_a_barrier():
    ranks.succeed(meet_a_barrier)
