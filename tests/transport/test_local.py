"""Shared memory, the allocator, gradsum doctor and RDMA's refusal, all of which need no device."""

import os
import re
from pathlib import Path

import pytest

from launch.launchers import run

without_device = pytest.mark.skipif(
    any(Path("/sys/class/infiniband").glob("*")), reason="this host has an RDMA device"
)


def start_colocated(job, *words, **variables):
    """Each of two machines has a server on its link."""
    job.start_scheduler()
    for machine in range(2):
        link = {"GRADSUM_LINK": f"link {machine}"} | variables
        job.start(f"server {machine}", "server", **link)
        job.start(f"worker {machine}", "worker", *words, DMLC_WORKER_ID=machine, **link)
    return job


def routes(output):
    return re.findall(r"link +worker (\d+) .* to (\w+) .* over (.*): \S+ Gbit/s", output)


@pytest.mark.parametrize(("ipc", "local"), [(1, "shared memory"), (0, "TCP")])
def test_only_a_machines_own_server_is_reached_through_shared_memory(new_job, ipc, local):
    doctor = ("gradsum", "doctor", "--bytes", "1M")
    ends = start_colocated(new_job(2, 2, 2), *doctor, BYTEPS_ENABLE_IPC=ipc).finish()
    assert [end.returncode for end in ends.values()] == [0] * 5
    found = routes("".join(end.stdout for end in ends.values()))
    ways = [("server", local), ("server", "TCP"), ("worker", "TCP")]
    assert sorted(found) == sorted((rank, *way) for rank in "0123" for way in ways)


@pytest.mark.sanitize
def test_collectives_are_right_through_shared_memory(new_job):
    job = new_job(2, 2, 2, GRADSUM_WINDOW_BYTES="64K")
    start_colocated(job, "scenario", "collectives", "20011").succeeds()


@pytest.mark.sanitize
def test_allocated_memory_is_summed_and_kept_from_children(new_job):
    new_job(2, 1).start_all("memory").succeeds()


@without_device
def test_rdma_without_a_device_fails_and_never_falls_back(new_job):
    job = new_job(2, 1, DMLC_ENABLE_RDMA=1).start_all("named")
    job.fails_with("has DMLC_ENABLE_RDMA set, but .*install")


@without_device
@pytest.mark.parametrize(("wanted", "verdict"), [(0, "note"), (1, "PROBLEM")])
def test_doctor_minds_a_missing_device_only_if_rdma_is_wanted(wanted, verdict):
    done = run("gradsum", "doctor", DMLC_ENABLE_RDMA=wanted)
    assert done.returncode == wanted
    assert re.search(rf"{verdict} .* for RDMA, it .*install", done.stdout)


def test_doctor_gives_the_remedy_for_low_limits():
    job = {"DMLC_NUM_WORKER": 64, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": 9000}
    limits = ("prlimit", "--nofile=100", "--memlock=65536")
    if os.geteuid() == 0:  # whose capability lifts the second limit
        limits += ("setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock")
    done = run(*limits, "gradsum", "doctor", "--host-only", **job)
    assert done.returncode == 1
    assert re.search(r"PROBLEM .* limited to 100, .* 256; raise `ulimit -n`", done.stdout)
    assert re.search(r"limited to 64 KiB.* `ulimit -l unlimited`", done.stdout)


def test_doctor_measures_an_emulated_link_at_its_rate(netlab):
    job = netlab(hosts=4, rate="100mbit").start_job(["gradsum", "doctor", "--bytes", "4M"], 2, 1)
    job.finish(timeout=120)
    output = "".join(each.output for each in job.workers)
    assert output.count("its link is nominally 10 Gbit/s, over TCP") == 2, "as every veth says"
    assert (
        len(re.findall(r"worker \d .* uses TCP, and the shares count on \S+ Gbit/s", output)) == 2
    )
    rates = re.findall(r"over TCP: (\S+) Gbit/s", output)
    assert len(rates) == 4 and all(0 < float(rate) < 0.12 for rate in rates)
