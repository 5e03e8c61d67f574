"""Ranks that die, stall, disagree, raise or are interrupted."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradsum
import gradsum.torch as bps
from cluster.jobs import make_job
from gradsum import _interrupts
from python import ranks, training

WRAPPERS = [training.stock_ddp, training.distributed_optimizer, training.cross_barrier]


def wrapped_step(wrap, device="cpu"):
    """Joins the job. The function that it returns takes a step, with a pause before backward()."""
    ranks.join()
    bps.init()
    recipe = training.Recipe()
    model, optimizer, _ = wrap(training.Model(recipe, seed=0).to(device), recipe)

    def step(pause=lambda: None):
        loss = model(training.batch(0, 0, 0)[0].to(device), False).mean()
        pause()
        loss.backward()
        optimizer.step()

    for _ in range(3):
        step()
    return step


def lose_a_rank(wrap, victim, number, device="cpu"):
    with pytest.raises(RuntimeError, match=f"worker {victim} ") as caught:
        step = wrapped_step(wrap, device)
        if dist.get_rank() == victim:
            step(lambda: os.kill(os.getpid(), number))
        step()
        step()  # CrossBarrier waits only now
    if wrap is not training.cross_barrier:
        assert any(entry.name == "backward" for entry in caught.traceback)
    with pytest.raises(gradsum.Error, match=f"worker {victim} "):
        dist.barrier()


@pytest.mark.parametrize(
    ("wrap", "victim", "number", "machines"),
    [
        *((wrap, 2, signal.SIGKILL, (0, 1, 2)) for wrap in WRAPPERS),
        (training.stock_ddp, 0, signal.SIGKILL, (0, 1, 2)),
        (training.stock_ddp, 1, signal.SIGKILL, (0, 0, 0)),
        (training.stock_ddp, 1, signal.SIGSTOP, (0, 1, 2)),
    ],
)
def test_a_lost_rank_raises_on_all_the_others(wrap, victim, number, machines):
    options = {"machines": machines, "abandon": [victim], "GRADSUM_TIMEOUT": 5}
    ends = ranks.run(lose_a_rank, wrap, victim, number, **options)
    ranks.all_well(ends[:victim] + ends[victim + 1 :])


def wait_too_long():
    rank, _ = ranks.join()
    if rank == 0:
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
        with pytest.raises(gradsum.Error, match="timed out after 0.2 s"):
            work.wait(timedelta(seconds=0.2))
        assert not work.is_completed()
    dist.barrier(dist.new_group())
    if rank == 1:
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    assert work.wait() and tensor.item() == 2

    impatient = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        future = dist.all_reduce(tensor, group=impatient, async_op=True).get_future()
        with pytest.raises(RuntimeError, match="gave up after 2 s .* collective 1"):
            future.wait()
    with pytest.raises(gradsum.Error, match="gave up after 2 s"):
        dist.barrier()


def test_a_wait_times_out_alone_and_a_group_with_its_job():
    ranks.succeed(wait_too_long)


def disagree():
    rank, _ = ranks.join()
    dist.all_reduce(torch.ones(1000 - 2 * rank))


def take_an_extra_step():
    rank, _ = ranks.join()
    groups = [dist.new_group(), dist.new_group()]
    if rank == 0:
        dist.barrier(groups[0])
    dist.destroy_process_group()


def raise_on_rank_1(cleans_up):
    rank, _ = ranks.join()
    try:
        if rank == 1:
            raise KeyError("no such batch")
        dist.barrier()
    finally:
        if cleans_up:
            dist.destroy_process_group()


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (disagree, [], ["f32[1000]", "f32[998]"]),
        (take_an_extra_step, [], ['in the group "1"', "after 0 collectives"]),
        (raise_on_rank_1, [False], ["KeyError: 'no such batch'"]),
        (raise_on_rank_1, [True], ["KeyError: 'no such batch'"]),
    ],
)
def test_every_rank_fails_with_the_cause(function, arguments, words):
    ends = ranks.run(function, *arguments)
    for end in ends:
        assert end.status == 1 and all(word in end.log for word in words), ranks.logs(ends)


def press_ctrl_c_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()


def be_interrupted_while_joining():
    store = dist.HashStore()
    for call in bps.init, lambda: dist.init_process_group("gradsum", None, None, 2, 0, store):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c_soon()
            call()


def test_ctrl_c_ends_a_wait_for_the_job():
    with contextlib.ExitStack() as cleanup:
        variables = make_job(cleanup, workers=2, DMLC_WORKER_ID=0).variables
        ranks.all_well(ranks.run_each(be_interrupted_while_joining, [], [variables]))


def be_interrupted(wrap, where, device="cpu"):
    step = wrapped_step(wrap, device)
    if dist.get_rank() == 1:
        time.sleep(10 * ranks.PATIENCE)
    if where == "backward":
        step(press_ctrl_c_soon)
    press_ctrl_c_soon()
    if where == "barrier":
        dist.barrier()
    bps.shutdown()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("wrap", "where"),
    [
        (training.stock_ddp, "backward"),
        (training.distributed_optimizer, "backward"),
        (training.stock_ddp, "barrier"),
        (training.stock_ddp, "wait_until_left"),
    ],
)
def test_ctrl_c_ends_a_wait_for_another_rank(wrap, where):
    end, _ = ranks.run(be_interrupted, wrap, where, abandon=[1])
    assert end.status == 1 and "KeyboardInterrupt" in end.log and f"in {where}" in end.log, end.log


def be_interrupted_on_another_thread():
    """As on a GPU, where backward() ends on a thread that runs no signal handlers."""
    step = wrapped_step(training.stock_ddp)
    if dist.get_rank() == 1:
        time.sleep(10 * ranks.PATIENCE)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _interrupts.listen()
    stepping = ThreadPoolExecutor().submit(step)
    while not stepping.done():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.2)
    stepping.result()


def test_ctrl_c_reaches_a_backward_pass_on_another_thread():
    end, _ = ranks.run(be_interrupted_on_another_thread, abandon=[1])
    assert end.status == 1 and "KeyboardInterrupt" in end.log and "in backward" in end.log, end.log
