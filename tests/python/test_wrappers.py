import pytest

from python import ranks, training


@pytest.mark.parametrize("machines", [(0, 1, 2), (0, 0, 1, 1)], ids=["3x1", "2x2"])
def test_ddp_and_the_byteps_wrappers_train_as_one_process_does(machines):
    ranks.succeed(training.check_wrappers, "cpu", machines=machines)


def test_the_hook_trains_as_one_process_does():
    ranks.succeed(training.check_hook, "cpu")
