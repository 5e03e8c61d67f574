"""The torch.distributed backend: its collectives, its groups, and how it finds its job."""

import contextlib
import json
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradsum
import gradsum.torch as bps
from cluster.jobs import make_job, reserve_port
from python import collectives, ranks

LAYOUTS = [(0,), (0, 0), (0, 1), (0, 1, 2), (0, 1, 2, 3), (0, 0, 1, 1)]


@pytest.mark.parametrize("machines", LAYOUTS, ids=str)
def test_collectives_give_gloos_results(machines):
    """Each layout gets a third of the types, so that each type meets two layouts."""
    dtypes = collectives.DTYPES[LAYOUTS.index(machines) % 3 :: 3]
    ranks.succeed(collectives.check_all, "cpu", dtypes, machines=machines)


@pytest.mark.slow
@pytest.mark.parametrize("machines", LAYOUTS, ids=str)
def test_collectives_give_gloos_results_for_every_type(machines):
    ranks.succeed(collectives.check_all, "cpu", machines=machines)


def sum_over_2_gib():
    rank, _ = ranks.join()
    pattern = torch.arange(1 << 20, dtype=torch.int32)
    tensor = pattern.repeat(513).view(513, -1)
    tensor += torch.arange(513, dtype=torch.int32)[:, None] * (rank + 1)
    assert tensor.nbytes > 2**31
    dist.all_reduce(tensor)
    assert all(torch.equal(row, 2 * pattern + 3 * i) for i, row in enumerate(tensor))


@pytest.mark.slow
def test_an_allreduce_may_exceed_2_gib():
    ranks.succeed(sum_over_2_gib)


def total(group=None):
    dist.all_reduce(tensor := torch.tensor(10 ** dist.get_rank()), group=group)
    return tensor.item()


def use_subgroups():
    rank, _ = ranks.join()
    groups = {
        members: dist.new_group(list(members)) for members in [(0, 1), (1, 2), (2,), (0, 1, 2)]
    }
    for members, group in groups.items():
        if rank in members:
            assert total(group) == sum(10**member for member in members)
    gloo = dist.new_group([1, 2], backend="gloo")
    if rank > 0:
        collectives.compare(groups[1, 2], gloo, "cpu", [torch.float32])
    # Members need not destroy a group at the same time, or at all.
    if rank == 0:
        dist.destroy_process_group(groups[0, 1])
    assert total() == 111


def test_subgroups_overlap_and_ranks_need_not_form_equal_machines():
    ranks.succeed(use_subgroups, machines=(0, 0, 1))


def be_refused():
    ranks.join()
    one, two = torch.ones(2), torch.ones(4)
    with pytest.raises(NotImplementedError, match="gradsum does not support .*uint64"):
        dist.all_reduce(one.to(torch.uint64))
    with pytest.raises(ValueError, match="needs 2 elements .* not 4"):
        dist.all_gather_into_tensor(two, one[:1])
    with pytest.raises(ValueError, match="needs 2 tensors"):
        dist.all_gather([one], one)
    with pytest.raises(gradsum.Error, match="the root is 5"):
        dist.broadcast(one, 5)
    with pytest.raises(TypeError, match="must be a gradsum.torch.HookState, not None"):
        bps.allreduce_hook(None, None)
    assert total() == 11


def test_wrong_calls_are_refused_by_name_and_the_job_goes_on():
    ranks.succeed(be_refused)


def give_other_shapes(collective):
    rank, _ = ranks.join()
    shapes = [(2, 3), (3, 2)]
    own = torch.arange(6.0).view(shapes[rank]) + rank

    # PyTorch allows these.
    dist.broadcast(received := own.clone(), 0)
    assert received.flatten().tolist() == list(range(6))
    dist.all_gather(both := [torch.empty(shape) for shape in shapes], own)
    assert both[rank].equal(own) and both[1 - rank].flatten()[0] == 1 - rank
    dist.all_reduce(torch.ones([1] * rank))

    with pytest.raises(ValueError, match="this rank's tensor in the list to have the shape"):
        dist.all_gather(both[::-1], own)
    with pytest.raises(gradsum.Error, match="the shapes differ"):
        {
            "all_reduce": lambda: dist.all_reduce(own),
            "all_gather": lambda: dist.all_gather([own.clone(), own.clone()], own),
            "reduce_scatter": lambda: dist.reduce_scatter(own, [own.clone(), own.clone()]),
        }[collective]()


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter"])
def test_shapes_must_be_alike_unless_pytorch_lets_them_differ(collective):
    ranks.succeed(give_other_shapes, collective)


def new_group_as_deepspeed_does(**options):
    original = dist.distributed_c10d._new_process_group_helper

    def _new_process_group_helper(*arguments, **keywords):
        return original(*arguments, **keywords)

    with mock.patch.object(dist.distributed_c10d, original.__name__, _new_process_group_helper):
        return dist.new_group(**options)


def share_a_group_with_gloo():
    rank, _ = ranks.join("cpu:gloo,cuda:gradsum")
    for group in dist.group.WORLD, dist.new_group(backend="cuda:gradsum,cpu:gloo"):
        with mock.patch.object(
            group.library_group, "start", side_effect=AssertionError("gradsum took it")
        ):
            assert total(group) == 11
            dist.all_reduce(product := torch.tensor(2 + rank), dist.ReduceOp.PRODUCT, group)
            (dist.recv if rank else dist.send)(letter := torch.tensor(7 + rank), 1 - rank, group)
            assert (product.item(), letter.item()) == (6, 7)
            model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
            model(torch.tensor([1.0 + 2 * rank])).backward()
            assert model.module.weight.grad.item() == 2
        dist.barrier(group)
        assert group._get_backend(torch.device("cuda")) is group
    with mock.patch.object(dist.group.WORLD.library_group, "start", side_effect=AssertionError):
        collectives.compare(dist.group.WORLD, dist.new_group(backend="gloo"), None, [torch.float32])
        collectives.check_objects(rank, 2)
        collectives.check_functional(rank, 2, "cpu")
    reverse = new_group_as_deepspeed_does(backend="cpu:gradsum,cuda:gloo")
    assert reverse._get_backend(torch.device("cuda")).name() == "gloo"
    with mock.patch.object(
        reverse.library_group, "start", wraps=reverse.library_group.start
    ) as spy:
        assert total(reverse) == 11 and spy.called
    dist.destroy_process_group()


def test_a_shared_group_gives_each_tensor_to_the_backend_of_its_device():
    ranks.succeed(share_a_group_with_gloo)


def join_twice(port):
    """As under torchrun, whose store outlives a group, and keeps its keys."""
    rank = int(os.environ.pop("ONLY_RANK"))
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timedelta(seconds=ranks.PATIENCE))
    for _ in range(2):
        dist.init_process_group("gradsum", store=store, rank=rank, world_size=2)
        bps.init()
        assert (bps.rank(), bps.local_size(), total()) == (rank, 2, 11)
        assert bps.push_pull(torch.ones(1), average=False, name="shared job").item() == 2
        bps.shutdown()
        dist.destroy_process_group()


def test_a_group_needs_no_variables_and_can_be_made_again():
    with contextlib.ExitStack() as cleanup:
        variables = [{"ONLY_RANK": rank} for rank in range(2)]
        ranks.all_well(ranks.run_each(join_twice, [reserve_port(cleanup)], variables))


def sum_and_return():
    _, size = ranks.join()
    assert total() == int("1" * size)
    assert total(dist.new_group()) == int("1" * size)


@pytest.mark.parametrize("daemon", [False, True], ids=["hosted scheduler", "scheduler daemon"])
def test_spare_servers_join_and_end_well_without_a_shutdown(daemon):
    with contextlib.ExitStack() as cleanup:
        job = make_job(cleanup, workers=2, servers=2, procs=2, BYTEPS_LOG_LEVEL="info")
        job.start_servers()
        if daemon:
            job.start_scheduler()
        role = {"DMLC_ROLE": "worker"} if daemon else {}
        ranks.succeed(sum_and_return, machines=(0, 0, 1, 1), **job.variables, **role)
        for name, end in job.finish().items():
            assert end.returncode == 0, end.stderr
            assert ("joined from" if name == "scheduler" else "is serving") in end.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"DMLC_NUM_WORKER": 3}, "DMLC_NUM_WORKER is 3, but the 2 ranks"),
        ({"DMLC_NUM_SERVER": 1}, "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT are not"),
        ({"GRADSUM_WINDOW_BYTES": "lots"}, "GRADSUM_WINDOW_BYTES takes"),
    ],
)
def test_every_rank_hears_of_a_wrong_setting(variables, message):
    ends = ranks.run(ranks.join, **variables)
    assert all(end.status == 1 and message in end.log for end in ends), ranks.logs(ends)


def sum_in_the_world_and_in_a_pair():
    rank, _ = ranks.join()
    pair = dist.new_group([1, 2])
    total()
    if rank > 0:
        total(pair)


def test_each_group_has_traces_of_its_own(tmp_path):
    variables = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path, "BYTEPS_TRACE_START_STEP": 1}
    ranks.succeed(sum_in_the_world_and_in_a_pair, machines=(0, 1, 2), **variables)
    sizes = {
        str(file.parent.relative_to(tmp_path)): json.loads(file.read_text())["otherData"]["ranks"]
        for file in tmp_path.rglob("comm.json")
    }
    assert sizes == {"0": 3, "1": 3, "2": 3, "group-1/0": 2, "group-1/1": 2}


def make_a_hook_beside_nccl(avoids):
    """This PyTorch may lack NCCL, so only its name is given."""
    rank, _ = ranks.join("gloo")
    if rank == 0:
        del os.environ["GRADSUM_WORKER_SHARE"]
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        assert bps.HookState()._avoids_nccl == avoids
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("machines", "share", "avoids"),
    [((0, 1), "cpu", False), ((0, 0), "cpu", True), ((0, 1), "NCCL", True)],
)
def test_beside_nccl_the_hook_keeps_gradsum_from_calling_it(machines, share, avoids):
    ranks.succeed(make_a_hook_beside_nccl, avoids, machines=machines, GRADSUM_WORKER_SHARE=share)
