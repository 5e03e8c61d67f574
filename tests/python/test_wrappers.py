import pytest

from python import ranks, training

LAYOUTS = pytest.mark.parametrize("machines", [(0, 1, 2), (0, 0, 1, 1)], ids=["3x1", "2x2"])


@LAYOUTS
def test_stock_ddp_trains_as_one_process_does(machines):
    ranks.succeed(training.check_stock_ddp, "cpu", machines=machines)


def test_the_hook_trains_as_one_process_does():
    ranks.succeed(training.check_hook, "cpu")


@LAYOUTS
@pytest.mark.parametrize(
    "wrap", [training.byteps_ddp, training.distributed_optimizer, training.cross_barrier]
)
def test_byteps_wrappers_train_as_one_process_does(wrap, machines):
    ranks.succeed(training.check_byteps, wrap, "cpu", machines=machines)
