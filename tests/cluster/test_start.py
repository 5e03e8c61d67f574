"""Assembling a job, and what happens when it cannot be assembled."""

import itertools
import os
import re
import signal
import socket
import subprocess
import time

import pytest

from cluster.jobs import read_until
from launch.launchers import run


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["scheduler", "server", "worker"])), ids="-".join
)
def test_roles_start_in_any_order(new_job, order):
    job = new_job(workers=2, servers=2, procs=2)
    for role in order:
        if role == "worker":
            job.start_worker(1, "rank-order")
            job.start_worker(0, "rank-order")
        else:
            job.start_scheduler() if role == "scheduler" else job.start_servers()
        time.sleep(0.3)
    job.succeeds()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("workers", "servers", "procs"), [(2, 0, 2), (1, 1, 1), (1, 2, 2), (1, 0, 2)]
)
def test_jobs_without_servers_or_with_one_machine_run(new_job, workers, servers, procs):
    new_job(workers, servers, procs).start_all("rank-order").succeeds()


def test_colocated_servers_take_their_machines_shares(netlab):
    lab = netlab(hosts=2)
    common = {
        "DMLC_NUM_WORKER": 2,
        "DMLC_NUM_SERVER": 2,
        "DMLC_PS_ROOT_URI": "host0",
        "DMLC_PS_ROOT_PORT": 9000,
        "BYTEPS_LOCAL_SIZE": 2,
        "BYTEPS_LOG_LEVEL": "info",
    }
    words = ["bpslaunch", "scenario", "rank-order"]
    nodes = [
        lab.start(role, host, words, common | {"DMLC_ROLE": role, "DMLC_WORKER_ID": host})
        for role, host in [
            ("scheduler", 0),
            ("server", 0),
            ("server", 1),
            ("worker", 0),
            ("worker", 1),
        ]
    ]
    assert [node.process.wait(60) for node in nodes] == [0] * 5, [node.errors for node in nodes]
    assert nodes[0].errors.count("the servers sum 100.0% of each tensor") == 1


def test_machines_without_ids_are_given_some(new_job):
    job = new_job(workers=3, servers=1, procs=2)
    job.start_scheduler()
    job.start_servers()
    for machine in range(3):
        job.start_worker(machine, "rank-order", DMLC_WORKER_ID="")
    job.succeeds()


def test_two_jobs_on_one_host_do_not_meet(new_job):
    shapes = [(2, 1, 2), (2, 1, 2), (1, 0, 2), (1, 0, 2)]
    for job in [new_job(*shape).start_all("rank-order") for shape in shapes]:
        job.succeeds()


def test_missing_nodes_are_listed_by_every_node(new_job):
    job = new_job(workers=4, servers=2, GRADSUM_JOIN_TIMEOUT=4)
    job.start_scheduler()
    job.start("server", "server")
    job.start_worker(0, "rank-order")
    job.start_worker(2, "rank-order")
    job.fails_with(r"waiting for workers 1, 3 \(of 4\) and 1 server \(of 2\); is DMLC_NUM_WORKER")


@pytest.mark.sanitize
def test_missing_scheduler_is_named(new_job):
    job = new_job(workers=2, servers=1, GRADSUM_JOIN_TIMEOUT=0.5)
    job.start_servers()
    job.start_worker(0, "rank-order")
    job.fails_with(rf"waiting for the scheduler at 127.0.0.1:{job.variables['DMLC_PS_ROOT_PORT']}")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DMLC_NUM_WORKER": 3}, "has DMLC_NUM_WORKER=3, but the scheduler has 2"),
        ({"DMLC_NUM_SERVER": 0}, "has DMLC_NUM_SERVER=0, but the scheduler has 1"),
        ({"BYTEPS_LOCAL_SIZE": 2}, r"has BYTEPS_LOCAL_SIZE=2, but worker 0 \(.*\) has 1"),
        ({"DMLC_WORKER_ID": 0}, "both have DMLC_WORKER_ID=0"),
        ({"DMLC_WORKER_ID": ""}, "set it on all machines or on none"),
        ({"BYTEPS_PARTITION_BYTES": "2M"}, "PARTITION_BYTES=2097152, but another node has 1048576"),
        ({"DMLC_INTERFACE": "absent0"}, "worker 1 .* bad DMLC_INTERFACE: no interface 'absent0'"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_conflicting_settings_are_named_by_every_node(new_job, variables, cause):
    job = new_job(workers=2, servers=1, BYTEPS_LOG_LEVEL="info", BYTEPS_PARTITION_BYTES="1M")
    scheduler = job.start_scheduler()
    job.start_servers()
    job.start_worker(0, "rank-order")
    read_until(scheduler.stderr, "joined", times=2)
    job.start_worker(1, "rank-order", **variables)
    job.fails_with(cause)


def test_a_node_that_cannot_listen_is_never_offered_to_the_others(new_job):
    job = new_job(workers=2, BYTEPS_LOG_LEVEL="info")
    scheduler = job.start_scheduler()
    job.start_worker(0, "rank-order")
    read_until(scheduler.stderr, "joined")
    job.start_worker(1, "rank-order", DMLC_INTERFACE="absent0")
    log = job.finish()["scheduler"].stderr
    assert "no interface 'absent0'" in log and "joined" not in log


@pytest.mark.parametrize(
    ("role", "words", "variables", "cause"),
    [
        ("worker", ["scenario", "named"], {"GRADSUM_LANES": "x"}, "GRADSUM_LANES"),
        ("server", [], {"GRADSUM_TIMEOUT": "soon"}, "GRADSUM_TIMEOUT"),
        ("worker", ["exit 3"], {}, r"machine 1's local rank \d exited with status 3"),
    ],
    ids=["worker-setting", "server-setting", "early-exit"],
)
def test_node_that_fails_before_joining_is_named(new_job, role, words, variables, cause):
    job = new_job(workers=2, servers=1, procs=2, BYTEPS_LOG_LEVEL="info")
    scheduler = job.start_scheduler()
    job.start_worker(0, "rank-order")
    read_until(scheduler.stderr, "joined", times=2)
    job.start("culprit", role, *words, DMLC_WORKER_ID=1, **variables)
    job.fails_with(f"a {role} .* cannot join the job: ", cause, but=["culprit"])


def test_latecomer_is_turned_away_and_the_job_goes_on(new_job):
    job = new_job(workers=2, servers=1).start_all("endless")
    pids = job.running_ranks()
    extra = job.start("extra", "worker", "scenario", "endless", DMLC_WORKER_ID=1).finish()
    assert extra.returncode == 1 and "both have DMLC_WORKER_ID=1" in extra.stderr
    os.kill(pids[1], signal.SIGKILL)
    job.fails_with(r"worker 1 \(.*\) was lost", but=["extra", "worker 1"])


def test_busy_scheduler_port_is_named(new_job):
    job = new_job(workers=2)
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        job.start_scheduler(DMLC_PS_ROOT_PORT=port)
        job.fails_with(f"cannot listen at tcp://127.0.0.1:{port}: Address already in use")


def test_stopping_a_waiting_daemon_ends_the_job(new_job):
    job = new_job(workers=2, servers=1, BYTEPS_LOG_LEVEL="info")
    scheduler = job.start_scheduler()
    job.start_servers()
    job.start_worker(0, "rank-order")
    read_until(scheduler.stderr, "joined", times=2)
    job.nodes["server 0"].terminate()
    job.fails_with(r"a server \(.*\) was told to stop by SIGTERM")


def test_low_limit_on_open_files_is_explained():
    command = "ulimit -n 40; exec scenario rank-order"
    done = run("gradsum", "run", "--workers", "3", "--", "sh", "-c", command, GRADSUM_LANES=4)
    assert done.returncode == 1
    assert "open files but may have 40; raise `ulimit -n`" in done.stderr


def test_library_exports_only_its_own_names(build):
    table = subprocess.check_output(
        ["nm", "-D", "--defined-only", build / "worker/lib/libgradsum.so"]
    )
    names = [line.split()[-1] for line in table.decode().splitlines()]
    assert len(names) > 20 and all(name.lower().startswith("gradsum_") for name in names)


def test_worker_0_can_host_the_scheduler(new_job):
    job = new_job(2, servers=1, procs=2, GRADSUM_HOST_SCHEDULER=1)
    job.start_servers()
    for machine in (1, 0):
        job.start_worker(machine, "rank-order")
    job.succeeds()


def test_a_job_starts_with_a_few_connections_for_each_worker(new_job):
    job = new_job(workers := 24, 0)
    job.start_scheduler()
    for machine in range(workers):
        job.start(f"worker {machine}", "worker", "idle-worker", "60", DMLC_WORKER_ID=machine)
    for machine in range(workers):
        read_until(job.nodes[f"worker {machine}"].stdout, "idle")
    sockets = subprocess.check_output(["ss", "-Htnp", "state", "established"], text=True)
    ours = re.findall(r'"idle-worker",pid=(\d+)', sockets)
    assert len(set(ours)) == workers
    assert len(ours) <= 8 * workers  # two ends for each of three lanes, and the scheduler
