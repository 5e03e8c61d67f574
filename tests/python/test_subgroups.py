"""Further process groups: they live in the job that their ranks are in, and cost little."""

import contextlib
import gc
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradsum
import gradsum.torch as bps
from cluster.jobs import logs, make_job
from gradsum import _lifetime
from launch.launchers import started, wait_until
from python import ranks

MIB = 1 << 20
WIDTH = 1024  # of a layer of 4 MiB


def count(folder):
    return len(os.listdir(f"/proc/self/{folder}"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def use(group):
    """As DDP does, through a future."""
    members = dist.get_process_group_ranks(group)
    tensor = torch.full([MIB // 4], 10.0 ** dist.get_rank())
    dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    assert tensor.eq(sum(10**member for member in members)).all()


def new_groups(number, backend=None):
    """Those that this rank is in, among groups of all ranks and of each pair."""
    for i in range(number):
        members = [(0, 1, 2), (0, 1), (1, 2), (0, 2)][i % 4]
        group = dist.new_group(list(members), backend=backend)
        if dist.get_rank() in members:
            yield group


def keep_many_groups(backend):
    ranks.join(backend)
    use(first := dist.new_group(backend="gradsum"))
    dist.barrier(first)
    threads, descriptors = count("task"), count("fd")
    for group in list(new_groups(40, "gradsum")):
        use(group)
    wait_until(lambda: count("task") <= threads)  # a future's thread may be just ending
    assert count("fd") - descriptors <= 8
    dist.barrier(first)


@pytest.mark.parametrize("backend", ["gradsum", "gloo"])
def test_40_live_groups_add_no_thread_and_few_descriptors(backend):
    ranks.succeed(keep_many_groups, backend, machines=(0, 1, 2))


def make_and_destroy_groups():
    ranks.join()
    use(dist.group.WORLD)
    before = resident_bytes()
    for group in new_groups(200):
        use(group)
        dist.destroy_process_group(group)
    dist.barrier()
    gc.collect()
    assert resident_bytes() - before < 32 * MIB
    wait_until(lambda: len(dist.group.WORLD.library_group.job.groups) == 1)


@pytest.mark.parametrize("machines", [(0, 1, 2), (0, 0, 0)], ids=str)
def test_200_destroyed_groups_leave_under_32_mib(machines):
    ranks.succeed(make_and_destroy_groups, machines=machines)


def start_in_opposite_orders(groups, rank):
    tensors = [torch.full([MIB], i + 1.0) for i in range(len(groups))]
    pairs = list(zip(tensors, groups, strict=True))[:: -1 if rank % 2 else 1]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in pairs]:
        work.wait()
    assert [each.unique().item() for each in tensors] == [4 * (i + 1) for i in range(len(groups))]


def pass_an_unfinished_future(slow, quick, rank):
    """The others start the slow group's operation only once rank 0's later future has completed."""

    def start(group):
        return dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()

    early = start(slow) if rank == 0 else None
    assert start(quick).then(lambda done: done.value()[0].item()).wait() == 4
    dist.barrier()
    assert (early or start(slow)).wait()[0].item() == 4


def block_in_callbacks(groups, rank):
    """Ranks enter the groups' callbacks in opposite orders, and each waits for the other ranks."""

    def call_back(group):
        def total(_):
            dist.all_reduce(tensor := torch.ones(1), group=group)
            return tensor.item()

        return total

    done = [(dist.barrier(group, async_op=True).get_future(), group) for group in groups]
    torch.futures.wait_all([future for future, _ in done])
    following = [future.then(call_back(group)) for future, group in done[:: -1 if rank % 2 else 1]]
    assert [future.wait() for future in following] == [4] * len(groups)


def destroy_before_the_others_start(group, rank):
    tensor = torch.ones(4)[::2]  # which is written back after the operation
    if rank == 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        dist.destroy_process_group(group)
    dist.barrier()
    if rank > 0:
        work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work.wait() and tensor.tolist() == [4, 4]


def use_groups_in_any_order():
    rank, _ = ranks.join()
    groups = [dist.new_group() for _ in range(3)]
    start_in_opposite_orders([dist.group.WORLD, *groups], rank)
    pass_an_unfinished_future(groups[0], groups[1], rank)
    block_in_callbacks(groups, rank)
    destroy_before_the_others_start(groups[2], rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("machines", [(0, 1, 2, 3), (0, 0, 1, 1)], ids=str)
def test_groups_never_wait_for_each_other(machines):
    ranks.succeed(use_groups_in_any_order, machines=machines)


def use_groups_under_gloo():
    rank, _ = ranks.join("gloo")
    pair = dist.new_group([0, 1], backend="gradsum")
    second = dist.new_group([0, 1], backend="gradsum")
    if rank < 2:
        assert second.library_group.job is pair.library_group.job
        dist.destroy_process_group(pair)
        use(second)

    # Rank 0 alone has left the job that had both.
    if rank == 0:
        dist.destroy_process_group(second)
    third = dist.new_group([0, 1], backend="gradsum")
    if rank < 2:
        use(third)

    everyone = dist.new_group(backend="gradsum")
    last = dist.new_group([1, 2], backend="gradsum")
    if rank > 0:
        assert last.library_group.job is everyone.library_group.job
        dist.destroy_process_group(everyone)
        use(last)
    dist.barrier()  # rank 0 has the store
    dist.destroy_process_group()


def test_under_gloo_a_group_joins_a_job_that_all_its_members_are_in_or_makes_one():
    ranks.succeed(use_groups_under_gloo, machines=(0, 1, 2))


def name_servers_too_late():
    rank, _ = ranks.join("gloo")
    os.environ["DMLC_NUM_SERVER"] = "1"
    own = dist.new_group([0], backend="gradsum")
    if rank == 0:
        use(own)


def test_a_group_that_cannot_use_the_servers_works_and_says_so():
    ranks.all_well(ends := ranks.run(name_servers_too_late))
    assert "this group cannot use the spare servers" in ends[0].log


def received_by(server):
    """The bytes that a process's TCP connections have received."""
    listing = subprocess.run(["ss", "-HOtinp"], capture_output=True, text=True, check=True).stdout
    return sum(map(int, re.findall(rf"pid={server},.* bytes_received:(\d+)", listing)))


@contextlib.contextmanager
def carried_by(server, what):
    """The server's share of 4 MiB from each of two machines is about half."""
    dist.barrier()
    before = received_by(server)
    dist.barrier()
    yield
    dist.barrier()
    assert received_by(server) - before > 2 * MIB, what
    dist.barrier()


def check_gradient(server, what, layer, model):
    loss = model(torch.full([WIDTH], 2.0 * dist.get_rank())).sum()
    with carried_by(server, what):
        loss.backward()
    gradient = layer.weight.grad
    assert (gradient.to_local() if hasattr(gradient, "to_local") else gradient).eq(3).all(), what


def hook(group=None):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    model = DistributedDataParallel(layer, process_group=group)
    model.register_comm_hook(bps.HookState(group), bps.allreduce_hook)
    return layer, model


def hook_ranks_with_different_pasts(backend):
    rank, _ = ranks.join(backend)
    dist.new_group([0, 1])
    pair = dist.new_group([1, 2])
    for layer, model in [hook(pair), hook(pair)] if rank > 0 else []:
        model(torch.full([WIDTH], 2.0 * rank)).sum().backward()
        assert layer.weight.grad.eq(3).all()
    dist.barrier()  # rank 0 has the store


@pytest.mark.parametrize("backend", ["gradsum", "gloo"])
def test_hooks_meet_though_their_ranks_are_in_different_numbers_of_groups(backend):
    ranks.succeed(hook_ranks_with_different_pasts, backend, machines=(0, 1, 2))


def sum_through_the_server(backend, server):
    """The groups of all ranks come last, so that the smaller ones cannot lean on them."""
    rank, _ = ranks.join(backend)
    pair = dist.new_group([1, 2])
    pieces = hook(pair) if rank in (1, 2) else None
    with carried_by(server, "the hook on a subgroup"):
        if pieces:
            layer, model = pieces
            model(torch.full([WIDTH], 2.0 * rank)).sum().backward()
            assert layer.weight.grad.eq(3).all()

    pair = dist.new_group([1, 2], backend="gradsum")
    with carried_by(server, "a subgroup"):
        if rank in (1, 2):
            dist.all_reduce(tensor := torch.ones(MIB), group=pair)
            assert tensor.eq(2).all()

    override = {"backend_override": {"replicate": "gradsum"}} if backend == "gloo" else {}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"), **override)
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    check_gradient(server, "HSDP", layer, fully_shard(layer, mesh=mesh))

    check_gradient(server, "the hook", *hook())

    bps.init()
    with carried_by(server, "BytePS's calls"):
        assert bps.push_pull(torch.ones(MIB), average=False, name="x").eq(4).all()


@pytest.mark.parametrize("backend", ["gradsum", "gloo"])
def test_a_spare_server_carries_every_groups_bytes(backend):
    if backend == "gloo" and torch.__version__ < "2.9":
        pytest.skip("a mesh has only one backend before PyTorch 2.9")
    with contextlib.ExitStack() as cleanup:
        job = make_job(cleanup, workers=2, servers=1, procs=2)
        job.start_servers()
        server = job.nodes["server 0"].pid
        ranks.succeed(
            sum_through_the_server, backend, server, machines=(0, 0, 1, 1), **job.variables
        )
        ends = job.finish()
        assert ends["server 0"].returncode == 0, logs(ends)


def start_default_group(backend, path):
    dist.init_process_group(backend, f"file://{path}", rank=int(os.environ["RANK"]), world_size=2)


def use_one_default_group_after_another(folder, server):
    start_default_group("gloo", folder / "first")
    first = _lifetime.latest_world()
    dist.destroy_process_group()
    start_default_group("gradsum", folder / "second")
    assert dist.group.WORLD.library_group.job is first
    dist.destroy_process_group()

    start_default_group("gloo", folder / "third")
    with pytest.raises(gradsum.Error, match="disagree"):
        dist.all_reduce(torch.ones(1 + dist.get_rank()), group=dist.new_group(backend="gradsum"))
    dist.destroy_process_group()

    start_default_group("gloo", folder / "fourth")
    bps.init()
    bps.suspend()
    bps.resume(2, 1)
    with carried_by(server, "a resumed job"):
        assert bps.push_pull(torch.ones(MIB), average=False, name="x").eq(2).all()


def test_under_gloo_the_servers_job_lasts_until_it_fails_or_is_suspended(tmp_path):
    with contextlib.ExitStack() as cleanup:
        variables = make_job(cleanup, workers=2, servers=1).variables
        server = cleanup.enter_context(started("gradsum-server", "--persist", **variables))
        ranks.succeed(use_one_default_group_after_another, tmp_path, server.pid, **variables)
