"""Ranks that die, stall, disagree, raise or are interrupted."""

import contextlib
import multiprocessing.util
import os
import re
import signal
import sys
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
from gradsum.torch import _backward
from launch.launchers import run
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

    impatient = dist.new_group(timeout=timedelta(seconds=6))
    if rank == 0:
        future = dist.all_reduce(tensor, group=impatient, async_op=True).get_future()
        with pytest.raises(RuntimeError, match="gave up after 6 s .* collective 1"):
            future.wait()
        with pytest.raises(gradsum.Error, match="gave up after 6 s"):
            dist.barrier(impatient)
    dist.barrier()


def test_waits_and_groups_time_out():
    waiter, latecomer = ends = ranks.run(wait_too_long)
    assert (waiter.status, latecomer.status) == (0, 1), ranks.logs(ends)
    assert "gave up after 6 s" in latecomer.log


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


def fail_as_python_3_13_does():
    """It runs a child's finalizers only once multiprocessing has dealt with the exception."""
    finalize, shut_down = multiprocessing.util._exit_function, threading._shutdown
    multiprocessing.util._exit_function = lambda: None
    threading._shutdown = lambda: (shut_down(), finalize())
    rank, _ = ranks.join()
    if rank == 1:
        raise KeyError("no such batch")


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (disagree, [], ["f32[1000]", "f32[998]"]),
        (take_an_extra_step, [], ["left the job after 0 collectives"]),
        (raise_on_rank_1, [False], ["KeyError: 'no such batch'"]),
        (raise_on_rank_1, [True], ["KeyError: 'no such batch'"]),
    ],
)
def test_every_rank_fails_with_the_cause(function, arguments, words):
    ends = ranks.run(function, *arguments)
    for end in ends:
        assert end.status == 1 and all(word in end.log for word in words), ranks.logs(ends)


def test_a_child_whose_exception_is_gone_still_fails_the_job():
    other, raiser = ends = ranks.run(fail_as_python_3_13_does)
    assert (other.status, raiser.status) == (1, 1), ranks.logs(ends)
    assert re.search(r"worker 1 .* ended the job: SystemExit\(1\)", other.log)


SCRIPT = """
import os, sys, torch, gradsum.torch as bps
bps.init()
if os.fork() == 0:
    raise SystemExit  # through atexit, in a child
os.wait()
assert bps.push_pull(torch.ones(1), average=False, name="x").item() == 2
unflushed = open(os.environ["NOTE"] + str(bps.rank()), "w")
unflushed.write("kept")
if bps.rank() == 1:
    exec(os.environ["END"])
"""


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ("pass", None),
        ("raise KeyError('no such batch')", "KeyError: 'no such batch'"),
        ("sys.exit('no such batch')", "no such batch"),
    ],
    ids=["returns", "raises", "exits"],
)
def test_a_scripts_end_is_every_roles_end(end, cause, tmp_path):
    with contextlib.ExitStack() as cleanup:
        job = make_job(cleanup, workers=2, servers=1, END=end, NOTE=tmp_path / "note")
        job.start_scheduler()
        job.start_servers()
        for i in range(2):
            job.start(f"worker {i}", "worker", sys.executable, "-c", SCRIPT, DMLC_WORKER_ID=i)
        if cause:
            job.fails_with(cause)
        else:
            assert all(node.returncode == 0 for node in job.finish().values())
    assert (tmp_path / "note1").read_text() == "kept"


EXITING_SCRIPT = """
import sys
from gradsum import _lifetime
_lifetime.watch_exits()

def main():
    job = _lifetime.join({})
    job.leave = lambda cause, leave=job.leave: (print(cause), leave(cause))
    try:
        sys.exit(2)
    except SystemExit:
        pass
    return %s

sys.exit(main())
"""


@pytest.mark.parametrize(
    ("last_words", "status", "cause"),
    [
        ("0", 0, "None"),
        ("3", 3, "SystemExit(3)"),
        ("exit('no data')", 1, "SystemExit('no data')"),
    ],
)
def test_only_an_uncaught_exit_with_a_failing_status_ends_the_job(last_words, status, cause):
    end = run(sys.executable, "-c", EXITING_SCRIPT % last_words)
    assert (end.returncode, end.stdout.strip()) == (status, cause), end.stderr


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 has no sys.monitoring")
@pytest.mark.parametrize(("status", "cause"), [(0, "None"), (3, "SystemExit(3)")])
def test_a_raised_system_exit_counts_as_a_call_of_exit(status, cause):
    script = (EXITING_SCRIPT % status).replace("sys.exit", "raise SystemExit")
    end = run(sys.executable, "-c", script)
    assert (end.returncode, end.stdout.strip(), end.stderr) == (status, cause, "")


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
    _backward._interrupts()
    stepping = ThreadPoolExecutor().submit(step)
    while not stepping.done():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.2)
    stepping.result()


def test_ctrl_c_reaches_a_backward_pass_on_another_thread():
    end, _ = ranks.run(be_interrupted_on_another_thread, abandon=[1])
    assert end.status == 1 and "KeyboardInterrupt" in end.log and "in backward" in end.log, end.log
