"""How `gradsum run` stops a job, and starts it again."""

import os
import re
import shutil
import signal

import pytest

from cluster.jobs import read_until
from launch.launchers import run, started

pytestmark = pytest.mark.sanitize

JOB = ["gradsum", "run", "--workers", "2", "--servers", "1"]


def test_failed_job_starts_again_with_a_new_count_and_secret():
    script = """echo "attempt $GRADSUM_RESTART_COUNT $GRADSUM_SECRET"
        [ $GRADSUM_RESTART_COUNT = 2 ] && exec scenario rank-order; exec scenario disagree vanish"""
    done = run(*JOB, "--max-restarts", "5", "--", script)
    assert done.returncode == 0 and done.stdout.count(": ok") == 2, done.stderr
    counts, secrets = zip(*sorted(set(re.findall(r"attempt (\d) (\w+)", done.stdout))), strict=True)
    assert counts == ("0", "1", "2") and len(set(secrets)) == 3
    assert re.findall(r"restart (\d) of 5", done.stderr) == ["1", "2"]


@pytest.mark.parametrize(("flags", "output"), [([], "0\n"), (["--max-restarts", "2"], "0\n1\n2\n")])
def test_last_failure_gives_its_status(flags, output):
    script = "echo $GRADSUM_RESTART_COUNT; exit $((10 + GRADSUM_RESTART_COUNT))"
    done = run("gradsum", "run", "--workers", "1", *flags, "--", script, GRADSUM_RESTART_COUNT=7)
    assert (done.stdout, done.returncode) == (output, 10 + int(output[-2]))


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "group"])
def test_job_still_sums_while_its_commands_stop(send):
    with started(*JOB, "--", "scenario", "until-told") as job:
        read_until(job.stdout, "running as", 2)
        send(job.pid, signal.SIGTERM)
        done = job.finish()
    assert done.returncode == 0 and done.stdout.count(": ok") == 2, done.stderr


def test_command_that_will_not_stop_is_killed_and_not_started_again():
    words = [*JOB, "--max-restarts", "3", "--", "trap '' TERM; sleep 300"]
    with started(*words, GRADSUM_STOP_TIMEOUT=0.3) as job:
        job.wait_for("sleep", 2)
        job.terminate()
        assert job.wait(20) == 128 + signal.SIGKILL
        assert "restart" not in job.finish().stderr


def test_stopping_a_job_that_is_assembling_frees_those_that_wait():
    script = "[ $DMLC_WORKER_ID = 1 ] && exec sleep 300; trap '' TERM; exec scenario endless"
    with started(*JOB, "--", script, GRADSUM_STOP_TIMEOUT=600) as job:
        job.wait_for("sleep", 1)
        job.wait_for("scenario", 1)
        job.terminate()
        assert "cannot join the job: worker 1 exited with status 143" in job.finish().stderr


def test_server_that_is_killed_before_it_joins_ends_the_job_at_once(tmp_path):
    for name in ["gradsum", "gradsum-worker", "gradsum-scheduler"]:
        shutil.copy(shutil.which(name), tmp_path)
    (tmp_path / "gradsum-server").write_text("#!/bin/sh\nkill -KILL $$\n")
    (tmp_path / "gradsum-server").chmod(0o755)
    done = run(str(tmp_path / "gradsum"), *JOB[1:], "--", "scenario", "endless")
    assert done.returncode == 1
    assert "cannot join the job: a server was ended by signal 9" in done.stderr
