"""BytePS's calls, and the defects that they must not have."""

import contextlib
import copy
import math
import os
import pickle
import sys
import time
import warnings
from fractions import Fraction
from unittest import mock

import numpy
import pytest
import torch
from torch import nn

import gradsum
import gradsum.torch as bps
from cluster.jobs import make_job
from gradsum.torch import _transfer
from python import collectives, ranks, training


def check_push_pull(rank, device):
    x = torch.full((2, 3), rank + 1.0, device=device, requires_grad=True)
    mean = bps.push_pull(x, name="x")
    assert mean.eq(1.5).all() and x.eq(rank + 1).all()
    (mean * (rank + 1)).sum().backward()
    assert x.grad.eq(1.5).all()
    assert bps.push_pull(x, average=False).eq(3).all()
    assert bps.push_pull(torch.tensor(-1 - rank, device=device), name="é" * 200).item() == -2
    assert bps.push_pull(x * 30000, compression=bps.Compression.fp16).eq(45000 - 8).all()
    assert bps.push_pull(x[:0], name="empty").shape == (0, 3)
    strided = collectives.spread(x.detach())
    assert bps.push_pull_inplace(strided, name="strided") is strided and strided.eq(1.5).all()

    handles = {}
    for i in range(8)[:: -1 if rank else 1]:
        bps.declare(f"t{i}")
        handles[i] = bps.byteps_push_pull(x.new_full([1000], i), False, f"t{i}", priority=i)
    assert all(bps.synchronize(h).eq(2 * i).all() and bps.poll(h) for i, h in handles.items())
    with pytest.raises(gradsum.Error, match='"x" was first submitted as'):
        bps.push_pull(x[0], name="x")

    assert bps.broadcast_object({"rank": rank}, root_rank=1) == {"rank": 1}


def check_optimizer_state(rank, device):
    def stepped(steps, lr):
        torch.manual_seed(0)
        model = nn.Linear(3, 2, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.5)
        for _ in range(steps):
            model(torch.ones(3, device=device)).sum().backward()
            optimizer.step()
        return model, optimizer

    for steps in 0, 2:
        model, optimizer = stepped(steps, 0.1) if rank == 1 else stepped(0, 0.7)
        optimizer = bps.DistributedOptimizer(optimizer)
        weights = copy.deepcopy(model.state_dict())
        bps.broadcast_optimizer_state(optimizer, root_rank=1)
        got, wanted = optimizer.state_dict(), stepped(steps, 0.1)[1].state_dict()
        assert got["param_groups"] == wanted["param_groups"]
        torch.testing.assert_close(got["state"], wanted["state"], rtol=0, atol=0)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(ValueError, match="other parameter names"):
        bps.broadcast_parameters({f"name {rank}": model.bias}, root_rank=0)


OPTIMIZERS = [lambda _, plain: bps.DistributedOptimizer(plain), bps.cross_barrier.CrossBarrier]


def check_earlier_scheduler(rank, device):
    for wrap in OPTIMIZERS:
        torch.manual_seed(0)
        model = nn.Linear(1, 1, device=device)
        plain = torch.optim.SGD(model.parameters(), lr=1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        optimizer = wrap(model, plain)
        bps.broadcast_optimizer_state(optimizer, root_rank=0)
        model.bias.sum().backward()
        optimizer.step()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            schedule.step()
        assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5


def check_clipping_and_new_groups(rank, device):
    for wrap in OPTIMIZERS:
        model = nn.ParameterList(torch.zeros(1, device=device) for _ in range(2))
        optimizer = wrap(model, torch.optim.SGD([model[0]], lr=1))
        optimizer.add_param_group({"params": [model[1]]})
        (model[0] * 6 * rank + model[1] * 8 * rank).backward()
        optimizer.synchronize()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1).item() == 5
        with optimizer.skip_synchronize():
            optimizer.step()
        assert [p.item() for p in model] == pytest.approx([-0.6, -0.8])


def check_buffers(rank, device):
    model = bps.parallel.DistributedDataParallel(nn.BatchNorm1d(1, momentum=0.5, device=device))
    for value in 8.0 * rank, 0.0:
        model(torch.full((2, 1), value, device=device)).sum().backward()
    assert model.module.running_mean.item() == 0
    if rank == 0:
        model.eval()(torch.ones(2, 1, device=device))
    bps.barrier()


def check_copies(rank, device):
    model = bps.parallel.DistributedDataParallel(nn.Linear(1, 1, device=device))
    value = torch.full([1], 2.0 * rank, device=device)
    for duplicate in copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original)):
        if rank == 0:
            duplicate(model).eval()(value)
        model = duplicate(model)
        model.zero_grad()
        model(value).backward()
        assert model.module.weight.grad.item() == 1


def check_failed_backward(rank, device):
    def run_out_of_memory(_):
        raise MemoryError

    for wrap in OPTIMIZERS:
        model = nn.Linear(1, 1, device=device)
        optimizer = wrap(model, torch.optim.SGD(model.parameters()))
        value = torch.full([1], 2.0 * rank, device=device)
        doomed = value.clone().requires_grad_().clone()
        doomed.register_hook(run_out_of_memory)
        for recover in optimizer.synchronize, lambda: None:
            with pytest.raises(MemoryError):
                model(doomed).backward(retain_graph=True)
            recover()
            model.zero_grad()
            model(3 * value).backward()
            assert model.weight.grad.item() == 3


def check_backward_that_fails_on_one_rank(rank, device):
    def run_out_of_memory(_):
        if rank == 1:
            raise MemoryError

    for wrap in OPTIMIZERS:
        model = nn.ParameterList(torch.zeros(1, device=device) for _ in range(2))
        optimizer = wrap(model, torch.optim.SGD(model.parameters(), lr=1))
        first = model[0].clone()
        first.register_hook(run_out_of_memory)
        with contextlib.suppress(MemoryError):
            (first + model[1]).backward()
        optimizer.step()
        assert [p.item() for p in model] == [-0.5, -1]


def check_plain_lists_and_objects(rank, device):
    tensors = [torch.full([n], rank + 1.0, device=device) for n in (2, 1)]
    bps.broadcast_parameters(tensors, root_rank=1)
    assert [each.tolist() for each in tensors] == [[2, 2], [2]]
    with pytest.raises(ValueError, match=r'"w" is .*\[3, 2\] on rank 0, but .*\[2, 3\] on rank 1'):
        bps.broadcast_parameters({"w": torch.ones(3 - rank, 2 + rank)}, root_rank=0)
    assert bps.broadcast_object(lambda: rank + 10, root_rank=1)() == 11
    assert bps.allgather_object("é" * 100 * rank) == ["", "é" * 100]


def check_nothing_is_unpickled(rank, device):
    model = nn.Linear(1, 1, device=device)
    optimizer = torch.optim.LBFGS(model.parameters())
    extras = {"rate": numpy.float32(rank), "limits": (rank, math.inf), "type": torch.int8}
    optimizer.param_groups[0] |= extras | {"schedule": lambda: rank}
    if rank == 1:
        optimizer.step(lambda: (loss := (model.bias - 3).square().sum()).backward() or loss)
    unpicklers = []
    sys.addaudithook(lambda event, details: event == "pickle.find_class" and unpicklers.append(1))
    with mock.patch("torch.load", side_effect=AssertionError):
        bps.broadcast_optimizer_state(optimizer, root_rank=1)
        bps.parallel.DistributedDataParallel(model)(model.bias).backward()
    assert not unpicklers
    group, state = optimizer.param_groups[0], optimizer.state[model.weight]
    assert (group["rate"], group["limits"], group["type"]) == (1, (1, math.inf), torch.int8)
    assert isinstance(group["rate"], numpy.float32) and group["schedule"]() == rank
    assert state["n_iter"] > 0 and bps.push_pull(state["d"]).equal(state["d"])
    assert bps.broadcast_object(Fraction(1, 2)) == 0.5 and bool(unpicklers) == (rank == 1)


def use_the_api(device):
    with pytest.raises(gradsum.Error, match="init"):
        bps.rank()
    bps.init()
    assert bps.is_initialized() and (bps.size(), bps.rank()) == (2, int(os.environ["RANK"]))
    for check in (
        check_push_pull,
        check_optimizer_state,
        check_earlier_scheduler,
        check_clipping_and_new_groups,
        check_buffers,
        check_copies,
        check_failed_backward,
        check_backward_that_fails_on_one_rank,
        check_plain_lists_and_objects,
        check_nothing_is_unpickled,
    ):
        check(bps.rank(), device)
    bps.shutdown()
    assert not bps.is_initialized()


def test_the_calls_do_what_byteps_users_expect():
    ranks.succeed(use_the_api, "cpu")


def note_priorities():
    bps.init()
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abc"})
    optimizer = bps.DistributedOptimizer(
        torch.optim.SGD(model.parameters()), model.named_parameters()
    )
    with mock.patch.object(_transfer, "allreduce", wraps=_transfer.allreduce) as spy:
        model["a"](model["c"](model["b"](torch.ones(2)))).sum().backward()
    priorities = {call.args[4][0]: call.args[5] for call in spy.call_args_list}
    optimizer.step()
    assert priorities["b"] > priorities["c"] > priorities["a"]


def test_priorities_follow_the_forward_pass_also_in_a_job_of_one():
    ranks.all_well(ranks.run_each(note_priorities, [], [{}]))


def cross_the_barrier():
    """Rank 1 holds its gradients back until rank 0 has returned from step()."""
    bps.init()
    rank, recipe = bps.rank(), training.Recipe()
    alone, model = training.Model(recipe, seed=0), training.Model(recipe, seed=0)
    optimizer = bps.cross_barrier.CrossBarrier(model, torch.optim.AdamW(model.parameters()))
    tokens = training.batch(0, 0, 0)[0]

    def step(model, optimizer):
        optimizer.zero_grad()
        model(tokens, False).square().mean().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 2

    plain = torch.optim.AdamW(alone.parameters())
    for read in (
        lambda model, _: model.hidden.bias.tolist(),
        lambda model, _: model.hidden.weight.data,
        lambda model, _: torch.cat(tensors=[model.hidden.weight, model.embedding.weight]),
        lambda model, _: copy.deepcopy(model).output.weight,
        lambda model, _: pickle.loads(pickle.dumps(model.hidden.bias)),
        lambda model, optimizer: optimizer.state[model.hidden.bias],
    ):
        if rank == 1:
            bps.barrier()
        step(model, optimizer)
        if rank == 0:
            optimizer.zero_grad()
            assert model.hidden.bias.shape == (8,)
            bps.barrier()
        step(alone, plain)
        torch.testing.assert_close(read(model, optimizer), read(alone, plain))
    kept = model.state_dict()
    time.sleep(0.2 * rank)
    step(model, optimizer)
    step(alone, plain)
    torch.testing.assert_close(kept, alone.state_dict())
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_cross_barriers_step_does_not_wait_but_reading_a_parameter_does():
    ranks.succeed(cross_the_barrier)


def shrink():
    bps.init()
    rank, weight = bps.rank(), nn.Parameter(torch.zeros(1))
    optimizer = bps.DistributedOptimizer(torch.optim.SGD([weight], lr=1))

    def step():
        optimizer.zero_grad()
        (weight * 3 * rank**2).backward()
        optimizer.step()
        return weight.item()

    assert step() == -5
    bps.suspend()
    assert (bps.local_rank(), bps.local_size()) == (0, 1)
    if rank != 1:
        bps.resume(num_workers=2, num_servers=0, global_rank=rank // 2)
        assert (bps.size(), bps.rank(), step()) == (2, rank // 2, -11)


def test_a_job_resumes_with_another_size():
    with contextlib.ExitStack() as cleanup:
        common = make_job(cleanup, workers=3, GRADSUM_HOST_SCHEDULER=1).variables
        variables = [common | {"DMLC_WORKER_ID": i} for i in (0, 1, 2)]
        ranks.all_well(ranks.run_each(shrink, [], variables))


def grow():
    if os.environ["DMLC_WORKER_ID"] == "0":
        os.environ.update(DMLC_NUM_WORKER="1", GRADSUM_MACHINE_SECRET="f" * 64)
        bps.init()
        bps.suspend()
        bps.resume(num_workers=2, num_servers=0, global_rank=0)
    else:
        bps.init()
    assert bps.push_pull(torch.ones(1), average=False).item() == 2


def test_a_job_of_one_machine_grows_without_the_secret_that_its_launcher_made():
    with contextlib.ExitStack() as cleanup:
        common = make_job(cleanup, workers=2, GRADSUM_HOST_SCHEDULER=1).variables
        variables = [common | {"DMLC_WORKER_ID": i, "GRADSUM_SECRET": ""} for i in (0, 1)]
        ranks.all_well(ranks.run_each(grow, [], variables))


def test_cross_barrier_offers_the_whole_api():
    everything = {}
    exec("from gradsum.torch.cross_barrier import *", everything)
    assert all(everything[name] is getattr(bps, name) for name in bps.__all__)
    assert everything["CrossBarrier"] is bps.cross_barrier.CrossBarrier
