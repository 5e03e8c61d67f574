"""What PyTorch's Python and C++ assume of a process group and of its works."""

import gc
import os
import signal
import sys
import threading
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed import _coalescing_manager as imported_early
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import gradsum
from gradsum import _registration
from launch.launchers import run, wait_until
from python import ranks

SIZE = 3


def own(rank, *shape):
    return torch.full(shape or [1], rank + 1.0)


def check_every_form_of_a_method(rank):
    group = dist.group.WORLD
    group.allreduce(tensor := own(rank), op=ReduceOp.PRODUCT).wait()
    group.reduce(tensor, 1, ReduceOp.SUM).wait()
    group.broadcast(tensor, root=1).wait()
    group.scatter(tensor, [tensor + i for i in range(SIZE)] if rank == 2 else [], 2).wait()
    group.allgather(everyone := [own(0) for _ in range(SIZE)], tensor).wait()
    assert torch.cat(everyone).tolist() == [18, 19, 20]
    assert set(c10d._device_capability()) == {"cpu", "cuda"}
    if torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta"):
        dist.all_reduce(torch.ones(1, device="meta"))


def check_premul_sum(rank):
    for factor in 0.5, torch.tensor([0.5]):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(tensor := own(rank), op)
        dist.reduce_scatter_tensor(block := own(rank), whole := own(rank, SIZE), op)
        assert (tensor.item(), block.item()) == (3, 3) and whole.equal(own(rank, SIZE))


def check_subclasses_and_modes(rank):
    unfinished = functional.all_reduce(own(rank), "sum", dist.group.WORLD)
    assert isinstance(unfinished, functional.AsyncCollectiveTensor)
    work = dist.all_gather_into_tensor(everyone := own(0, SIZE), unfinished, async_op=True)
    assert work.wait() and work.is_completed() and everyone.tolist() == [6] * SIZE

    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            seen.append(function)
            return function(*arguments, **(keywords or {}))

    with Watcher():
        dist.all_reduce(everyone)
    assert seen == [torch.ops.c10d.allreduce_.default] and everyone.tolist() == [18] * SIZE


def check_calls_from_cpp(rank):
    """Compiled code makes these, and no method of a Python group hears of the first."""
    operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    operators.all_gather_into_tensor_out(own(rank), SIZE, name, out=(everyone := own(0, SIZE)))
    gc.collect()
    assert operators.wait_tensor(everyone).tolist() == [1, 2, 3]
    if hasattr(operators, "batch_p2p_ops"):
        peers = [(rank + 1) % SIZE, (rank - 1) % SIZE]
        tensors = operators.batch_p2p_ops(
            ["isend", "irecv"], peers, [0, 0], [own(rank), own(rank)], name
        )
        assert [operators.wait_tensor(each) for each in tensors][1].equal(own(peers[1]))
    listed = torch._C._distributed_c10d._get_work_registry_size()
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(everyone, async_op=True)
        assert operators.wait_tensor(everyone).tolist() == [3, 6, 9]
        dist.all_reduce(everyone)
        assert torch._C._distributed_c10d._get_work_registry_size() == listed


def check_works(rank):
    work = dist.all_reduce(tensor := own(rank), async_op=True)
    future = work.get_future()
    assert work.wait() and future.done() and future.value()[0] is work.result()[0] is tensor
    assert work.get_future_result().wait() == 0
    freed = weakref.ref(tensor)
    del work, future, tensor
    wait_until(lambda: is_freed_everywhere(freed))


def is_freed_everywhere(reference):
    """All ranks get the same answer, so they try equally often."""
    dist.all_reduce(holders := torch.tensor(int(reference() is not None)))
    return holders.item() == 0


def check_a_receive_that_stays_open(rank):
    """It keeps no later operation's memory, and Ctrl-C ends a wait for its future."""
    future = dist.irecv(own(rank), (rank - 1) % SIZE).get_future()
    dist.all_reduce(tensor := own(rank), async_op=True)
    freed = weakref.ref(tensor.untyped_storage())
    del tensor
    wait_until(lambda: is_freed_everywhere(freed))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in future.wait, lambda: torch.futures.wait_all([future]):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            wait()
    dist.barrier()
    dist.send(own(rank), (rank + 1) % SIZE)
    assert future.wait()[0].equal(own((rank - 1) % SIZE))


def check_join(rank):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(1)).sum().backward()
            assert model.module.weight.grad.item() == pytest.approx(1)


def check_profiler(rank):
    tensor = own(rank, 2, 5)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor)
    events = {event.name: event for event in profile.function_events}
    assert "c10d::allreduce_" in events and events["gradsum:all_reduce"].input_shapes == [[2, 5]]


def check_messages(rank):
    right, left = (rank + 1) % SIZE, (rank - 1) % SIZE
    # A receive that has to wait holds up no future, even if it needs a copy at its end.
    late = dist.irecv(strided := own(rank, 4)[::2], left, tag=1).get_future()
    assert dist.all_reduce(own(rank), async_op=True).get_future().wait()[0].item() == 6
    dist.send(own(rank, 2), right, tag=1)
    assert late.wait()[0] is strided and strided.equal(own(left, 2))

    letter = own(rank)
    batch = [dist.P2POp(dist.isend, own(rank), right), dist.P2POp(dist.irecv, letter, left)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and letter.equal(own(left))
    with c10d._coalescing_manager(device=letter.device):
        dist.recv(letter, right)
        dist.send(own(rank), left)
    assert letter.equal(own(right))

    if rank == 0:
        assert {dist.recv(letter): letter.item() for _ in range(2)} == {1: 2, 2: 3}
        dist.send_object_list([{"a": 1}], 2)
    else:
        dist.send(own(rank), 0)
    if rank == 2:
        assert dist.recv_object_list(objects := [None], 0) == 0 and objects == [{"a": 1}]


def check_coalescing(rank):
    for device in None, torch.device("cpu"):
        tensors = [own(rank, 4)[::2], own(rank, 3)]
        with c10d._coalescing_manager(device=device, async_ops=True) as batch:
            for tensor in tensors:
                dist.all_reduce(tensor)
        batch.wait()
        assert torch.cat(tensors).tolist() == [6] * 5
    by_rank = [[own(0, 2), own(0, 1)] for _ in range(SIZE)]
    dist.all_gather_coalesced(by_rank, [own(rank, 2), own(-rank)])
    assert [torch.cat(row).tolist() for row in by_rank] == [[1, 1, 1], [2, 2, 0], [3, 3, -1]]


def check_a_refusal_ends_a_batch(rank):
    host = torch.device("cpu")
    with pytest.raises(ValueError, match="needs 3 elements"), c10d._coalescing_manager(device=host):
        dist.all_gather_into_tensor(own(rank, 2), own(rank))
    work = dist.irecv(own(rank), rank)
    with pytest.raises(gradsum.Error, match="timed out"):  # in a batch it would return at once
        work.wait(timedelta(seconds=0.01))
    dist.isend(own(rank), rank).wait()

    with pytest.raises(gradsum.Error, match="ends its batch"):  # noqa: SIM117
        with c10d._coalescing_manager(device=host), pytest.raises(gradsum.Error, match="peer is 9"):
            dist.isend(own(rank), 9)


def check_a_scripts_own_exception_ends_a_batch(rank):
    for device in None, torch.device("cpu"):
        with pytest.raises(KeyError), imported_early(device=device):
            dist.all_reduce(dropped := own(rank))
            raise KeyError
        dist.all_reduce(tensor := own(rank))
        assert (tensor.item(), dropped.item()) == (6, rank + 1)
        work = dist.irecv(own(rank), rank)
        with pytest.raises(gradsum.Error, match="timed out"):
            work.wait(timedelta(seconds=0.01))
        dist.isend(own(rank), rank).wait()


def check_pending_receives_share_a_thread(rank):
    letters, before = torch.zeros(2, 40), threading.active_count()
    for tag in range(40):
        dist.irecv(letters[:, tag], rank, tag=tag)
    assert threading.active_count() <= before + 1
    for tag in reversed(range(1, 40)):  # nobody waits for the receives, and the oldest stays
        dist.isend(own(tag, 2), rank, tag=tag).wait()
    wait_until(lambda: letters[1].tolist() == [0, *range(2, 41)])
    dist.isend(own(0, 2), rank).wait()
    wait_until(lambda: letters[1, 0] == 1)


def check_monitored_barrier(rank):
    if rank == 0:
        with pytest.raises(gradsum.Error, match="Ranks 1, 2 failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.05), wait_all_ranks=True)
    dist.barrier()
    dist.monitored_barrier()


def check_splits(rank):
    """With a bound GPU, PyTorch makes device meshes by splitting the default group."""
    if torch.__version__ < "2.9":  # which can split only backends in C++, so must not try
        assert dist.new_group(device_id=torch.device("cuda", 0)).bound_device_id is None
        return
    dist.new_group([0, 1])  # so that it names a split differently on rank 2
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    answers = {"is_available": lambda: True, "current_accelerator": lambda: torch.device("cuda")}
    with mock.patch.multiple(torch.accelerator, **answers):
        pair = dist.split_group(split_ranks=[[1, 2]])
        mesh = init_device_mesh("cpu", (1, SIZE))
    dist.group.WORLD.bound_device_id = None
    assert (pair is None) == (rank == 0)
    for group, total in [(mesh.get_group(0), rank + 1), *([(pair, 5)] if pair else [])]:
        assert functional.all_reduce(own(rank), "sum", group).item() == total
        dist.destroy_process_group(group)

    store = dist.PrefixStore("merged", c10d._get_default_store())
    merged = dist.group.WORLD.split_group([rank]).merge_remote_group(store, SIZE)
    merged.allreduce(tensor := own(rank) + merged.rank()).wait()
    assert tensor.item() == 9
    merged.shutdown()


def check_the_contract():
    rank, _ = ranks.join()
    for name, check in globals().items():
        if name.startswith("check_") and check is not check_the_contract:
            check(rank)
    dist.destroy_process_group()


def test_a_group_does_what_pytorch_assumes_of_gloos_and_nccls():
    ranks.succeed(check_the_contract, machines=range(SIZE))


def change_the_timeout():
    rank, _ = ranks.join()
    dist.barrier()
    if rank == 0:
        c10d._set_pg_timeout(timedelta(seconds=0.2))
    with pytest.raises(gradsum.Error, match="gave up after 0.2 s"):
        dist.recv(own(rank), 1) if rank else dist.barrier()


def test_a_groups_timeout_can_be_changed():
    ranks.succeed(change_the_timeout)


SCRIPT_WITHOUT_AN_IMPORT = """
import sys, torch, torch.distributed as dist
assert "gradsum._library" not in sys.modules
dist.init_process_group("gradsum", store=dist.HashStore(), rank=0, world_size=1)
dist.monitored_barrier()
dist.barrier()
"""


def test_pytorch_finds_the_backend_through_the_entry_point(tmp_path, pytestconfig):
    """As if the package were installed, with what pyproject.toml declares."""
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    entry = project.partition('[project.entry-points."torch.backends"]\n')[2].splitlines()[0]
    (folder := tmp_path / "gradsum-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: gradsum\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("[torch.backends]\n" + entry.replace('"', ""))
    script = f"import sys; sys.path.append({str(tmp_path)!r})\n{SCRIPT_WITHOUT_AN_IMPORT}"
    end = run(sys.executable, "-c", script)
    assert end.returncode == 0, end.stderr


def test_the_entry_point_does_without_a_private_function_of_pytorchs(monkeypatch):
    """Or an upgrade of PyTorch could break `import torch` in every script."""
    monkeypatch.delattr(c10d, "_set_pg_timeout")
    monkeypatch.setattr(dist.Backend, "backend_list", [])
    for module in c10d, dist:  # to be restored
        monkeypatch.setattr(module, "monitored_barrier", module.monitored_barrier)
    _registration.register()
    assert dist.Backend.backend_list == ["gradsum"]


def test_a_pytorch_that_is_too_old_is_refused_by_name():
    pretend = "import torch; torch.__version__ = type(torch.__version__)('2.7.1+cu126')"
    end = run(sys.executable, "-c", f"{pretend}; import gradsum.torch")
    assert "needs PyTorch 2.8 or later, but this is 2.7.1+cu126" in end.stderr
