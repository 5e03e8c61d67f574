"""A job outlives its scheduler, and newcomers and observers still find it."""

import functools
import json
import os
import re
import signal
from pathlib import Path

import pytest

from cluster.elastic import Elastic
from cluster.jobs import HOST, Running, read_until
from launch.launchers import run
from rigs.lab import SECRET, wait_until


@pytest.fixture
def new_job(new_job):
    # With this timeout, only a closed connection can be noticed in time.
    return functools.partial(new_job, GRADSUM_SECRET=SECRET, GRADSUM_TIMEOUT=600)


def status_of(job, **variables):
    done = run("gradsum", "status", "--json", **job.variables | variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.threads
@pytest.mark.sanitize
@pytest.mark.parametrize(("procs", "secret"), [(1, ""), (2, SECRET)], ids=["open", "secret"])
def test_job_goes_on_without_its_scheduler_and_then_without_its_server(
    new_job, tmp_path, procs, secret
):
    running = Running(new_job(3, 1, procs, GRADSUM_SECRET=secret), tmp_path)
    running.signal("scheduler", signal.SIGKILL)
    assert re.search(
        rf"the scheduler at \S+ was lost: .*; worker 0 {HOST} has taken over", running.pause()
    )
    wait_until(lambda: status_of(running.job)["servers"] == 1)
    running.signal("server 0", signal.SIGKILL)
    wait_until(lambda: status_of(running.job)["servers"] == 0)
    running.finish()


def test_stopped_scheduler_is_replaced_and_ends_nothing_when_it_wakes(new_job, tmp_path):
    running = Running(new_job(2, 1, GRADSUM_TIMEOUT=4), tmp_path)
    scheduler = running.signal("scheduler", signal.SIGSTOP)
    assert "silent for 4 s" in running.pause()
    wait_until(lambda: status_of(running.job)["servers"] == 1)
    scheduler.send_signal(signal.SIGCONT)
    running.finish()


def test_loss_of_worker_0_with_the_scheduler_ends_a_job_that_is_not_elastic(new_job):
    job = new_job(3, 1, GRADSUM_HOST_SCHEDULER=1)
    job.start_servers()
    for machine in range(3):
        job.start_worker(machine, "endless")
    os.kill(job.running_ranks()[0], signal.SIGKILL)
    job.fails_with(r"worker 0 with the scheduler at \S+ was lost", but=["worker 0"])


@pytest.mark.threads
@pytest.mark.sanitize
def test_elastic_job_outlives_one_scheduler_after_another(new_job, tmp_path):
    elastic = Elastic(new_job(4, 1, GRADSUM_MIN_WORKERS=2), tmp_path)
    elastic.job.nodes.pop("scheduler").kill()
    elastic.signal(0)
    elastic.runs_on(1, 2, 3)
    elastic.start(0)
    elastic.runs_on(1, 2, 3, 0)
    assert elastic.signal(1, signal.SIGUSR1).finish().returncode == 0
    elastic.runs_on(2, 3, 0)
    elastic.signal(2)
    elastic.runs_on(3, 0)
    news = status_of(elastic.job)["changes"][-1]["news"]
    assert "has taken over" in news and "with the scheduler" not in news
    elastic.job.nodes.pop("server 0")  # which may have been between two schedulers
    elastic.finish()


def test_scheduler_that_is_started_again_sends_newcomers_on(new_job, tmp_path):
    elsewhere = {"XDG_RUNTIME_DIR": tmp_path}  # as on a host that knows nothing of the job
    elastic = Elastic(new_job(3, GRADSUM_MIN_WORKERS=2), tmp_path)
    elastic.job.nodes.pop("scheduler").kill()
    elastic.signal(2)
    elastic.runs_on(0, 1)
    elastic.start(2, **elsewhere)
    read_until(elastic.job.start_scheduler().stderr, "the job is running already")
    elastic.runs_on(0, 1, 2)
    assert status_of(elastic.job, **elsewhere)["machines"] == 3
    elastic.finish()


def test_replacement_for_the_worker_that_hosted_the_scheduler_finds_the_job(new_job, tmp_path):
    job = new_job(3, GRADSUM_MIN_WORKERS=2, GRADSUM_HOST_SCHEDULER=1)
    elastic = Elastic(job, tmp_path, has_daemon=False)
    elastic.signal(0)
    elastic.runs_on(1, 2)
    elastic.start(0)
    elastic.runs_on(1, 2, 0)
    elastic.finish()


@pytest.mark.slow
def test_only_the_larger_side_of_a_split_goes_on(netlab, tmp_path):
    lab, stop = netlab(hosts=4, rate="1gbit"), tmp_path / "stop"
    variables = {"GRADSUM_MIN_WORKERS": 1, "GRADSUM_TIMEOUT": 3}
    job = lab.start_job(["elastic-scenario", str(stop)], 3, variables=variables)
    wait_until(lambda: all("running" in worker.output for worker in job.workers), *job.nodes)
    for host in (0, 3):
        lab.netlab("cut", host)
    wait_until(lambda: "of 2 is running" in job.workers[1].output, *job.workers[1:], seconds=90)
    stop.touch()
    assert job.wait(timeout=90) == [1, 0, 0, 1]
    assert "only 1 of 3 worker machines are within reach" in job.workers[0].errors


@pytest.mark.slow
def test_deputy_follows_the_first_address_to_another_host(netlab, tmp_path):
    """As when worker 0's pod is lost with its node, and its replacement takes its name."""
    lab = netlab(hosts=4)
    variables = {"DMLC_PS_ROOT_URI": "host2", "GRADSUM_MIN_WORKERS": 1}
    job = lab.start_job(["elastic-scenario", str(tmp_path / "stop")], 2, variables=variables)
    wait_until(lambda: all("running" in worker.output for worker in job.workers), *job.nodes)

    def start_forwarder(host):
        node = lab.start("the scheduler", host, ["gradsum-scheduler"], job.variables)
        wait_until(lambda: "the job is running already" in node.errors, node, seconds=60)

    job.scheduler.process.kill()
    job.scheduler.process.wait()
    start_forwarder(2)
    lab.netlab("cut", 2)
    for host in range(lab.hosts):
        Path(f"/etc/netns/{lab.name}-{host}/hosts").write_text(f"{lab.address(3)} host2\n")
    start_forwarder(3)
