import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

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


def test_ddps_options_uneven_inputs_and_stock_hooks_work():
    ranks.succeed(use_ddps_options)
