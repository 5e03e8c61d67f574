"""The wrappers with BYTEPS_ENABLE_ASYNC=1. Each step adds 1 to its rank's weight, so the weights
count the changes that have been applied."""

import gc
import os
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import gradsum
import gradsum.torch as bps
from gradsum.torch import _asynchronous, _rounds
from python import ranks
from python.test_elastic_scripts import KILLED, call, die, me, run

__all__ = ["run"]

ASYNCHRONOUS = {"BYTEPS_ENABLE_ASYNC": 1}


class Counts(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(bps.size(), dtype=dtype))
        self.thawed = nn.Parameter(torch.zeros((), dtype=dtype), requires_grad=False)
        self.register_buffer("own", torch.tensor(bps.rank()))

    def forward(self):
        return self.counts[bps.rank()] + self.thawed


def plain_for(model):
    return torch.optim.SGD(model.parameters(), lr=1, maximize=True)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model().backward()
        optimizer.step()


WRAPPERS = [
    lambda model: (model, bps.DistributedOptimizer(plain_for(model), model.named_parameters())),
    lambda model: (model, bps.cross_barrier.CrossBarrier(model, plain_for(model))),
    lambda model: (bps.parallel.DistributedDataParallel(model), plain_for(model)),
]


def count_with_every_wrapper():
    """Rank 1 makes no step until rank 0 has made all of its own, and rank 2 makes none at all."""
    bps.init()
    for wrap, dtype in zip(WRAPPERS, [torch.float32, torch.bfloat16, torch.float64], strict=True):
        model = Counts(dtype)
        wrapped, optimizer = wrap(model)
        train(wrapped, optimizer, 30 * (bps.rank() == 0))
        bps.barrier()
        train(wrapped, optimizer, 7 * (bps.rank() == 1))
        if bps.rank() == 1:
            assert model.counts.tolist() == [30, 7, 0]
        bps.join()
        assert model.counts.tolist() == [30, 7, 0]

        model.thawed.requires_grad = True
        train(wrapped, optimizer, 1)
        train(*WRAPPERS[0](model), 2 * bps.rank())
        bps.join()
        assert (model.counts.tolist(), model.thawed.item()) == ([31, 10, 5], 9)
    train(wrapped, optimizer, bps.rank())
    bps.shutdown()
    assert model.counts.tolist() == [31, 11, 7]


def test_ranks_step_at_their_own_pace_and_each_change_is_applied_once():
    ranks.succeed(count_with_every_wrapper, machines=(0, 1, 2), **ASYNCHRONOUS)


def stop_at_the_bound():
    """Rank 0's rounds are held up until it waits for them."""
    bps.init()
    model, may_go, seen = Counts(), threading.Event(), []
    sum_changes, wait = _rounds.Rounds._sum_changes, _rounds.Rounds._await

    def note_and_wait(rounds, condition):
        if not condition() and not may_go.is_set():
            seen.append(model.counts[0].item())
            may_go.set()
        wait(rounds, condition)

    if bps.rank() == 0:
        held = lambda rounds: may_go.wait(ranks.PATIENCE) and sum_changes(rounds)  # noqa: E731
        mock.patch.multiple(_rounds.Rounds, _sum_changes=held, _await=note_and_wait).start()
    train(*WRAPPERS[0](model), 9 * (bps.rank() == 0))
    bps.join()
    assert seen == [5] * (bps.rank() == 0)


def test_a_rank_runs_no_further_ahead_than_the_bound():
    ranks.succeed(stop_at_the_bound, GRADSUM_MAX_STALENESS=5, **ASYNCHRONOUS)


def exit_early():
    """Only rank 0 has the variable."""
    if os.environ["RANK"] == "0":
        os.environ["BYTEPS_ENABLE_ASYNC"] = "1"
    bps.init()
    exit_early.kept = model, optimizer = WRAPPERS[0](Counts())
    train(model, optimizer, [3, 40][bps.rank()])
    if bps.rank() == 1:
        bps.shutdown()
        assert model.counts.tolist() == [3, 40]


def test_the_others_go_on_with_the_changes_of_a_rank_that_just_exits():
    ranks.succeed(exit_early)


def drop_models():
    """Rank 2 drops two models of one kind, as a garbage collector may on one rank first. The others
    notice that in opposite orders."""
    bps.init()
    go_on, first_has_gone_on = _rounds.Rounds._go_on_among, threading.Event()
    twins = [WRAPPERS[0](Counts()) for _ in range(2)]
    first = _asynchronous._changes_of[twins[bps.rank() % 2][0].counts].rounds

    def go_on_in_turn(rounds, stages):
        assert rounds is first or first_has_gone_on.wait(ranks.PATIENCE)
        go_on(rounds, stages)
        first_has_gone_on.set()

    mock.patch.object(_rounds.Rounds, "_go_on_among", go_on_in_turn).start()
    bps.barrier()
    if bps.rank() == 2:
        twins.clear()
        gc.collect()
    for joins in 1, 2:
        for steps, twin in zip((1, 5), twins, strict=False):
            train(*twin, steps)
        bps.join()
        for steps, (model, _) in zip((1, 5), twins, strict=False):
            assert model.counts.tolist() == [joins * steps, joins * steps, 0]
    bps.shutdown()


def test_the_others_keep_training_and_joining_models_that_a_rank_has_dropped():
    ranks.succeed(drop_models, machines=(0, 1, 2), **ASYNCHRONOUS)


def regroup():
    """Machine a is lost, and c replaces it. The weights count steps, whoever makes them."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = bps.DistributedOptimizer(plain_for(model), model.named_parameters())
    assert not (me("c") and _asynchronous._running)  # their first vote would end the job
    state = bps.elastic.TorchState(model, optimizer, sizes=[])

    @bps.elastic.run
    def run_epochs(state):
        while 1 not in state.sizes or state.sizes[-2:] != [2, 2]:
            before = model.weight.item()
            for step in range(3):
                if me("a") and len(state.sizes) == 2 and step == 2:
                    die()
                train(lambda: model.weight.sum(), optimizer, 1)
            bps.join()
            assert model.weight.item() - before == pytest.approx(3 * bps.size(), abs=0.1)
            state.sizes.append(bps.size())
            if bps.size() == 1:
                call("c")
            state.commit()

    run_epochs(state)


def test_an_elastic_script_goes_on_after_a_loss_and_a_join(run):
    run(regroup, names="abc", workers=2, least=1, ends=[KILLED, 0, 0], **ASYNCHRONOUS)


def ask_for_what_needs_synchronous_steps():
    bps.init()
    with pytest.raises(ValueError, match="asynchronous training cannot have topk"):
        bps.DistributedOptimizer(plain_for(Counts()), compression=bps.Wire("topk"))
    with pytest.raises(ValueError, match="asynchronous training cannot have local steps"):
        bps.LocalSteps(plain_for(Counts()), 8)


def test_what_needs_synchronous_steps_is_refused():
    ranks.succeed(ask_for_what_needs_synchronous_steps, **ASYNCHRONOUS)


def go_wrong(how):
    bps.init()
    model, optimizer = WRAPPERS[0](Counts())
    if how == "weights":
        model.counts.data += bps.rank()
    elif bps.rank() == 1:
        while not model.counts[0]:  # until rank 0 is where it expects the error
            train(model, optimizer, 1)
        die()
    with pytest.raises(
        gradsum.Error, match={"weights": "different weights", "killed": "lost"}[how]
    ):
        train(model, optimizer, 10**9)


@pytest.mark.parametrize("how", ["weights", "killed"])
def test_a_fault_reaches_the_script(how):
    ends = ranks.run(go_wrong, how, **ASYNCHRONOUS)
    assert ends[0].status == 0, ranks.logs(ends)
