import json
import shutil
import signal

import pytest
from launchers import environments, run, started

pytestmark = pytest.mark.sanitize

RUN = ["gradsum", "run"]
JOB = [*RUN, "--workers", "2", "--servers", "1", "--"]


@pytest.mark.parametrize(
    "command", ["gradsum", "gradsum run", "gradsum launch", "bpslaunch", "gradsum-worker"]
)
def test_commands_explain_themselves(command):
    text = run(*command.split(), "--help").stdout
    assert text.startswith(f"Usage: {command} ") and "Example:" in text
    assert run(*command.split(), "--version").stdout.startswith("gradsum ")


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["gradsum"], {}, "give a command"),
        (["gradsum", "walk"], {}, "unknown command 'walk'"),
        ([*RUN, "--", "true"], {}, "--workers is required"),
        ([*RUN, "--workers", "0", "--", "true"], {}, "--workers takes a whole number from 1"),
        (JOB, {}, "give the command to run"),
        ([*JOB, "true"], {"GRADSUM_TIMEOUT": "soon"}, "GRADSUM_TIMEOUT takes seconds"),
        (["bpslaunch", "true"], {}, "DMLC_ROLE is not set"),
        (["bpslaunch", "true"], {"DMLC_ROLE": "boss"}, "not 'boss'"),
        (["bpslaunch"], {"DMLC_ROLE": "worker"}, "give the command"),
        (["bpslaunch"], {"DMLC_ROLE": "server"}, "DMLC_NUM_WORKER is not set"),
    ],
)
def test_a_mistake_is_reported_once(words, variables, message):
    done = run(*words, **variables)
    assert done.returncode in (1, 2)
    assert done.stderr.count(message) == 1


@pytest.mark.parametrize("launch", [["bpslaunch"], ["gradsum", "launch"]])
def test_only_a_worker_runs_the_command(launch):
    for role, output in [("Worker", "--a b\n"), ("server", ""), ("SCHEDULER", "")]:
        done = run(*launch, "echo", "--a", "b", DMLC_ROLE=role, DMLC_NUM_WORKER=1)
        assert (done.returncode, done.stdout) == (0, output), done.stderr


def test_run_replaces_the_variables_of_another_job():
    words = [*RUN, "--workers", "2", "--procs", "2", "--"]
    seen = environments(*words, DMLC_ROLE="server", DMLC_WORKER_ID=9, BYTEPS_GLOBAL_RANK=9)
    places = [(each["DMLC_WORKER_ID"], each["BYTEPS_LOCAL_RANK"]) for each in seen]
    assert places == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert len({each["GRADSUM_MACHINE_KEY"] for each in seen}) == 2
    assert len({(each["DMLC_PS_ROOT_PORT"], each["MASTER_PORT"]) for each in seen}) == 1


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        (["--workers", "2"], {}, ["0,1", "0,1", "2,3", "2,3"]),
        (["--workers", "2"], {"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a"}, ["GPU-b", "GPU-a"]),
        (["--workers", "3"], {"CUDA_VISIBLE_DEVICES": "3,1"}, ["3", "1", "3"]),
        (["--workers", "1", "--procs", "2"], {"CUDA_VISIBLE_DEVICES": "2"}, ["2", "2"]),
    ],
)
def test_workers_divide_the_gpus_or_share_them(flags, variables, expected):
    seen = environments(*RUN, *flags, "--", GRADSUM_TEST_GPUS=4, **variables)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == expected


def test_two_jobs_run_side_by_side_and_one_machine_is_forced_through_its_servers():
    bench = ["gradsum-bench", "--bytes", "1M", "--json"]
    forced = [*RUN, "--workers", "1", "--servers", "2", "--"]
    with started(*JOB, *bench) as first, started(*forced, *bench) as second:
        done = [first.finish(), second.finish()]
    assert [(each.returncode, each.stderr) for each in done] == [(0, ""), (0, "")]
    results = [json.loads(each.stdout) for each in done]
    assert [each["ranks"] for each in results] == [2, 1]
    assert [each["environment"]["BYTEPS_FORCE_DISTRIBUTED"] for each in results] == ["0", "1"]


def test_a_worker_that_fails_before_joining_ends_the_job_with_its_status():
    done = run(*JOB, '[ "$DMLC_WORKER_ID" = 1 ] && exit 5; exec gradsum-bench')
    assert done.returncode == 5
    assert "worker 1 exited with status 5" in done.stderr


def test_a_server_that_cannot_be_started_ends_the_job(tmp_path):
    for name in ["gradsum", "gradsum-worker", "gradsum-scheduler"]:
        shutil.copy(shutil.which(name), tmp_path)
    words = [str(tmp_path / "gradsum"), *JOB[1:], shutil.which("gradsum-bench")]
    done = run(*words, PATH=tmp_path, GRADSUM_JOIN_TIMEOUT=600)
    assert done.returncode == 127
    assert "a server exited with status 127" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_nothing_of_the_job(number):
    with started(*JOB, "sleep 300; true") as job:
        job.wait_for("sleep", 2)
        job.wait_for("gradsum-server", 1)
        job.send_signal(number)
        assert job.finish().returncode == -number
