"""Daemons with --persist, which serve one attempt after another."""

import re
import signal
import socket
import time
from pathlib import Path

import pytest

from cluster.jobs import read_until
from launch.launchers import started

pytestmark = pytest.mark.sanitize

SECRET = "a secret that is long enough"
BRISK = {"GRADSUM_TIMEOUT": 2, "PS_HEARTBEAT_INTERVAL": 0.2}


def persist(job, role, **variables):
    variables = job.variables | {"BYTEPS_LOG_LEVEL": "info"} | variables
    return job.cleanup.enter_context(started(f"gradsum-{role}", "--persist", **variables))


def worker(job, machine, *words, **variables):
    """Without gradsum-worker, which would tell the scheduler that it was killed."""
    variables = job.variables | {"DMLC_WORKER_ID": machine} | variables
    return job.cleanup.enter_context(started("scenario", *words or ["rank-order"], **variables))


def attempt(job, *words, **variables):
    return [worker(job, machine, *words, **variables) for machine in range(job.workers)]


def running_attempt(job, *words, **variables):
    workers = attempt(job, *words, **variables)
    for each in workers:
        read_until(each.stdout, "running as")
    return workers


def succeed(workers):
    for end in [each.finish() for each in workers]:
        assert end.returncode == 0 and ": ok" in end.stdout, end.stderr


def stop(daemon):
    daemon.terminate()
    end = daemon.finish()
    assert end.returncode == 0, end.stderr
    return end.stderr


@pytest.mark.parametrize("numbered", [False, True])
def test_a_killed_attempt_and_two_good_ones_share_the_daemons(new_job, numbered):
    def identity(number):
        return {"GRADSUM_RESTART_COUNT": number, "GRADSUM_JOB_NAME": number} if numbered else {}

    job = new_job(2, 1, GRADSUM_SECRET=SECRET if numbered else "")
    daemons = [persist(job, role, GRADSUM_RESTART_COUNT=7) for role in ("scheduler", "server")]
    for each in running_attempt(job, "endless", **identity(0)):
        each.kill()
    for number in (1, 2):
        succeed(attempt(job, **identity(number)))
    for daemon in reversed(daemons):
        log = read_until(daemon.stderr, "an attempt has finished", 2) + stop(daemon)
        assert re.findall(r"an attempt has (\w+)", log) == ["failed", "finished", "finished"]


def test_the_next_attempts_workers_show_that_all_of_the_last_were_killed(new_job):
    """Without a server, nobody is left to report them."""
    job = new_job(2, GRADSUM_TIMEOUT=600)
    scheduler = persist(job, "scheduler")
    for each in running_attempt(job, "endless"):
        each.kill()
    succeed(attempt(job))
    assert "an attempt has failed" in stop(scheduler)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_worker_lost_while_assembling_only_frees_its_seat(new_job, end):
    """Its successor comes last, so the seats are first all taken, by two attempts."""
    job = new_job(2, 1)
    scheduler = persist(job, "scheduler")
    persist(job, "server")
    old = worker(job, 0)
    read_until(scheduler.stderr, "joined from", 2)
    old.send_signal(end)
    early = worker(job, 1)
    read_until(scheduler.stderr, "joined from")
    time.sleep(0.6)
    succeed([worker(job, 0), early])
    assert "has failed" not in stop(scheduler)


def test_a_dead_attempt_s_settings_do_not_bind_the_next(new_job):
    job = new_job(2)
    scheduler = persist(job, "scheduler")
    old = worker(job, 0, GRADSUM_LANES=1)
    read_until(scheduler.stderr, "joined from")
    old.kill()
    old.wait()
    succeed(attempt(job, GRADSUM_LANES=2))


def test_a_straggler_neither_blocks_nor_ends_a_later_attempt(new_job):
    job = new_job(2)
    scheduler = persist(job, "scheduler")
    straggler = worker(job, 1, GRADSUM_RESTART_COUNT=0)
    read_until(scheduler.stderr, "joined from")
    first = worker(job, 0, GRADSUM_RESTART_COUNT=1)
    assert "has begun a later attempt" in straggler.finish().stderr
    read_until(scheduler.stderr, "joined from")
    for variables in ({}, {"GRADSUM_LANES": "x"}):
        end = worker(job, 1, GRADSUM_RESTART_COUNT=0, **variables).finish()
        assert end.returncode != 0 and re.search("of another attempt|GRADSUM_LANES", end.stderr)
    succeed([first, worker(job, 1, GRADSUM_RESTART_COUNT=1)])


def test_nobody_gets_into_a_running_job_without_a_secret_or_ends_it(new_job, tmp_path):
    job = new_job(2, 1, GRADSUM_RESTART_COUNT=0)
    scheduler = persist(job, "scheduler")
    persist(job, "server")
    workers = running_attempt(job, "until", str(tmp_path / "stop"))
    impatient = job.variables | {"GRADSUM_JOIN_TIMEOUT": 2, "DMLC_WORKER_ID": 0}
    strays = [
        (["scenario", "named"], {}, "has no place for this node"),
        (["gradsum-server"], {}, "has no place for this node"),
        (["scenario", "named"], {"GRADSUM_RESTART_COUNT": 1}, "another job or attempt"),
        (["scenario", "named"], {"GRADSUM_JOB_NAME": "theirs"}, "another job or attempt"),
    ]
    nodes = [
        job.cleanup.enter_context(started(*words, **impatient | variables))
        for words, variables, _ in strays
    ]
    for node, (_, _, message) in zip(nodes, strays, strict=True):
        end = node.finish()
        assert end.returncode == 1 and message in end.stderr, end.stderr
    (tmp_path / "stop").touch()
    succeed(workers)
    assert stop(scheduler).count("joined from") == 3


def test_a_scheduler_that_has_a_name_keeps_it(new_job):
    job = new_job(2)
    persist(job, "scheduler", GRADSUM_JOB_NAME="ours")
    assert "is of another job" in worker(job, 0, GRADSUM_JOB_NAME="theirs").finish().stderr
    succeed(attempt(job, GRADSUM_JOB_NAME="ours"))


@pytest.mark.slow
def test_the_join_timeout_counts_from_the_first_worker(new_job):
    job = new_job(2, 1)
    daemons = [persist(job, role, GRADSUM_JOIN_TIMEOUT=2) for role in ("scheduler", "server")]
    time.sleep(2.5)
    start = time.monotonic()
    assert "the scheduler gave up after 2 s" in worker(job, 0).finish().stderr
    assert time.monotonic() - start > 2
    for daemon in reversed(daemons):
        assert (read_until(daemon.stderr, "gave up") + stop(daemon)).count("gave up") == 1


@pytest.mark.parametrize("hosted", [False, True], ids=["daemon", "hosted"])
def test_a_server_that_was_killed_and_started_again_serves_the_next_attempt(
    new_job, tmp_path, hosted
):
    job = new_job(2, 1, GRADSUM_HOST_SCHEDULER=int(hosted))
    if not hosted:
        persist(job, "scheduler")
    server = persist(job, "server")
    workers = running_attempt(job, "until", str(tmp_path / "stop"))
    server.kill()
    server = persist(job, "server")
    read_until(workers[0].stderr, "paused for")
    if hosted:
        read_until(server.stderr, "is beyond this job's")
    (tmp_path / "stop").touch()
    succeed(workers)
    succeed(attempt(job))
    assert stop(server).count("is serving") == 1


def test_a_server_outlives_its_schedulers(new_job):
    job = new_job(2, 1)
    server, scheduler = persist(job, "server"), persist(job, "scheduler")
    succeed(attempt(job))
    scheduler.kill()
    scheduler.wait()
    for each in running_attempt(job, "endless", GRADSUM_HOST_SCHEDULER=1):
        each.kill()
        each.wait()
    succeed(attempt(job, GRADSUM_HOST_SCHEDULER=1))
    assert stop(server).count("is serving") == 3


def test_a_signal_during_an_attempt_has_its_usual_effect(new_job):
    job = new_job(2, 1)
    scheduler, server = persist(job, "scheduler"), persist(job, "server")
    workers = running_attempt(job, "endless")
    stop(server)
    assert "was told to stop" in read_until(workers[0].stderr, "paused for")
    scheduler.terminate()
    for end in [each.finish() for each in [scheduler, *workers]]:
        assert end.returncode == 1 and "the scheduler was told to stop by SIGTERM" in end.stderr


def test_a_mistake_that_no_retry_can_mend_ends_the_daemon(new_job):
    job = new_job(2, 1, GRADSUM_SECRET=SECRET)
    persist(job, "scheduler")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        mistakes = [
            (persist(job, "server", GRADSUM_LANES="x"), 2, "GRADSUM_LANES"),
            (persist(job, "server", GRADSUM_SECRET=SECRET.upper()), 1, "GRADSUM_SECRET"),
            (persist(job, "server", DMLC_PORT=port), 1, "in use"),
            (persist(job, "scheduler", DMLC_PS_ROOT_PORT=port), 1, "in use"),
        ]
        for daemon, status, message in mistakes:
            end = daemon.finish()
            assert end.returncode == status and message in end.stderr, end.stderr


def holdings(daemon):
    """Descriptors, threads and resident KiB."""
    folder = Path(f"/proc/{daemon.pid}")
    resident = int(re.search(r"RssAnon:\s+(\d+)", (folder / "status").read_text())[1])
    return len(list(folder.glob("fd/*"))), len(list(folder.glob("task/*"))), resident


@pytest.mark.slow
def test_many_attempts_leave_nothing_behind(new_job):
    job = new_job(2, 1)
    daemons = [persist(job, role, BYTEPS_LOG_LEVEL="warning") for role in ("scheduler", "server")]

    def after(rounds):
        for _ in range(rounds):
            workers = running_attempt(job, "endless")
            time.sleep(0.3)  # until the server has connections, whose closing it can see
            for each in workers:
                each.kill()
            succeed(attempt(job))
        time.sleep(2)
        return [holdings(daemon) for daemon in daemons]

    early, late = after(3), after(20)
    print(early, late)
    for daemon, before, since in zip(daemons, early, late, strict=True):
        assert since[0] <= before[0] + 2  # the idle server may be connecting anew
        assert since[1] == before[1] and since[2] < before[2] + 2048
        stop(daemon)
