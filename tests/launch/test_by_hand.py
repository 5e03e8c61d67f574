"""Jobs whose variables people have typed, or that a launcher gives without any other help."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from cluster.jobs import make_job, reserve_port
from launch.clusters.sightings import BENCH, bench_shape
from launch.launchers import run, started
from rigs.lab import finish


def shape_of_job(words, each_rank):
    with contextlib.ExitStack() as cleanup:
        ranks = [cleanup.enter_context(started(*words, **variables)) for variables in each_rank]
        ends = [rank.finish() for rank in ranks]
    assert all(end.returncode == 0 for end in ends), [end.stderr for end in ends]
    return bench_shape("".join(end.stdout for end in ends))


@pytest.mark.parametrize(("daemon", "procs"), [([], 1), (["gradsum-worker"], 2)])
def test_kubeflow_s_pods_are_one_job(daemon, procs):
    with contextlib.ExitStack() as cleanup:
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 23456}
        job |= {"DMLC_PS_ROOT_PORT": reserve_port(cleanup), "BYTEPS_LOCAL_SIZE": procs}
        shape = shape_of_job([*daemon, *BENCH], [job | {"RANK": rank} for rank in range(2)])
    assert shape == (2 * procs, procs)


@pytest.mark.threads
@pytest.mark.parametrize("hosting", ["1", "auto"])
def test_one_of_the_workers_hosts_the_scheduler(hosting):
    with contextlib.ExitStack() as cleanup:
        job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": reserve_port(cleanup)}
        job |= {"DMLC_NUM_WORKER": 2, "GRADSUM_HOST_SCHEDULER": hosting, "GRADSUM_JOB_NAME": "x"}
        assert shape_of_job(BENCH, [job | {"DMLC_WORKER_ID": i} for i in range(2)]) == (2, 1)


def test_local_ranks_may_have_different_parents():
    ranks = [{"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": rank} for rank in range(2)]
    assert shape_of_job(["sh", "-c", '"$@"; exit', "sh", *BENCH], ranks) == (2, 2)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_daemon_inside_another_becomes_the_command(workers):
    ended = run("gradsum", "run", "--workers", str(workers), "--procs", "2", "bpslaunch", *BENCH)
    assert ended.returncode == 0 and bench_shape(ended.stdout) == (2 * workers, 2)


def test_assignments_may_come_before_the_command():
    words = ["A=x y", "B_2=", "sh", "-c", 'echo "$A,${B_2-unset},$0"', "C=3"]
    assert run("bpslaunch", *words, DMLC_ROLE="worker").stdout == "x y,,C=3\n"


def test_variables_from_a_windows_file_start_a_job_and_reach_it_clean():
    with contextlib.ExitStack() as cleanup:
        job = make_job(cleanup, 2, 1, DMLC_ENABLE_RDMA=False, MASTER_ADDR="localhost")
        job.variables = {name: f" {value}\r" for name, value in job.variables.items()}
        for role in ("scheduler", "server"):
            job.start(role, role, DMLC_ROLE=f"{role}\r")
        line = 'test "$MASTER_ADDR" = localhost && scenario rank-order'
        for machine in range(2):
            job.start(f"worker {machine}", "worker", line, DMLC_WORKER_ID=f"{machine}\r")
        job.succeeds()


def test_no_message_has_a_control_character():
    for words in (["gradsum", "run", "--workers", "2\r\033"], ["gradsum-worker", "x\r\033", "y"]):
        errors = subprocess.run(words, capture_output=True, timeout=60).stderr
        assert b"??" in errors and b"\r" not in errors and b"\033" not in errors


def test_each_host_may_know_its_own_name_as_loopback(netlab):
    """As Debian and Ubuntu write /etc/hosts."""
    lab = netlab(hosts=2)
    for host in range(2):
        hosts = Path(f"/etc/netns/{lab.name}-{host}/hosts")
        hosts.write_text(hosts.read_text().replace(lab.address(host), "127.0.1.1"))
    job = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "BYTEPS_LOCAL_SIZE": 2}
    job |= {"DMLC_PS_ROOT_URI": "host0", "DMLC_PS_ROOT_PORT": 9000}
    nodes = [lab.start(role, 0, [f"gradsum-{role}"], job) for role in ("scheduler", "server")]
    nodes += [lab.start("worker", i, ["gradsum-worker", *BENCH], job) for i in range(2)]
    finish(nodes, timeout=60)
    assert bench_shape("".join(node.output for node in nodes)) == (4, 2)


@pytest.mark.parametrize("name", ["only-ipv6", "[fd00::1]", "late-ipv4"])
def test_the_scheduler_s_name_may_have_either_kind_of_address(netlab, name):
    lab = netlab(hosts=2)
    for host in range(2):
        address = ["ip", "address", "add", f"fd00::{host + 1}/64", "dev", "eth0", "nodad"]
        if subprocess.run(lab.command("exec", host, *address)).returncode != 0:
            pytest.skip("this kernel has no IPv6")

    def publish(line):
        for hosts in Path("/etc/netns").glob(f"{lab.name}-*/hosts"):
            with hosts.open("a") as file:
                file.write(line)

    publish("fd00::1 only-ipv6\n")
    job = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_URI": name, "DMLC_PS_ROOT_PORT": 9000}
    job |= {"GRADSUM_HOST_SCHEDULER": 1, "BYTEPS_LOG_LEVEL": "info"}
    nodes = [lab.start("worker", i, BENCH, job | {"DMLC_WORKER_ID": i}) for i in range(2)]
    with contextlib.suppress(subprocess.TimeoutExpired):
        nodes[1].process.wait(1)
    publish(f"{lab.address(0)} late-ipv4\n")
    finish(nodes, timeout=60)
    assert f"joined from {lab.address(1) if name == 'late-ipv4' else 'fd00::2'}" in nodes[0].errors
