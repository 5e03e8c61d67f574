"""`gradsum run` starts lost workers and a lost scheduler again, here and through ssh."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from cluster.jobs import read_until
from launch.launchers import run, started, wait_until

# Runs the line here, unless the folder has a file that is named after the host.
SSH = """sh -c '[ -e "$0/$1" ] && exit 255; exec sh -c "$2"' """
SCHEDULER = "gradsum-schedul"
WAYS = ["local", "ssh"]


class Run:
    """The output goes to a file. `before` and `after` are shell commands around the program."""

    def __init__(self, cleanup, folder, *options, way="local", before="", after="", **variables):
        self.folder, self.log = folder, folder / "log"
        self.log.touch()
        words = ["gradsum", "run", "--workers", "3", *options]
        if way == "ssh":
            (folder / "hosts").write_text("127.0.0.1\n127.0.0.2\n127.0.0.3\n")
            words += ["--worker-hostfile", str(folder / "hosts"), "--ssh", SSH + str(folder)]
        script = f"cd {folder}\n{before}\nelastic-scenario stop || exit\n{after}"
        line = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(self.log), *words, "--", script]
        variables = {"GRADSUM_TIMEOUT": 600, "GRADSUM_TEST_PAUSE_MS": 10} | variables
        self.launcher = cleanup.enter_context(started(*line, **variables))
        self.seen = 0
        self.runs_on(3)

    def says(self, pattern, times=1):
        """Waits for that in the output since the latest fault."""

        def found():
            has_ended = self.launcher.poll() is not None
            matches = re.findall(pattern, self.log.read_text()[self.seen :])
            assert len(matches) >= times or not has_ended, self.log.read_text()
            return matches[-times:] if len(matches) >= times else None

        wait_until(found)
        return found()

    def runs_on(self, size):
        self.pids = {}
        for pid in self.says(rf"of {size} is running as (\d+)", size):
            environment = Path(f"/proc/{pid}/environ").read_text()
            self.pids[int(re.search(r"DMLC_WORKER_ID=(\d+)", environment)[1])] = int(pid)

    def signal(self, *pids, sent=signal.SIGKILL):
        self.seen = len(self.log.read_text())
        for pid in pids:
            os.kill(pid, sent)

    def find(self, name):
        return [pid for pid, each in self.launcher.processes().items() if each == name]

    def ends_with(self, status):
        assert self.launcher.finish().returncode == status, self.log.read_text()
        return self.log.read_text()

    def finish(self, status=0):
        (self.folder / "stop").touch()
        return self.ends_with(status)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield lambda *options, **more: Run(cleanup, tmp_path, *options, **more)


@pytest.fixture
def elastic(start):
    return lambda *options, **more: start("--min-workers", "2", *options, **more)


@pytest.mark.sanitize
@pytest.mark.parametrize("way", WAYS)
def test_scheduler_and_worker_are_replaced_while_the_others_run_on(elastic, way):
    job = elastic(way=way, before="printf half", after="echo after")
    before = job.pids
    job.signal(*job.find(SCHEDULER), before[0])
    job.runs_on(3)
    assert [job.pids[i] == before[i] for i in range(3)] == [False, True, True]
    log = job.finish()
    assert (log.count("done at step"), log.count("after\n"), log.count("\036")) == (3, 3, 0)
    assert "starting worker 0 again" in log
    assert way == "local" or log.count("] halfrank") == 4


def test_job_that_is_not_elastic_outlives_its_scheduler_but_not_a_worker(start):
    job = start()
    job.signal(*job.find(SCHEDULER))
    job.says("the job is running already")
    job.signal(job.pids[1])
    assert "starting worker" not in job.ends_with(128 + signal.SIGKILL)


def test_neither_a_worker_that_has_left_nor_a_waiting_replacement_counts(start):
    hangs = "mkdir $DMLC_WORKER_ID 2>/dev/null || { echo hanging; exec sleep 300; }"
    job = start("--min-workers", "1", before=hangs)
    job.signal(job.pids[0], sent=signal.SIGUSR1)
    job.runs_on(2)
    job.signal(job.pids[1])
    job.says("hanging")
    log = job.finish()
    assert log.count("done at step") == 1 and "starting worker 0" not in log


def test_failure_after_the_job_s_good_end_gives_its_status(elastic):
    job = elastic(after="exit $((DMLC_WORKER_ID == 1 ? 9 : 0))")
    assert "again" not in job.finish(9)


def test_sigterm_stops_workers_and_replacements(elastic):
    job = elastic("--max-restarts", "1")
    job.signal(job.pids[2])
    job.says("starting worker 2 again")
    job.launcher.terminate()
    assert "restart" not in job.ends_with(128 + signal.SIGTERM)


def test_minimum_above_the_workers_is_refused():
    done = run("gradsum", "run", "--workers", "2", "--min-workers", "3", "--", "true")
    assert done.returncode == 2 and "--min-workers is 3, but the job has only 2" in done.stderr


@pytest.mark.slow
def test_failure_before_the_job_has_begun_ends_it():
    script = "[ $DMLC_WORKER_ID = 1 ] && exit 5; exec elastic-scenario"
    done = run("gradsum", "run", "--workers", "3", "--min-workers", "1", "--", script)
    assert done.returncode == 5 and "again" not in done.stderr, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_job_that_loses_all_workers_fails_and_is_restarted(elastic, way):
    job = elastic("--max-restarts", "1", way=way)
    for last_words in ("failed with status 137; starting it again", None):
        pids = list(job.pids.values())
        job.signal(*pids, sent=signal.SIGSTOP)
        job.signal(*pids)
        if last_words:
            job.says(last_words)
            job.runs_on(3)
    job.ends_with(128 + signal.SIGKILL)


@pytest.mark.slow
def test_worker_that_always_fails_is_given_up(elastic):
    job = elastic(before="mkdir $DMLC_WORKER_ID 2>/dev/null || exit 7")
    job.signal(job.pids[1])
    job.says("worker 1 has failed 6 times in a row")
    assert job.finish().count("starting worker 1 again") == 5


@pytest.mark.slow
def test_first_host_is_tried_until_it_is_back_and_is_not_needed_for_the_end(elastic, tmp_path):
    job, outage = elastic(way="ssh"), tmp_path / "127.0.0.1"
    for comes_back in (True, False):
        outage.touch()
        job.signal(*job.find(SCHEDULER), job.pids[0])
        job.says(r"\[worker 0 on 127.0.0.1\] could not be started", 2)
        if comes_back:
            outage.unlink()
            job.runs_on(3)
            job.says("the job is running already")
    assert job.finish().count("done at step") == 2


@pytest.mark.slow
def test_worker_that_was_left_behind_does_not_hold_up_the_end(elastic):
    job = elastic(GRADSUM_TIMEOUT=5)
    job.signal(job.pids[1], sent=signal.SIGSTOP)
    job.runs_on(2)
    assert job.finish().count("done at step") == 2


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--min-workers", "2")], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_verdict_of_a_scheduler_that_was_left_behind_ends_nothing(start, way, options):
    job = start(*options, way=way, GRADSUM_TIMEOUT=5)
    scheduler = job.find(SCHEDULER)
    job.signal(*scheduler, sent=signal.SIGSTOP)
    job.says("has taken over")
    job.signal(*scheduler, sent=signal.SIGCONT)
    job.says("the scheduler exited with status 1")
    job.says("the job is running already")
    assert job.finish().count("done at step") == 3


@pytest.mark.slow
@pytest.mark.parametrize("has_moved", [False, True])
def test_frozen_worker_does_not_keep_a_failed_job_running(elastic, has_moved):
    job = elastic(GRADSUM_TIMEOUT=5)
    if has_moved:
        job.signal(*job.find(SCHEDULER))
        job.says("the job is running already")
    job.signal(job.pids[1], job.pids[2], sent=signal.SIGSTOP)
    assert "only 1 of 3 worker machines are within reach" in job.ends_with(1)


@pytest.mark.slow
def test_failed_job_ends_although_a_worker_is_frozen_and_the_first_host_is_gone(elastic, tmp_path):
    job = elastic(way="ssh", GRADSUM_TIMEOUT=5)
    (tmp_path / "127.0.0.1").touch()
    job.signal(*job.find(SCHEDULER))
    job.says(r"\[scheduler on 127.0.0.1\] could not be started", 2)
    job.signal(job.pids[1], job.pids[2], sent=signal.SIGSTOP)
    assert "only 1 of 3 worker machines are within reach" in job.ends_with(1)


@pytest.mark.slow
def test_news_passes_through_a_second_gradsum_worker(tmp_path):
    words = ["--workers", "2", "--min-workers", "1", "--", "gradsum-worker", "elastic-scenario"]
    with started("gradsum", "run", *words, str(tmp_path / "stop")) as job:
        pid = re.search(r"running as (\d+)", read_until(job.stdout, "running as", 2))[1]
        os.kill(int(pid), signal.SIGKILL)
        read_until(job.stdout, "of 2 is running", 2)
        (tmp_path / "stop").touch()
        assert job.finish().returncode == 0
