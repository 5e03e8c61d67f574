"""A job outlives its servers, and takes on new ones, with every result still right."""

import collections
import contextlib
import functools
import os
import re
import signal
import time
from pathlib import Path

import pytest

from cluster.jobs import HOST, Running, read_until
from launch.launchers import started, wait_until
from rigs.lab import SECRET


@pytest.fixture
def new_job(new_job):
    return functools.partial(new_job, GRADSUM_SECRET=SECRET)


@pytest.mark.threads
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("workers", "servers", "procs", "lanes"), [(3, 2, 1, 1), (2, 2, 2, 2), (1, 1, 1, 1)]
)
def test_job_outlives_every_killed_server(new_job, tmp_path, workers, servers, procs, lanes):
    # With this timeout, only a closed connection can be noticed in time.
    job = new_job(workers, servers, procs, GRADSUM_TIMEOUT=600, GRADSUM_LANES=lanes)
    running = Running(job, tmp_path)
    for i in range(servers):
        running.signal(f"server {i}", signal.SIGKILL)
        assert re.search(rf"as server \d {HOST} was lost: .* connection close", running.pause())
    assert "going on with 0 servers" in running.finish()["scheduler"].stderr


def test_job_that_is_suspended_during_a_pause_goes_on(new_job, tmp_path):
    running = Running(new_job(2, 1, GRADSUM_TIMEOUT=3), tmp_path)
    nodes = running.job.nodes
    os.killpg(nodes["worker 1"].pid, signal.SIGSTOP)  # so that worker 0 cannot finish connecting
    running.signal("server 0", signal.SIGKILL)
    read_until(nodes["scheduler"].stderr, "going on with")
    time.sleep(0.2)
    for node in nodes.values():
        os.killpg(node.pid, signal.SIGSTOP)
    time.sleep(5)
    for node in nodes.values():
        os.killpg(node.pid, signal.SIGCONT)
    running.pause()
    running.finish()


@pytest.mark.threads
@pytest.mark.sanitize
def test_server_joins_and_leaves_in_order(new_job, tmp_path):
    running = Running(new_job(3, 0, GRADSUM_TIMEOUT=600), tmp_path)
    for i in range(2):
        running.job.start(f"server {i}", "server")
        assert re.search(rf"as server {i} {HOST} has joined", running.pause())
    server = running.signal("server 0", signal.SIGTERM)
    assert re.search(rf"as server 0 {HOST} was told to stop", running.pause())
    assert server.finish().returncode == 0
    running.finish()


def test_more_servers_than_were_awaited_may_come_before_the_workers(new_job):
    job = new_job(2, 1)
    scheduler = job.start_scheduler(BYTEPS_LOG_LEVEL="info")
    for i in range(3):
        job.start(f"server {i}", "server")
    read_until(scheduler.stderr, "joined from", 3)
    for machine in range(2):
        job.start_worker(machine, "rank-order")
    job.succeeds()


@pytest.mark.threads
def test_machine_outlives_the_server_that_shared_its_memory(new_job, tmp_path):
    running = Running(new_job(1, 1, 2, GRADSUM_TIMEOUT=600), tmp_path)
    assert "gradsum-ring" in Path(f"/proc/{running.ranks[0]}/maps").read_text()
    running.signal("server 0", signal.SIGKILL)
    running.pause()
    running.finish()


def test_unfit_newcomer_fails_alone(new_job, tmp_path):
    running = Running(new_job(2, 1), tmp_path)
    running.job.start("newcomer", "server", DMLC_NUM_WORKER=5)
    words = "has DMLC_NUM_WORKER=5, but the scheduler has 2"
    end = running.job.nodes.pop("newcomer").finish()
    assert end.returncode == 1 and words in end.stderr, end.stderr
    running.finish()


def count_open_files(pid):
    """Each event loop may keep one pipe, which it opens for its first large result."""
    kinds = collections.Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kinds[re.sub(r":\[\d+]", "", os.readlink(link))] += 1
    logs, loops = 2, kinds["anon_inode:[eventpoll]"]
    return kinds.total() - min(kinds["pipe"], logs + 2 * loops)


def open_files(running):
    return [count_open_files(pid) for pid in running.ranks.values()]


@pytest.mark.threads
@pytest.mark.sanitize
def test_churn_leaves_sums_right_and_no_descriptor_open(new_job, tmp_path):
    running = Running(new_job(3, 0, 2, GRADSUM_TIMEOUT=10), tmp_path)
    before = open_files(running)
    running.churn(seed=1, changes=40)
    wait_until(lambda: open_files(running) == before)
    assert running.finish()["scheduler"].stderr.count("going on with") > 10


def test_gradsum_run_outlives_a_server(tmp_path):
    words = ["--workers", "2", "--servers", "1", "--", "scenario", "until", str(tmp_path / "stop")]
    with started("gradsum", "run", *words) as job:
        read_until(job.stdout, "running as", 2)
        [server] = [pid for pid, name in job.processes().items() if name == "gradsum-server"]
        os.kill(server, signal.SIGKILL)
        read_until(job.stderr, "paused for")
        (tmp_path / "stop").touch()
        assert job.finish().returncode == 0
