"""Every collective, compared with Gloo's on the same inputs."""

import itertools
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map_only

from python import ranks

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.complex64]
SHAPES = {"empty": (0, 3), "scalar": (), "few": (3,), "strided": (5, 7), "long": (20_011,)}


def make(kind, dtype, device, seed):
    generator = torch.Generator().manual_seed(seed)
    shape = SHAPES[kind]
    if dtype in INTEGERS or dtype == torch.bool:
        high = 2 if dtype == torch.bool else 2**62
        values = torch.randint(high, shape, generator=generator).to(dtype)
    else:
        values = torch.randn(shape, generator=generator, dtype=dtype)
    return values.to(device)


def spread(tensor):
    """The same values, transposed and with gaps in memory."""
    return tensor.new_zeros(*reversed(tensor.shape), 2)[..., 0].t().copy_(tensor)


def as_real(tensor):
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Case:
    """One rank's tensors for a collective. Gloo gets them contiguous, real and on the CPU."""

    def __init__(self, kind, dtype, group, device=None):
        self.kind, self.dtype, self.group, self.device = kind, dtype, group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.root = dist.get_global_rank(group, self.size - 1)
        self.is_root = self.rank == self.size - 1
        # It may lack all_to_all, and sum in every reduce_scatter. Its other calls then stand in.
        self.is_old_gloo = not device and torch.__version__ < "2.13"
        self.seeds = itertools.count(100 * self.rank)

    def lay_out(self, tensor):
        if not self.device:
            return as_real(tensor)
        return spread(tensor) if self.kind == "strided" else tensor

    def values(self):
        return make(self.kind, self.dtype, self.device, next(self.seeds))

    def one(self):
        return self.lay_out(self.values())

    def many(self):
        return [self.one() for _ in range(self.size)]

    def joined(self):
        return self.lay_out(torch.cat([torch.atleast_1d(self.values()) for _ in range(self.size)]))

    def block(self):
        return self.lay_out(torch.atleast_1d(self.values()))


def all_reduce(case, op):
    dist.all_reduce(tensor := case.one(), op, case.group)
    return tensor


def reduce(case, op):
    dist.reduce(tensor := case.one(), case.root, op, case.group)
    return tensor if case.is_root else None  # Gloo leaves rubbish elsewhere


def reduce_scatter(case, op):
    output, inputs = case.one(), case.many()
    if case.is_old_gloo:
        dist.all_reduce(whole := torch.stack(inputs), op, case.group)
        return whole[case.rank]
    dist.reduce_scatter(output, inputs, op, case.group)
    return output


def reduce_scatter_tensor(case, op):
    output, whole = case.block(), case.joined()
    if case.is_old_gloo:
        dist.all_reduce(whole, op, case.group)
        return whole.chunk(case.size)[case.rank]
    dist.reduce_scatter_tensor(output, whole, op, case.group)
    return output


def broadcast(case):
    dist.broadcast(tensor := case.one(), case.root, case.group)
    return tensor


def all_gather(case):
    dist.all_gather(outputs := case.many(), case.one(), case.group)
    return outputs


def all_gather_into_tensor(case):
    dist.all_gather_into_tensor(output := case.joined(), case.block(), case.group)
    return output


def gather(case):
    outputs = case.many()
    dist.gather(case.one(), outputs if case.is_root else None, case.root, case.group)
    return outputs


def scatter(case):
    inputs = case.many()
    dist.scatter(output := case.one(), inputs if case.is_root else None, case.root, case.group)
    return output


def all_to_all(case):
    outputs, inputs = case.many(), case.many()
    if case.is_old_gloo:
        dist.all_to_all_single(whole := torch.stack(outputs), torch.stack(inputs), group=case.group)
        return list(whole)
    dist.all_to_all(outputs, inputs, case.group)
    return outputs


def all_to_all_single(case):
    dist.all_to_all_single(output := case.joined(), case.joined(), group=case.group)
    return output


def calls(dtype):
    for function in broadcast, all_gather, all_gather_into_tensor, scatter, gather:
        yield function, ()
    yield from [(all_to_all, ()), (all_to_all_single, ())]
    if dtype in INTEGERS:
        for op in ReduceOp.PRODUCT, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR:
            yield all_reduce, (op,)
    ops = [ReduceOp.SUM]
    if not dtype.is_complex:
        ops += [ReduceOp.MIN, ReduceOp.MAX]
    if dtype.is_floating_point:
        ops += [ReduceOp.AVG]
    functions = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
    for function, op in itertools.product(functions, ops):
        yield function, (op,)


def compare(ours, gloo, device, dtypes=DTYPES):
    for dtype, kind in itertools.product(dtypes, SHAPES):
        for function, arguments in calls(dtype):
            got = tree_map_only(
                torch.Tensor, as_real, function(Case(kind, dtype, ours, device), *arguments)
            )
            wanted = function(Case(kind, dtype, gloo), *arguments)
            rounds = arguments in [(ReduceOp.SUM,), (ReduceOp.AVG,)]
            is_float = dtype.is_floating_point or dtype.is_complex
            error = 8 * torch.finfo(dtype).eps if rounds and is_float else 0
            label = f"{function.__name__}{arguments} of {kind} {dtype}"
            torch.testing.assert_close(
                got, wanted, rtol=error, atol=error, check_device=False,
                msg=lambda text, label=label: f"{label}: {text}",
            )  # fmt: skip


def check_objects(rank, size):
    objects = [{"from": rank}, "é" * 1000 * rank]
    dist.broadcast_object_list(objects, size - 1)
    assert objects == [{"from": size - 1}, "é" * 1000 * (size - 1)]
    everyone = [list(range(i)) for i in range(size)]
    dist.all_gather_object(gathered := [None] * size, everyone[rank])
    assert gathered == everyone
    dist.gather_object(everyone[rank], gathered := None if rank else [None] * size)
    assert gathered == (None if rank else everyone)
    dist.scatter_object_list(mine := [None], everyone)
    assert mine == [everyone[rank]]


def check_expanded(rank, size, device):
    tensor = torch.full((3, 1), rank + 1.0, device=device).expand(2, 3, 4)
    dist.broadcast(tensor, size - 1)
    dist.all_reduce(tensor)
    assert tensor.eq(size * size).all()


def check_functional(rank, size, device):
    """DTensor is built on these."""
    group, own = dist.group.WORLD, torch.full([1], float(rank), device=device)
    gathered = functional.all_gather_tensor(own, 0, group)
    assert gathered.tolist() == list(range(size))
    assert functional.reduce_scatter_tensor(gathered, "sum", 0, group).item() == rank * size
    narrow = torch.ones(2, dtype=torch.int8, device=device)
    sums = functional.all_reduce_coalesced([narrow, 2 * narrow], "sum", group)
    assert [each.tolist() for each in sums] == [[size] * 2, [2 * size] * 2]


def check_async(size, device):
    tensors = [spread(torch.full((300, 200), float(i), device=device)) for i in range(6)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    dist.all_reduce(torch.ones(1 << 20, device=device), async_op=True)  # freed in flight
    assert works[1].get_future().wait()[0].eq(size).all()
    assert works[2].wait(timedelta(seconds=ranks.PATIENCE))  # which holds the host on a GPU too
    assert works[2].is_completed() and works[2].is_success()
    # A callback may itself wait for a collective, as PowerSGD's hook does.
    nested = works[3].get_future().then(
        lambda _: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item()
    )  # fmt: skip
    assert nested.wait() == size
    dist.barrier()
    assert all(tensor.eq(i * size).all() for i, tensor in enumerate(tensors))


def check_callbacks(size, gloo, device):
    """A callback's collectives race with the script's, which differently timed ranks go on with."""

    def everything(group, device):
        return [
            tree_map_only(
                torch.Tensor, torch.Tensor.cpu, f(Case(kind, torch.int8, group, device), *a)
            )
            for kind in ("empty", "strided")
            for f, a in calls(torch.int8)
        ]

    future = torch.futures.collect_all([dist.barrier(async_op=True).get_future()])
    if dist.get_rank() % 2:
        future.wait()
    results = future.then(lambda _: dist.barrier()).then(
        lambda _: everything(dist.group.WORLD, device)
    )
    for i in range(20):
        dist.all_reduce(tensor := torch.full([3], i, dtype=torch.int8))
        assert tensor.eq(i * size).all()
    torch.testing.assert_close(results.wait(), everything(gloo, None))


def check_all(device, dtypes=DTYPES):
    rank, size = ranks.join()
    compare(dist.group.WORLD, gloo := dist.new_group(backend="gloo"), device, dtypes)
    check_callbacks(size, gloo, device)
    check_objects(rank, size)
    check_expanded(rank, size, device)
    check_functional(rank, size, device)
    check_async(size, device)
    dist.destroy_process_group()
