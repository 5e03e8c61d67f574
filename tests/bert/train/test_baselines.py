"""The trainer over Open MPI and over Gloo, on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from bert.driver import column, refusal, succeed, train_command
from bert.train.mpi import MPIRUN
from cluster.jobs import reserve_port
from launch.launchers import run, started, wait_until

LAUNCHERS = {"mpi": [*MPIRUN, "-n", "3"], "gloo": ["gradsum", "run", "--workers", "3", "--"]}


@pytest.fixture(params=LAUNCHERS)
def train(request, build, corpus, tmp_path):
    comm = request.param
    if not (build / f"worker/apps/baselines/modules/{comm}.so").exists():
        pytest.skip(f"the build has no {comm}.so; configure it with -D{comm}=enabled")
    return lambda *options: [
        *LAUNCHERS[comm],
        *map(str, train_command(corpus, tmp_path, "--comm", comm, *options)),
    ]


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    output = tmp_path_factory.mktemp("alone")
    succeed(*train_command(corpus, output, "--clip-norm", 0))
    return output


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        (["--overlap"], 0, 2e-6),
        (["--wire", "bf16"], 2e-6, 2e-3),
        pytest.param(["--wire", "fp16"], 1e-7, 2e-4, marks=pytest.mark.slow),
    ],
)
def test_a_library_gives_one_processs_gradients(train, alone, tmp_path, options, least, most):
    succeed(*train("--clip-norm", 0, *options))
    norms = zip(column(tmp_path, "gradient_norm"), column(alone, "gradient_norm"), strict=True)
    assert least <= max(abs(ours / theirs - 1) for ours, theirs in norms) < most
    assert column(tmp_path, "loss") == pytest.approx(column(alone, "loss"), abs=10 * most)


def test_int8_is_refused(train):
    assert "has no --wire int8" in refusal(*train("--wire", "int8"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_ends_the_others(train, tmp_path, number):
    with started(*train("--steps", 10**6), GRADSUM_TIMEOUT=4) as job:
        wait_until(lambda: (tmp_path / "metrics.jsonl").exists() and column(tmp_path, "step"))
        os.kill(max(pid for pid, name in job.processes().items() if name == "gradsum-bert"), number)
        done = job.finish()
    assert done.returncode != 0
    assert ("silent for 4 s" if number == signal.SIGSTOP else "signal 9") in done.stderr
    assert "egmentation" not in done.stderr


@pytest.mark.parametrize("train", ["mpi"], indirect=True)
def test_an_empty_secret_counts_as_none_so_that_the_job_makes_one(train, tmp_path):
    with contextlib.ExitStack() as cleanup:
        place = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": reserve_port(cleanup)}
        cleanup.enter_context(started(*train("--steps", 10**6), GRADSUM_SECRET="", **place))
        wait_until((tmp_path / "metrics.jsonl").exists)
        assert "was refused by the scheduler" in run("gradsum", "status", **place).stderr


def test_mpi_under_another_launcher_is_refused(corpus, tmp_path):
    words = train_command(corpus, tmp_path, "--comm", "mpi")
    assert "with mpirun alone" in refusal("gradsum", "run", "--workers", 1, "--", *words)


def test_a_job_that_mpi_takes_for_single_processes_is_refused(build, corpus, tmp_path):
    """As under torchrun or another MPI's mpirun. Each rank would train on its own gradients."""
    if not (build / "worker/apps/baselines/modules/mpi.so").exists():
        pytest.skip("the build has no mpi.so; configure it with -Dmpi=enabled")
    launcher = ["gradsum", "run", "--workers", 2, "--", "env", "-u", "GRADSUM_MACHINE_KEY"]
    said = refusal(*launcher, *train_command(corpus, tmp_path, "--comm", "mpi"))
    assert "the job has 2 processes, but Open MPI counts 1" in said


def test_the_trainer_needs_neither_library(corpus, tmp_path):
    program = shutil.copy(shutil.which("gradsum-bert"), tmp_path)
    linked = subprocess.check_output(["ldd", program], text=True)
    assert "libmpi" not in linked and "libgloo" not in linked
    words = train_command(corpus, tmp_path / "model", "--comm", "mpi")[1:]
    assert "build gradsum with -Dmpi=enabled" in refusal(program, *words)
