import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradsum.torch as bps
from gradsum.torch.cross_barrier import CrossBarrier
from python import ranks, training


@pytest.mark.parametrize("machines", [(0, 1, 2), (0, 0, 1, 1)], ids=["3x1", "2x2"])
def test_ddp_and_the_byteps_wrappers_train_as_one_process_does(machines):
    ranks.succeed(training.check_wrappers, "cpu", machines=machines)


def test_the_hook_trains_as_one_process_does():
    ranks.succeed(training.check_hook, "cpu")


def use_ddps_options():
    rank, _ = ranks.join()

    def mean_gradient(steps, hook=None, **options):
        model = DistributedDataParallel(torch.nn.Linear(8, 8, bias=False), **options)
        if hook:
            model.register_comm_hook(*hook)
        with model.join() if steps[0] != steps[1] else contextlib.nullcontext():
            for _ in range(steps[rank]):
                model.zero_grad()
                model(torch.full([8], 2.0 + 2 * rank)).sum().backward()
        return model.module.weight.grad.mean().item()

    assert mean_gradient([3, 3], static_graph=True, gradient_as_bucket_view=True) == 3
    assert mean_gradient([2, 4]) == [3, 2][rank]
    assert mean_gradient([2, 2], (None, default_hooks.fp16_compress_hook)) == 3
    power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    assert mean_gradient([4, 4], (power, powerSGD_hook.powerSGD_hook)) == pytest.approx(3)
    assert functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item() == 2


def compress_several_buckets():
    """A layer fills a bucket. Its bias, P and Q are of one size, so no check sees a swap."""
    rank, _ = ranks.join()

    def gradients(hook, group=None, **options):
        torch.manual_seed(0)
        net = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(6)))
        model = DistributedDataParallel(net, process_group=group, **options)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(group, 1, 2), hook)
        torch.manual_seed(1 + rank)
        for _ in range(8):
            model.zero_grad()
            model(torch.randn(16, 64)).sum().backward()
        return torch.cat([p.grad.flatten() for p in net.parameters()])

    def one_bucket_at_a_time(state, bucket):
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    ours = gradients(powerSGD_hook.powerSGD_hook, bucket_cap_mb=0.0158)
    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(ours, gradients(one_bucket_at_a_time, gloo, bucket_cap_mb=0.0158))


def test_powersgd_over_several_buckets_gives_the_result_of_one_at_a_time():
    ranks.succeed(compress_several_buckets)


def test_ddps_options_uneven_inputs_and_stock_hooks_work():
    ranks.succeed(use_ddps_options)


def train_copies():
    rank, _ = ranks.join()
    bps.init()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    plain = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    optimizer = bps.DistributedOptimizer(plain, model.named_parameters(), bps.Compression.fp16, 2)

    def step(model, optimizer):
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.tensor([1.0 + 2 * rank])).backward()
        assert model.weight.grad.item() == 4  # before step(), where a script would clip it
        optimizer.step()
        return model.weight.item()

    assert step(model, optimizer) == -4
    if rank == 0:
        copy.deepcopy(optimizer)
    copy.copy(optimizer)
    copies = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    for pair in *copies, (model, optimizer):
        assert isinstance(pair[1], torch.optim.SGD)
        assert step(*pair) == -10

    crossing = CrossBarrier(model, plain, backward_passes_per_step=2)
    assert step(*copy.deepcopy((model, crossing))) == -17


def test_a_copied_or_pickled_optimizer_goes_on_with_its_own_state():
    ranks.succeed(train_copies)
