"""Each role is killed, stopped or cut off in each phase of a job, on hosts of their own."""

import itertools
import os
import re
import signal

import pytest

from launch.launchers import wait_until
from rigs.lab import wait_for

IN_CI = [
    ("server", "kill", "mid-step"),
    ("worker", "kill", "shutdown"),
    ("scheduler", "kill", "shutdown"),
]
CASES = [
    pytest.param(*case, marks=[] if case in IN_CI else [pytest.mark.slow])
    for case in itertools.product(
        ["worker", "server", "scheduler"],
        ["kill", "stop", "cut"],
        ["start-up", "mid-step", "shutdown"],
    )
]


def bring_to(phase, lab, stop_file):
    """At start-up a third worker is awaited. At shutdown all but rank 0 are in gradsum_finalize."""
    scenario = "linger" if phase == "shutdown" else "until"
    variables = {"GRADSUM_TIMEOUT": 3, "GRADSUM_SECRET": "the secret of this test"}
    if phase == "start-up":
        variables |= {"DMLC_NUM_WORKER": 3, "BYTEPS_LOG_LEVEL": "info"}
    words = [f"echo $$; exec scenario {scenario} {stop_file}"]
    job = lab.start_job(words, workers=2, servers=1, variables=variables)
    if phase == "start-up":
        wait_until(lambda: job.scheduler.errors.count("joined from") == 3)
    else:
        wait_until(lambda: all("running" in worker.output for worker in job.workers))
    return job


@pytest.mark.parametrize(("role", "harm", "phase"), CASES)
def test_job_outlives_the_loss_or_every_survivor_names_it(netlab, tmp_path, role, harm, phase):
    lab, stop_file = netlab(hosts=4, rate="1gbit"), tmp_path / "stop"
    job = bring_to(phase, lab, stop_file)
    victim = {"worker": job.workers[1], "server": job.servers[0], "scheduler": job.scheduler}[role]
    survivors = [node for node in job.nodes if node is not victim]
    if harm == "cut":
        lab.netlab("cut", victim.host)
    else:
        pid = int(victim.output.split()[0]) if role == "worker" else victim.process.pid
        os.kill(pid, signal.SIGKILL if harm == "kill" else signal.SIGSTOP)

    is_outlived = role != "worker" and phase != "start-up"
    if not is_outlived:
        wait_until(lambda: any(node.process.poll() is not None for node in survivors), seconds=20)
    elif role == "scheduler":
        wait_until(lambda: "has taken over" in job.workers[0].errors, seconds=30)
    stop_file.touch()
    statuses = wait_for(survivors, timeout=30)
    logs = [node.errors for node in survivors]
    assert statuses == [0 if is_outlived else 1] * 3, logs
    if not is_outlived:
        name = r"the scheduler at \S+" if role == "scheduler" else rf"\(host host{victim.host}\)"
        assert all(re.search(f"{name} (was lost|cannot join)", log) for log in logs), logs
    if harm == "cut" and is_outlived:
        lab.netlab("heal", victim.host)  # it has kept trying, and now finds the job gone
    if harm == "cut":
        assert wait_for([victim], timeout=30) == [1], victim.errors
