"""With GRADSUM_MIN_WORKERS a job outlives its workers, and takes replacements."""

import functools
import json
import os
import re
import signal
import time

import pytest

from cluster.elastic import Elastic
from cluster.jobs import HOST, logs, read_until
from launch.launchers import run
from rigs.lab import SECRET


@pytest.fixture
def new_job(new_job):
    # With this timeout, only a closed connection can be noticed in time.
    return functools.partial(
        new_job, GRADSUM_SECRET=SECRET, GRADSUM_MIN_WORKERS=2, GRADSUM_TIMEOUT=600
    )


@pytest.mark.threads
@pytest.mark.sanitize
@pytest.mark.parametrize(("servers", "procs", "lanes"), [(1, 1, 1), (0, 2, 2)])
def test_job_outlives_killed_workers_and_takes_replacements(
    new_job, tmp_path, servers, procs, lanes
):
    elastic = Elastic(new_job(3, servers, procs, GRADSUM_LANES=lanes), tmp_path)
    elastic.signal(0)
    elastic.runs_on(1, 2)
    elastic.start(0)
    elastic.runs_on(1, 2, 0)
    elastic.signal(2)
    elastic.runs_on(1, 0)
    log = elastic.finish()["scheduler"].stderr
    assert re.search(rf"worker \d {HOST} was lost: .*; going on with 2 worker machines", log)
    assert re.search(rf"worker {2 * procs} {HOST} has joined; going on with 3", log)


@pytest.mark.parametrize("share", ["cpu", "nccl"])
def test_gpus_and_their_communicators_follow_the_new_ranks(new_job, tmp_path, gpu_doubles, share):
    variables = {
        "GRADSUM_WORKER_SHARE": share,
        "GPU_DOUBLE_DEVICES": 2,
        "BYTEPS_PARTITION_BYTES": "256K",
    }
    elastic = Elastic(new_job(3, 1, 2, **variables), tmp_path, "cuda")
    elastic.signal(0)
    elastic.runs_on(1, 2)
    elastic.start(0)
    elastic.runs_on(1, 2, 0)
    elastic.finish()


def test_machine_that_is_told_to_leave_ends_well_and_status_shows_it(new_job, tmp_path):
    elastic = Elastic(new_job(3, 1, 2), tmp_path)
    end = elastic.signal(1, signal.SIGUSR1).finish()
    assert (end.returncode, end.stdout.count("left at step")) == (0, 2), end.stderr
    elastic.runs_on(0, 2)
    [change] = json.loads(run("gradsum", "status", "--json", **elastic.job.variables).stdout)[
        "changes"
    ]
    assert re.fullmatch(rf"worker 2 {HOST} has left", change["news"]) and change["pause_s"] > 0
    assert (
        "has left; the job paused for" in run("gradsum", "status", **elastic.job.variables).stdout
    )
    elastic.finish()


def test_new_worker_0_reports_only_the_latest_pause(new_job, tmp_path):
    elastic = Elastic(new_job(4), tmp_path)
    elastic.signal(3)
    elastic.runs_on(0, 1, 2)
    time.sleep(0.3)
    killed_at = time.monotonic()
    elastic.signal(0)
    log = read_until(elastic.job.nodes["worker 1"].stderr, "paused for")
    assert float(re.search(r"paused for (\S+) s", log)[1]) < time.monotonic() - killed_at + 0.01
    elastic.finish()


def test_stopped_worker_is_left_behind_and_learns_why(new_job, tmp_path):
    elastic = Elastic(new_job(3, GRADSUM_TIMEOUT=4), tmp_path)
    stopped = elastic.signal(0, signal.SIGSTOP)
    elastic.runs_on(1, 2)
    os.kill(elastic.pids[0][0], signal.SIGCONT)
    end = stopped.finish()
    assert end.returncode == 1
    assert re.search(rf"goes on without this machine, as worker 0 {HOST} was lost", end.stderr)
    elastic.finish()


def test_spare_worker_waits_for_a_place(new_job, tmp_path):
    elastic = Elastic(new_job(2, BYTEPS_LOG_LEVEL="info"), tmp_path)
    elastic.job.start("worker 2", "worker", *elastic.words, DMLC_WORKER_ID=1)
    read_until(elastic.job.nodes["scheduler"].stderr, "a worker (host")
    elastic.signal(0)
    elastic.runs_on(1, 2)
    elastic.finish()


def test_job_under_its_minimum_waits_and_goes_on_with_replacements(new_job, tmp_path):
    elastic = Elastic(new_job(2), tmp_path)
    elastic.signal(0)
    elastic.runs_on(1, doing="waiting")
    elastic.start(0)
    elastic.runs_on(1, 0)
    elastic.finish()


def test_job_under_its_minimum_fails_when_nobody_comes(new_job, tmp_path):
    job = new_job(2)
    job.start_scheduler(GRADSUM_JOIN_TIMEOUT=8)
    Elastic(job, tmp_path, has_daemon=False).signal(1)
    job.fails_with("has had 1 of its GRADSUM_MIN_WORKERS=2 worker machines for 8 s")


def test_replacement_needs_the_secret(new_job, tmp_path):
    elastic = Elastic(new_job(3, GRADSUM_SECRET=""), tmp_path)
    elastic.signal(2)
    elastic.runs_on(0, 1)
    end = elastic.start(2).finish()
    assert (
        end.returncode == 1
        and "replacements can join only a job that has GRADSUM_SECRET" in end.stderr
    )
    del elastic.job.nodes["worker 2"]
    elastic.finish()


def test_example_has_the_right_total_after_a_kill(new_job):
    job = new_job(3)
    job.start_scheduler()
    for machine in range(3):
        job.start(f"worker {machine}", "worker", "elastic-example", "200", DMLC_WORKER_ID=machine)
    read_until(job.nodes["worker 0"].stdout, "at step 0")
    os.killpg(job.nodes.pop("worker 0").pid, signal.SIGKILL)
    ends = job.finish()
    for name in ("worker 1", "worker 2"):
        assert ends[name].stdout.endswith(f"total {sum(range(200 * 64))}\n"), logs(ends)
