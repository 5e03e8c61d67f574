"""Groups inside one job, through gradsum.h."""

import re

import pytest

from cluster.jobs import HOST, Running
from cluster.test_sums import TINY

sanitize, threads = pytest.mark.sanitize, pytest.mark.threads


@pytest.mark.parametrize(
    ("workers", "servers", "procs", "sizes"),
    [
        (1, 0, 1, {}),
        (1, 0, 4, {}),
        (1, 1, 2, {}),
        pytest.param(4, 0, 1, TINY, marks=sanitize),
        pytest.param(2, 2, 3, {"GRADSUM_LANES": 2}, marks=sanitize),
        (3, 4, 2, {}),
    ],
)
def test_groups_of_every_shape_sum_in_any_order(new_job, workers, servers, procs, sizes):
    new_job(workers, servers, procs, **sizes).start_all("groups").succeeds()


def test_groups_reach_a_server_on_their_own_machine_through_shared_memory(new_job):
    job = new_job(3, 1, 2)
    job.start_scheduler()
    job.start_servers(GRADSUM_LINK="0")
    for machine in range(3):
        job.start_worker(machine, "groups", GRADSUM_LINK=machine)
    job.succeeds()


@pytest.mark.parametrize(("workers", "servers", "procs"), [(4, 2, 1), (2, 0, 2)])
def test_groups_add_no_thread_and_give_their_memory_back(new_job, workers, servers, procs):
    ends = new_job(workers, servers, procs).start_all("group-costs").succeeds()
    output = "".join(end.stdout for end in ends.values())
    costs = re.findall(r"(-?\d+) threads, (-?\d+) descriptors, (-?\d+) KiB", output)
    assert len(costs) == workers * procs
    for added_threads, descriptors, kib in costs:
        assert int(added_threads) == 0
        assert int(descriptors) <= 2 * (workers - 1) + servers  # for any number of groups
        assert int(kib) < 32 << 10


@sanitize
@threads
def test_groups_come_and_go_while_servers_do(new_job, tmp_path):
    job = new_job(3, 1, 2, GRADSUM_SECRET="lets further servers join")
    running = Running(job, tmp_path, "groups-until")
    running.churn(seed=1, changes=15)
    running.finish()


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        ("differs", rf'in the group "pair", ranks disagree about collective 1: worker 0 {HOST}'),
        ("destroys", rf'in the group "pair", worker 2 {HOST} left it after 0 collectives'),
        ("leaves", rf'in the group "pair", worker 2 {HOST} left it after 0 collectives'),
        ("waits", rf'after 1 s .* in the group "pair"; worker 2 {HOST} has not submitted it\n'),
    ],
)
def test_a_mistake_in_a_group_ends_the_job_and_names_the_group(new_job, mishap, words):
    new_job(3, 1).start_all("group-mishap", mishap).fails_with(words)
