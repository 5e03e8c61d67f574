"""Horovod's calls, on three ranks. The expected values are worked out from their definitions."""

import copy
import functools
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradsum.torch as hvd
from python import ranks

SIZE = 3


def check_reductions(rank, device):
    x = torch.tensor([1.0 + rank, 4.0], device=device, requires_grad=True)
    for options, wanted in [
        ({}, [2, 4]),
        ({"average": False}, [6, 12]),
        ({"op": hvd.Sum, "name": "x", "prescale_factor": 3, "postscale_factor": 0.5}, [9, 18]),
        ({"op": hvd.Min, "name": "x"}, [1, 4]),
        ({"op": hvd.Max}, [3, 4]),
        ({"op": hvd.Product}, [6, 64]),
    ]:
        own = [x.detach().clone() for _ in range(4)]
        hvd.allreduce_(own[0], **options)
        assert hvd.synchronize(hvd.allreduce_async_(own[1], **options)) is own[1]
        hvd.grouped_allreduce_(own[2:3], **options)
        hvd.synchronize(hvd.grouped_allreduce_async_(own[3:], **options))
        own += [hvd.allreduce(x, **options), hvd.synchronize(hvd.allreduce_async(x, **options))]
        own += hvd.grouped_allreduce([x, x.detach().int()], **options)
        own += hvd.synchronize(hvd.grouped_allreduce_async([x, x.double()], **options))
        assert [each.tolist() for each in own] == [wanted] * 10 and x[0] == 1 + rank
    large = torch.tensor(2**40 + 2, device=device)
    assert hvd.allreduce(large, prescale_factor=0.5).item() == 2**39 + 1
    integers = torch.tensor([-(2**63) + rank // 2, -3, 1 + rank // 2], device=device)
    assert hvd.allreduce(integers).tolist() == [-(2**63) + 1, -3, 1]  # towards zero
    assert hvd.reducescatter(-integers[2].expand(SIZE)).tolist() == [-1]
    assert hvd.allreduce(x + 4096, compression=hvd.Compression.fp16)[1] == 4100
    sparse = hvd.sparse_allreduce_async(
        torch.eye(SIZE, device=device)[rank].to_sparse(), "s", hvd.Sum
    )
    assert sparse().to_dense().tolist() == [1] * SIZE


def check_rows(rank, device):
    rows = torch.arange(8.0, device=device).view(4, 2)
    uneven, even = hvd.grouped_allgather([rows[:rank], rows[rank]])
    assert uneven.equal(rows[[0, 0, 1]]) and even.equal(rows[:3].flatten())
    own = [slice(2), slice(2, 3), slice(3, 4)][rank]
    assert hvd.reducescatter(rows * rank).equal(rows[own])
    handle = hvd.grouped_reducescatter_async([rows[:3], rows[:1]], op=hvd.Sum, prescale_factor=2)
    assert [each.tolist() for each in hvd.synchronize(handle)] == [
        [(6 * rows[rank]).tolist()],
        [] if rank else [[0, 6]],
    ]
    assert hvd.alltoall(rows[:3] + rank).tolist() == [(rows[rank] + r).tolist() for r in range(3)]
    output, received = hvd.alltoall(rows[:, 0] + rank, [rank, 0, 1])
    assert output.tolist() == [[1, 2, 4], [], [0, 3, 6]][rank]
    assert received.tolist() == [[0, 1, 2], [0, 0, 0], [1, 1, 1]][rank]


def check_any_order(rank, device):
    """Each rank begins with another name. A long one takes a second round trip."""
    x = torch.full([SIZE], float(rank), device=device)
    calls = [
        (functools.partial(hvd.allreduce_async, x, name="é" * 600), [1, 1, 1]),
        (functools.partial(hvd.allgather_async, x[:rank], "b"), [1, 2, 2]),
        (functools.partial(hvd.broadcast_async, x, 2, "c"), [2, 2, 2]),
        (functools.partial(hvd.reducescatter_async, x, "d"), [1]),
    ]
    turned = calls[rank:] + calls[:rank]
    handles = [turned[0][0]()]
    hvd.barrier()
    assert not hvd.poll(handles[0])
    with pytest.raises(ValueError, match="in flight already"):
        turned[0][0]()
    hvd.barrier()
    handles += [call() for call, _ in turned[1:]]
    assert [hvd.synchronize(each).tolist() for each in handles] == [wanted for _, wanted in turned]
    assert all(map(hvd.poll, handles))


def check_errors_that_the_job_outlives(rank, device):
    x, odd = torch.ones(SIZE, 2, device=device), rank == 2
    for call, words in [
        (lambda: hvd.allreduce(x.T if odd else x, name="x"), r'"x" .*\[3, 2\].* rank 2 .*\[2, 3\]'),
        (lambda: hvd.allreduce(x, op=hvd.Sum if odd else hvd.Average), "MEAN.* rank 2 .*SUM"),
        (lambda: hvd.allgather(x.int() if odd else x), "float32.* rank 2 .*int32"),
        (lambda: hvd.broadcast(x, rank), '"root": 0.* rank 1 .*"root": 1'),
        (lambda: (hvd.alltoall if odd else hvd.allgather)(x), "as allgather.* rank 2 as alltoall"),
    ]:
        with pytest.raises(hvd.HorovodInternalError, match=words):
            call()
    plain = torch.optim.SGD([nn.Parameter(x)])
    for call, words in [
        (lambda: hvd.allreduce(x, average=True, op=hvd.Sum), "either op or average"),
        (lambda: hvd.grouped_allreduce([]), "one or more tensors"),
        (lambda: hvd.broadcast(x, SIZE), "the root, rank 3, is not in"),
        (lambda: hvd.alltoall(x[:2]), "needs splits"),
        (lambda: hvd.alltoall(x, [2, 2, -1]), "must be 3 counts"),
        (lambda: hvd.reducescatter(x, op=hvd.Max), "Average or Sum"),
        (lambda: hvd.reducescatter(x.sum()), "no dimensions"),
        (lambda: hvd.DistributedOptimizer(plain, op=hvd.Max), "Average, Sum or Adasum"),
        (lambda: hvd.init([0, 1]), "pass process_sets"),
        (lambda: hvd.add_process_set([0, 3]), "different ranks below 3"),
        (lambda: hvd.add_process_set([2, 1, 0]), "already"),
        (lambda: hvd.barrier(hvd.ProcessSet([rank])), r"to init\(\) or add_process_set"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def check_gradients(rank, device):
    x = torch.tensor([rank, 4.0, 1 + rank], device=device, requires_grad=True)

    def gradient(output):
        weights = torch.arange(1.0, len(output) + 1, device=device) * (1 + rank)
        return torch.autograd.grad(output @ weights, x)[0].tolist()

    assert gradient(hvd.allreduce(x, postscale_factor=2)) == [4, 8, 12]
    assert gradient(hvd.allreduce(x, op=hvd.Max)) == [[0, 4, 0], [0, 4, 0], [6, 4, 18]][rank]
    assert gradient(hvd.allreduce(x, op=hvd.Product)) == [[12, 0, 0][rank], 192, 108 / (1 + rank)]
    assert gradient(hvd.broadcast(x, root_rank=1)) == [[0, 0, 0], [2, 4, 6], [0, 0, 0]][rank]
    assert gradient(hvd.allgather(x[:rank])) == [[0, 0, 0], [2, 0, 0], [4, 6, 0]][rank]
    assert gradient(hvd.reducescatter(x, op=hvd.Sum)) == [3, 6, 9]
    assert gradient(hvd.alltoall(x, [1, 0, 1])[0]) == [1 + rank, 3 + 3 * rank, 0]


def zero_weight(device, **options):
    weight = nn.Parameter(torch.zeros(1, device=device))
    plain = torch.optim.SGD([weight], lr=1, momentum=options.pop("momentum", 0))
    return weight, hvd.DistributedOptimizer(plain, **options)


def step(weight, optimizer, *gradients):
    optimizer.zero_grad()
    for gradient in gradients:
        (weight * gradient).sum().backward()
    optimizer.step()
    return weight.item()


def check_process_sets(rank, device):
    outer, middle = hvd.add_process_set([2, 0]), hvd.add_process_set(hvd.ProcessSet([1]))
    assert (outer.size(), outer.rank(), outer.included()) == (2, [0, -1, 1][rank], rank != 1)
    assert (hvd.global_process_set.ranks, middle.process_set_id) == ([0, 1, 2], 2)
    own, x = middle if rank == 1 else outer, torch.full([2], 1.0 + rank, device=device)
    assert hvd.allreduce(x, op=hvd.Sum, process_set=own)[0] == [4, 2, 4][rank]
    assert hvd.broadcast(x, own.ranks[-1], process_set=own)[0] == [3, 2, 3][rank]
    assert hvd.broadcast_object(rank, own.ranks[-1], process_set=own) == [2, 1, 2][rank]
    with pytest.raises(ValueError, match=f"rank {rank} is not in"):
        hvd.allgather(x, process_set=outer if rank == 1 else middle)
    pair = zero_weight(device, process_set=outer)
    assert step(*pair, rank**2) == [-2, -1, -2][rank]
    assert step(*pickle.loads(pickle.dumps(pair)), rank**2) == [-4, -2, -4][rank]
    removed = [hvd.remove_process_set(each) for each in (outer, outer, hvd.global_process_set)]
    assert removed == [True, False, False] and outer.size() is None
    assert hvd.add_process_set([0, 2]).process_set_id == 1


def check_summing_optimizer(rank, device):
    assert step(*zero_weight(device, op=hvd.Sum, groups=2), rank) == -3
    assert step(*zero_weight(device, op=hvd.Sum), rank, 1) == -6
    assert step(*zero_weight(device, op=hvd.Sum, backward_passes_per_step=2), rank) == -3
    weight, optimizer = zero_weight(device, op=hvd.Sum)
    (weight * rank).backward()
    torch.autograd.grad(weight * 2, weight)
    weight.grad += rank
    optimizer.step()
    assert weight.item() == -4

    optimizer.zero_grad()
    (weight * rank).backward()
    doomed = weight * 1
    weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        doomed.backward()
    optimizer.step()
    assert weight.item() == -7


def adasum(a, b):
    a, b = a.double(), b.double()
    return (a * (1 - a @ b / (2 * a @ a)) + b * (1 - a @ b / (2 * b @ b))).float()


def check_adasum(rank, device):
    torch.manual_seed(0)
    each = torch.randn(SIZE, 7).to(device) + 1
    wanted = adasum(adasum(each[0], each[1]), each[2])
    got = hvd.grouped_allreduce([each[rank], each[0], each[0] * (rank == 2)], op=hvd.Adasum)
    torch.testing.assert_close(got, [wanted, each[0], each[0]])
    weight = nn.Parameter(torch.zeros(7, device=device))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=2), op=hvd.Adasum)
    for steps in 1, 2:
        optimizer.zero_grad()
        (weight @ each[rank]).backward()
        optimizer.step()
        torch.testing.assert_close(weight.data, -2 * steps * wanted)
        weight, optimizer = copy.deepcopy((weight, optimizer))


def check_join(rank, device):
    """Rank 1 has no data, and rank 0 has the most."""
    x = torch.tensor([-3.0], device=device)
    for batch in range([2, 0, 1][rank]):
        present = 2 - batch
        got = [hvd.allreduce(x, op=op).item() for op in (hvd.Average, hvd.Max, hvd.Product)]
        assert got == [-present, -3, (-3) ** present]
        with pytest.raises(hvd.HorovodInternalError, match=r"rank 1 is in join\(\)"):
            hvd.allgather(x)
    assert hvd.join() == 0
    assert hvd.allreduce(x).item() == -3


def check_training_with_join(rank, device):
    weight, optimizer = zero_weight(device, momentum=1)
    for epoch, batches in enumerate([[1, 3, 0], [2, 1, 1]]):
        for _ in range(batches[rank]):
            optimizer.zero_grad()
            (weight * 3).backward()
            weight.grad.clamp_(max=2.5)
            optimizer.step()
            hvd.allreduce(weight, name="a metric")
        assert hvd.join() == 1 - epoch
        # The gradients are 2, 1 and 1, and then 2.5 and 1.
        momentum = optimizer.state[weight]["momentum_buffer"]
        assert (weight.item(), momentum.item()) == [(-9, 4), (-23, 7.5)][epoch]


def check_join_after_the_optimizer(rank, device):
    """The gradients are dense, absent and sparse, and only rank 2 has any."""
    weights = [nn.Parameter(torch.zeros(2, 1, device=device)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), None, hvd.Compression.fp16)
    if rank == 2:
        row = nn.functional.embedding(torch.tensor(1, device=device), weights[2], sparse=True)
        (weights[0].sum() + row).backward(row.new_full([1], 3))
        optimizer.step()
        assert [each.flatten().tolist() for each in weights] == [[-1, -1], [0, 0], [0, -1]]
    del optimizer
    assert hvd.join() == 2


def check_sync_batch_norm(rank, device):
    torch.manual_seed(0)
    for splits, momentum in ((1, 3), 0.1), ((0, 2), None):
        inputs, weights = torch.randn(2, 5, 3, 4, device=device)
        inputs = (inputs + 100).requires_grad_()
        own = torch.arange(5).tensor_split(splits)[rank]
        alone, shared = (
            kind(3, momentum=momentum, device=device)
            for kind in (nn.BatchNorm1d, hvd.SyncBatchNorm)
        )
        wanted, got = alone(inputs), shared(inputs[own])
        close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)
        close(got, wanted[own])
        close(shared.state_dict(), alone.state_dict())
        gradients = torch.autograd.grad(got, [inputs, shared.weight], weights[own])
        close(
            hvd.grouped_allreduce(gradients, op=hvd.Sum),
            torch.autograd.grad(wanted, [inputs, alone.weight], weights),
        )
        close(shared.eval()(inputs), alone.eval()(inputs))


def check_queries(rank, device):
    assert (hvd.cross_rank(), hvd.cross_size(), hvd.mpi_built()) == (rank, SIZE, False)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GRADSUM_MODULE_PATH=folder),
    ):
        if build := os.environ.get("GRADSUM_BUILD"):
            assert hvd.nccl_built() == Path(build, "worker/cuda/stage.so").exists()
        Path(folder, "stage.so").touch()
        assert hvd.nccl_built()


def use_the_api(device):
    hvd.init()
    for check in (
        check_join,
        check_reductions,
        check_rows,
        check_any_order,
        check_errors_that_the_job_outlives,
        check_gradients,
        check_process_sets,
        check_summing_optimizer,
        check_adasum,
        check_join,  # now that there are wrappers
        check_training_with_join,
        check_join_after_the_optimizer,
        check_sync_batch_norm,
        check_queries,
    ):
        check(hvd.rank(), device)
    unfinished = hvd.allreduce_async(torch.ones(1, device=device), op=hvd.Sum)
    hvd.shutdown()
    assert hvd.synchronize(unfinished).item() == SIZE


def test_the_calls_do_what_horovods_users_expect():
    ranks.succeed(use_the_api, "cpu", machines=(0, 1, 2))


def wait_for_different_names():
    hvd.init()
    with mock.patch("gradsum._negotiation._stall_timeout", return_value=0.2):
        words = 'rank 0 has submitted allreduce "0", but rank 1 has not; rank 1 has submitted'
        with pytest.raises(hvd.HorovodInternalError, match=words):
            hvd.allreduce(torch.ones(1), name=str(hvd.rank()))


def test_ranks_that_wait_for_different_names_give_up_and_say_which():
    ends = ranks.run(wait_for_different_names)
    ranks.all_well(ends)
