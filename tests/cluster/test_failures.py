"""Whatever goes wrong, every surviving node exits with the same named cause."""

import os
import signal
import subprocess
import time

import pytest

from cluster.jobs import HOST, block_path, read_until
from launch.launchers import wait_until


@pytest.mark.parametrize(
    ("way", "patterns"),
    [
        ("length", ["disagree about collective 2", r"f32\[998\]", r"f32\[1000\]"]),
        ("type", [r"i32\[1000\]", r"f32\[1000\]"]),
        ("empty", [r"f32\[0\]", r"f32\[4000000\]"]),
        ("kind", [r"broadcast of f32\[1000\] with root 0", r"allreduce \(sum\) of f32\[1000\]"]),
        ("large-kind", [r"broadcast of f32\[4000000\]", r"allreduce \(sum\) of f32\[4000000\]"]),
        ("extra", [rf"{HOST} left the job after 2 collectives, but .* went on to collective 3"]),
        ("named-length", ['submitted "weight" as', r"f32\[998\]", r"f32\[1000\]"]),
        ("named-type", ['submitted "weight" as', r"i32\[1000\]", r"f32\[1000\]"]),
        ("named-extra", ['left the job after 1 push_pulls, but .* the push_pull of "weight"']),
        ("abort", [rf"worker \d {HOST} ended the job: the disk is full"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize(
    ("workers", "procs"),
    [pytest.param(3, 1, marks=pytest.mark.sanitize), (2, 2)],
    ids=["3x1", "2x2"],
)
def test_disagreement_is_named_by_every_node(new_job, workers, procs, way, patterns):
    new_job(workers, 2, procs).start_all("disagree", way).fails_with(*patterns)


def test_tensor_may_be_freed_as_soon_as_its_sum_has_failed(new_job):
    new_job(2).start_all("abort-halfway").fails_with("ended the job: halfway")


def test_disagreement_on_one_machine_is_named(new_job):
    job = new_job(1, 0, 3)
    errors = job.start_worker(0, "disagree", "length").finish().stderr
    assert errors.count("mismatch: ranks disagree about collective 2") == 3, errors


def test_tensor_that_one_rank_never_submits_is_named(new_job):
    job = new_job(2, 1, GRADSUM_STALL_TIMEOUT=3).start_all("disagree", "named-typo")
    job.fails_with(
        rf'STALL_TIMEOUT\) waiting for the push_pull of "(\w+)"; worker (\d) {HOST} has not '
        r'submitted it, and worker \2 is waiting for the push_pull of "(?!\1)w(ei|ie)ght"'
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("", "collective 2, allreduce (sum) of i32[1]"),
        ("w", 'the push_pull of "w"'),
    ],
    ids=["collective", "named"],
)
def test_scheduler_says_once_which_ranks_hold_the_others_up(new_job, name, operation):
    job = new_job(2, 1, 2, GRADSUM_STALL_TIMEOUT=5).start_all("idle", name)
    pids = job.running_ranks()
    line = read_until(job.nodes["scheduler"].stderr, "still waiting")
    assert line.endswith(f"for {operation}; workers 1, 3 (2 of 4) have not submitted it\n")
    for rank in (1, 3):
        os.kill(pids[rank], signal.SIGUSR1)
    assert job.succeeds()["scheduler"].stderr == ""


@pytest.mark.slow
def test_stall_names_a_rank_that_does_not_answer(new_job):
    job = new_job(2, GRADSUM_TIMEOUT=600, GRADSUM_STALL_TIMEOUT=3).start_all("endless")
    os.kill(job.running_ranks()[1], signal.SIGSTOP)
    job.fails_with(rf"STALL_TIMEOUT.*; worker 1 {HOST} does not answer", but=["worker 1"])


@pytest.mark.parametrize(
    ("word", "stall_timeout", "cause"),
    [
        ("busy", 2, r'GRADSUM_STALL_TIMEOUT\) waiting for the push_pull of "own.\d"'),
        ("leaving", 600, r'every rank has left, but only 1 of 2 submitted "own.\d"'),
    ],
    ids=["busy", "leaving"],
)
def test_name_that_only_one_rank_uses_is_named(new_job, word, stall_timeout, cause):
    new_job(2, GRADSUM_STALL_TIMEOUT=stall_timeout).start_all("orphans", word).fails_with(cause)


def test_job_restarts_at_once_after_a_kill(new_job):
    first = new_job(2, 1).start_all("endless")
    os.kill(first.running_ranks()[1], signal.SIGKILL)
    assert first.nodes["worker 0"].finish().returncode == 1
    port = first.variables["DMLC_PS_ROOT_PORT"]
    new_job(2, 1, DMLC_PS_ROOT_PORT=port).start_all("rank-order").succeeds()


def test_node_of_an_earlier_attempt_is_turned_away_and_cannot_end_the_job(new_job):
    job = new_job(2, GRADSUM_RESTART_COUNT=1)
    job.start_scheduler()
    job.start_worker(1, "rank-order", GRADSUM_RESTART_COUNT=0)
    end = job.nodes.pop("worker 1").finish()
    assert end.returncode == 1 and "RESTART_COUNT=0, but the scheduler has 1" in end.stderr
    job.start_worker(0, "rank-order")
    job.start_worker(1, "rank-order", GRADSUM_RESTART_COUNT="")
    job.succeeds()


@pytest.mark.slow
def test_killed_worker_is_named_when_servers_take_every_share(new_job):
    job = new_job(2, 2, GRADSUM_TIMEOUT=600)
    job.start_scheduler()
    for i in range(2):
        job.start(f"server {i}", "server", GRADSUM_LINK=i)
        job.start_worker(i, "endless")
    os.kill(job.running_ranks()[1], signal.SIGKILL)
    job.fails_with(rf"worker 1 {HOST} was lost: .* connection close", but=["worker 1"])


def test_job_that_is_suspended_as_a_whole_goes_on(new_job):
    job = new_job(2, 1, GRADSUM_TIMEOUT=3).start_all("endless")
    pids = job.running_ranks()
    for sent, seconds in [(signal.SIGSTOP, 4), (signal.SIGCONT, 1)]:
        for node in job.nodes.values():
            os.killpg(node.pid, sent)
        time.sleep(seconds)
    os.kill(pids[1], signal.SIGKILL)
    job.fails_with(rf"worker 1 {HOST} was lost: .* saw its connection close", but=["worker 1"])


def test_suspension_does_not_count_as_a_stall(new_job):
    job = new_job(2, 1, GRADSUM_TIMEOUT=600, GRADSUM_STALL_TIMEOUT=7).start_all("endless")
    pids = job.running_ranks()
    os.kill(pids[1], signal.SIGSTOP)  # so that rank 0 is seen waiting
    time.sleep(1.5)
    os.kill(pids[0], signal.SIGSTOP)
    time.sleep(8)  # longer than the stall timeout
    os.kill(pids[0], signal.SIGCONT)
    time.sleep(0.5)
    os.kill(pids[1], signal.SIGKILL)
    job.fails_with(rf"worker 1 {HOST} was lost: .* saw its connection close", but=["worker 1"])


def test_exit_without_finalize_is_named(new_job):
    job = new_job(3, 1).start_all("disagree", "vanish")
    job.fails_with(
        rf"worker 2 {HOST} was lost: .* nothing listens there any more", but=["worker 2"]
    )


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("victim", [2, 3])
def test_lost_worker_is_named_by_every_survivor(new_job, victim, sent):
    # A kill is noticed at once: with this timeout, nothing else would end the job in time.
    job = new_job(2, 1, 2, GRADSUM_TIMEOUT=600 if sent == signal.SIGKILL else 3)
    pids = job.start_all("endless").running_ranks()
    os.kill(pids[victim], sent)
    job.fails_with(rf"worker {victim} {HOST} was lost", but=["worker 1"])
    machine = job.nodes["worker 1"].finish()
    assert machine.returncode != 0 and "was lost" in machine.stderr


@pytest.mark.parametrize("victim", [0, 1])
def test_killed_process_of_a_lone_machine_is_named(new_job, victim):
    job = new_job(1, 0, 3, GRADSUM_TIMEOUT=600)
    machine = job.start_worker(0, "endless")
    os.kill(job.running_ranks()[victim], signal.SIGKILL)
    end = machine.finish()
    assert end.returncode != 0 and end.stderr.count(f"lost peer: worker {victim}") == 2, end.stderr


def assert_all_fail_with(job, nodes, *words):
    job.wait(timeout=40)
    for node in nodes:
        assert node.process.poll() == 1 and all(each in node.errors for each in words), node.errors


def start_endless(lab):
    job = lab.start_job(["scenario", "endless"], 2, 1, variables={"GRADSUM_TIMEOUT": 3})
    wait_until(lambda: all("running" in worker.output for worker in job.workers))
    return job


def test_cut_link_is_named_on_both_sides(netlab):
    lab = netlab(hosts=4, rate="1gbit")
    job = start_endless(lab)
    lab.netlab("cut", 1)
    others = [node for node in job.nodes if node.host != 1]
    assert_all_fail_with(job, others, "worker 1 (host host1) was lost: silent for 3 s")
    assert_all_fail_with(job, [job.workers[1]], "the scheduler at", "was lost")


def test_broken_path_between_two_workers_names_both(netlab):
    lab = netlab(hosts=4, rate="1gbit")
    job = start_endless(lab)
    block_path(lab, 0, 1)
    assert_all_fail_with(
        job, job.nodes, "worker 0 (host host0)", "worker 1 (host host1)", "cannot reach"
    )


def test_unreachable_data_port_names_both_ends_before_the_first_tensor(netlab):
    lab = netlab(hosts=4)
    block_path(lab, 1, 2)
    job = lab.start_job(["scenario", "endless"], 2, 1, variables={"GRADSUM_TIMEOUT": 3})
    assert_all_fail_with(job, job.nodes, "worker 1 (host host1)", "server 0 (host host2)", " port ")
    assert not any(worker.output for worker in job.workers)


@pytest.mark.slow
def test_workers_ports_are_tried_although_the_servers_sum_everything(netlab):
    lab = netlab(hosts=5)
    block_path(lab, 0, 1)
    job = lab.start_job(["scenario", "endless"], 2, 2, variables={"GRADSUM_TIMEOUT": 3})
    assert_all_fail_with(job, job.nodes, "worker 0 (host host0)", "worker 1 (host host1)", " port ")
    assert not any(worker.output for worker in job.workers)


@pytest.mark.parametrize(
    ("interfaces", "is_taken"), [("ib", True), ("^docker,lo", False), ("=absent0", False)]
)
def test_nccls_interface_is_advertised_unless_the_usual_one_will_do(netlab, interfaces, is_taken):
    lab = netlab(hosts=3)
    for words in (
        "link add ib0 up type veth peer ib1",
        "link set ib1 up",
        "address add 198.51.100.2/24 dev ib0",
    ):
        subprocess.run(["ip", "-n", f"{lab.name}-1", *words.split()], check=True)
    variables = {"NCCL_SOCKET_IFNAME": interfaces, "BYTEPS_LOG_LEVEL": "info"}
    scheduler = lab.start_job(["scenario", "endless"], 2, variables=variables).scheduler
    wait_until(lambda: scheduler.errors.count("joined from") == 2)
    assert f"joined from {lab.address(0)}" in scheduler.errors
    assert f"joined from {'198.51.100.2' if is_taken else lab.address(1)}" in scheduler.errors


def test_loopback_address_offered_to_other_hosts_is_refused(netlab):
    job = netlab(hosts=3).start_job(["scenario", "endless"], 2, variables={"DMLC_INTERFACE": "lo"})
    assert_all_fail_with(job, job.nodes, "offers the loopback address", "DMLC_NODE_HOST")
