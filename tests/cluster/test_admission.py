"""A job without a secret takes the nodes that it counts, and nobody else."""

import pytest

from cluster.jobs import read_until
from launch.launchers import PATIENCE, run
from rigs.lab import finish, wait_for, wait_until


@pytest.fixture
def running(netlab, tmp_path):
    """Two workers and a server, with the scheduler on host 3. Host 4 is a stranger's."""
    lab, stop = netlab(hosts=5), tmp_path / "stop"
    job = lab.start_job(["scenario", "until", str(stop)], 2, 1, variables={"GRADSUM_SECRET": ""})
    wait_until(lambda: all("running as" in worker.output for worker in job.workers), *job.nodes)
    yield lab, job
    stop.touch()
    finish(job.workers, PATIENCE)


def test_a_stray_server_gets_no_tensor_bytes_even_in_a_lost_one_s_place(running):
    lab, job = running
    for _ in range(2):
        stray = lab.start("a stray server", 4, ["gradsum-server"], job.variables)
        assert wait_for([stray], PATIENCE) == [1]
        assert "is beyond this job's DMLC_NUM_SERVER=1" in stray.errors
        job.servers[0].process.kill()
        wait_until(lambda: "going on with 0 servers" in job.scheduler.errors, job.scheduler)
    assert "has joined" not in job.scheduler.errors
    # Greetings, refusals and broadcasts alone. One of the scenario's tensors is larger.
    assert int(lab.netlab("bytes", 4).split()[1]) < 16 << 10


def test_status_is_shown_only_on_the_scheduler_s_host(running):
    lab, job = running
    words = ["gradsum", "status", "--interval", "0.1"]
    near, far = (lab.start("status", host, words, job.variables) for host in (3, 4))
    assert wait_for([near, far], PATIENCE) == [0, 1]
    assert "host0" in near.output and far.output == ""
    assert "shows its status only on the scheduler's host" in far.errors


@pytest.mark.sanitize
def test_strays_neither_join_nor_end_a_job_that_is_assembling(new_job):
    job = new_job(2, 1, GRADSUM_JOB_NAME="ours", BYTEPS_LOG_LEVEL="info")
    scheduler = job.start_scheduler()
    job.start_servers()
    read_until(scheduler.stderr, "joined from")
    strays = [
        (["gradsum-server"], {}, "is beyond this job's"),
        (["gradsum-server"], {"DMLC_NUM_SERVER": 3}, "is beyond this job's"),
        (["scenario", "named"], {"GRADSUM_JOB_NAME": "theirs"}, "is of another job"),
        (["scenario", "named"], {"GRADSUM_JOB_NAME": "", "GRADSUM_LANES": "x"}, "GRADSUM_LANES"),
    ]
    for words, variables, message in strays:
        end = run(*words, **job.variables | variables)
        assert end.returncode != 0 and message in end.stderr
    for machine in range(2):
        job.start_worker(machine, "rank-order")
    job.succeeds()
