"""How a process ends decides how its job does, although Python never learns the status."""

import contextlib
import multiprocessing.util
import re
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import gradsum.torch
from cluster.jobs import logs, make_job, reserve_port
from launch.launchers import run
from python import ranks


def start_job(cleanup, script, tmp_path, **variables):
    (file := tmp_path / "script.py").write_text(script)
    job = make_job(cleanup, workers=2, servers=1, FOLDER=tmp_path, **variables)
    job.start_scheduler()
    job.start_servers()
    for i in range(2):
        job.start(f"worker {i}", "worker", sys.executable, str(file), DMLC_WORKER_ID=i)
    return job


# Without PyTorch, whose import takes seconds. Rank 0 ends only when it is told to.
PLAIN_SCRIPT = """
import atexit, contextlib, multiprocessing, os, sys, time
from gradsum import _lifetime

def main():
    joined = _lifetime.join({})
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    if joined.rank == 1:
        exec(os.environ["END"])
    while not os.path.exists(os.environ["FOLDER"] + "/go"):
        time.sleep(0.01)

if __name__ == "__main__" and os.environ["START"] == "script":
    main()
elif __name__ == "__main__":
    child = multiprocessing.get_context(os.environ["START"]).Process(target=main)
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""
STARTS = ["script", "fork", "spawn"]
STATUS_3 = r"status 3|SystemExit\(3\)"


@pytest.mark.parametrize(
    ("start", "end"), [("script", "sys.exit(0)"), *((start, "pass") for start in STARTS)]
)
def test_a_process_that_succeeds_ends_every_role_well(end, start, tmp_path):
    (tmp_path / "go").touch()
    with contextlib.ExitStack() as cleanup:
        ends = start_job(cleanup, PLAIN_SCRIPT, tmp_path, END=end, START=start).finish()
    assert all((end.returncode, end.stderr) == (0, "") for end in ends.values()), logs(ends)


@pytest.mark.parametrize(
    ("start", "end", "status", "cause"),
    [
        *((start, "raise KeyError('x')", 1, "KeyError: 'x'|status 1") for start in STARTS),
        *((start, "sys.exit(3)", 3, STATUS_3) for start in STARTS),
        ("script", "raise SystemExit(3)", 3, STATUS_3),
        ("script", "atexit.register(_lifetime.leave, joined); exit(3)", 3, STATUS_3),
        ("script", "_lifetime.leave(joined); sys.exit(3)", 3, "lost"),
        ("script", "os._exit(3)", 3, "lost"),
    ],
)
def test_a_process_that_fails_waits_for_nobody_and_fails_every_role(
    end, status, cause, start, tmp_path
):
    with contextlib.ExitStack() as cleanup:
        job = start_job(cleanup, PLAIN_SCRIPT, tmp_path, END=end, START=start)
        failed = job.nodes.pop("worker 1").finish()
        assert failed.returncode == status, failed.stderr
        job.nodes["scheduler"].wait(ranks.PATIENCE)
        (tmp_path / "go").touch()
        job.fails_with(f"worker 1 .*({cause})")


# Both ranks end with a future unfinished, whose tensor only the library still knows of.
TORCH_SCRIPT = """
import os, time, torch, torch.distributed as dist, gradsum.torch as bps
dist.init_process_group("gloo")
group, rank = dist.new_group(backend="gradsum"), dist.get_rank()
if os.fork() == 0:
    raise SystemExit  # through the exit handlers, in a child
os.wait()
unflushed = open(f"{os.environ['FOLDER']}/{rank}", "w")
unflushed.write("kept")
if rank == 0:
    exec(os.environ["WAIT"])
future = dist.all_reduce(torch.ones(1 << 20), group=group, async_op=True).get_future()
future.then(lambda done: print(done.value()[0][-1].item()))
if rank == 1:
    exec(os.environ["END"])
"""


def start_torch_job(cleanup, tmp_path, **variables):
    store = {"MASTER_PORT": reserve_port(cleanup), "GLOO_SOCKET_IFNAME": "lo"}
    return start_job(cleanup, TORCH_SCRIPT, tmp_path, **store, **variables)


def test_a_script_that_returns_finishes_what_it_has_started(tmp_path):
    with contextlib.ExitStack() as cleanup:
        ends = start_torch_job(cleanup, tmp_path, WAIT="time.sleep(0.3)", END="pass").finish()
    assert all(end.returncode == 0 for end in ends.values()), logs(ends)
    assert [ends[f"worker {i}"].stdout.splitlines()[-1] for i in range(2)] == ["2.0"] * 2


@pytest.mark.parametrize(
    ("end", "status", "cause"),
    [
        ("raise KeyError('no batch')", 1, "KeyError: 'no batch'"),
        # Gloo's sockets close before the status is known, so either may be heard first.
        pytest.param(
            "raise SystemExit(3)", 3, "it exited with status 3|gloo", marks=pytest.mark.slow
        ),
    ],
)
def test_a_script_fails_its_job_while_another_rank_waits_in_gloo(end, status, cause, tmp_path):
    with contextlib.ExitStack() as cleanup:
        job = start_torch_job(cleanup, tmp_path, WAIT="dist.barrier()", END=end)
        failed = job.nodes.pop("worker 1").finish()
        assert failed.returncode == status, failed.stderr
        job.fails_with(cause, but=["worker 0"])
        assert job.nodes["worker 0"].finish().returncode == 1
    assert [(tmp_path / name).read_text() for name in "01"] == ["kept"] * 2


def submit_different_names_and_leave():
    gradsum.torch.init()
    gradsum.torch.allreduce_async(torch.ones(3), name=f"name {gradsum.torch.rank()}")
    gradsum.torch.shutdown()


def start_strided_sums_that_differ():
    rank, _ = ranks.join()
    dist.all_reduce(torch.ones(4 + rank, 2)[:, 0], async_op=True)
    dist.group.WORLD.library_group.tasks.wait_until_empty()


@pytest.mark.parametrize(
    ("script", "cause"),
    [(submit_different_names_and_leave, "gave up"), (start_strided_sums_that_differ, "disagree")],
)
def test_a_failure_that_nobody_waited_for_still_fails_every_process(script, cause):
    ends = ranks.run(script, GRADSUM_STALL_TIMEOUT=1)
    assert all(end.status == 1 and cause in end.log for end in ends), ranks.logs(ends)


def fail_as_python_3_13_does():
    """It runs a child's finalizers only once multiprocessing has dealt with the exception."""
    finalize, shut_down = multiprocessing.util._exit_function, threading._shutdown
    multiprocessing.util._exit_function = lambda: None
    threading._shutdown = lambda: (shut_down(), finalize())
    ranks.join()
    if dist.get_rank() == 1:
        raise KeyError("no such batch")


def test_a_child_whose_exception_is_gone_still_fails_the_job():
    other, raiser = ends = ranks.run(fail_as_python_3_13_does)
    assert (other.status, raiser.status) == (1, 1), ranks.logs(ends)
    assert re.search(r"worker 1 .* ended the job: it exited with status 1", other.log)


UNCHANGED_SCRIPT = """
import os, sys, torch
def hooks():
    tools = [sys.monitoring.get_tool(i) for i in range(6)] if sys.version_info >= (3, 12) else []
    return sys.exit, exit, quit, os._exit, sys.excepthook, tools
before = hooks()
import gradsum.torch as bps
bps.init()
assert hooks() == before
"""


def test_importing_and_joining_leave_pythons_ways_out_alone():
    end = run(sys.executable, "-c", UNCHANGED_SCRIPT)
    assert end.returncode == 0, end.stderr
