"""srun and the batch script, under Debian's Slurm: two nodes with GPUs, and two without."""

import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from bert.upheavals import steps_done
from launch.clusters.sightings import (
    BENCH,
    BYTEPS_CALLS,
    TORCH_BACKEND,
    TWO_BY_TWO,
    bench_shape,
    checkpoints,
    from_proc,
)
from rigs.lab import Lab
from rigs.programs import ROOT
from rigs.slurm import Slurm

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "deploy/slurm/gradsum.sbatch"
ELASTIC = "--export=ALL,GRADSUM_MIN_WORKERS=1"
SRUN = ["srun", "--nodes=2", "--time=5"]


@pytest.fixture(scope="module")
def slurm(tools):
    programs = tools("slurm")
    with tempfile.TemporaryDirectory() as folder, Lab(hosts=4) as lab:
        Path(folder).chmod(0o755)  # as MUNGE demands
        yield Slurm(lab, programs, Path(folder), gpu_nodes=2)


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    yield
    slurm.ask("scancel", "--partition=all")
    slurm.wait_until(lambda: not slurm.ask("squeue", "--noheader"))


class Batch:
    def __init__(self, slurm, words, options=("--nodes=2",), script=SCRIPT):
        self.slurm = slurm
        self.id = slurm.ask("sbatch", "--parsable", *options, script, *words)

    @property
    def log(self):
        path = self.slurm.folder / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.ask("scontrol", "show", "job", self.id))[1]

    def finish(self):
        self.slurm.wait_until(lambda: not self.slurm.ask("squeue", "--noheader"))
        return self.field("ExitCode")

    def hurry(self):
        """Whether it runs again. Slurm would hold a requeued job for two minutes."""
        self.slurm.run("scontrol", "update", f"JobId={self.id}", "TimeLimit=60", "StartTime=now")
        return self.field("JobState") == "RUNNING"

    def secret(self):
        entries = from_proc(self.slurm.lab.pids(), "environ")
        (secret,) = {each.split("=")[1] for each in entries if each.startswith("GRADSUM_SECRET=")}
        return secret


@pytest.mark.parametrize(
    ("words", "shape"),
    [
        (["--ntasks-per-node=2"], (4, 2)),
        (["--ntasks=4", "--distribution=cyclic", "--ntasks-per-node=2"], (4, 2)),
        (["--nodelist=host[1,3]"], (2, 1)),
        (["--nodes=1", "--ntasks=3"], (3, 3)),
        (["env", "BYTEPS_LOCAL_SIZE=2", "gradsum-worker"], (4, 2)),
    ],
)
def test_srun_needs_no_variable(slurm, words, shape):
    assert bench_shape(slurm.ask(*SRUN, *words, *BENCH)) == shape


@pytest.mark.parametrize(
    "words",
    [[sys.executable, "-c", BYTEPS_CALLS], ["gradsum-worker", sys.executable, "-c", TORCH_BACKEND]],
    ids=["byteps", "backend"],
)
def test_srun_runs_python(slurm, words):
    assert sorted(slurm.ask(*SRUN, "--ntasks-per-node=2", *words).splitlines()) == TWO_BY_TWO


def test_every_task_refuses_an_uneven_spread(slurm):
    done = slurm.run(*SRUN, "--ntasks=3", *BENCH)
    assert done.stderr.count("srun has spread 3 processes unevenly") == 3


def test_the_script_uses_spare_nodes_as_servers(slurm):
    options = ["--nodes=2", ":", "--nodes=1"]
    batch = Batch(slurm, ["gradsum", "doctor", "--bytes", "64K"], options)
    assert batch.finish() == "0:0", batch.log
    assert "server 0 (host host2)" in batch.log
    assert "server 1" not in batch.log
    assert "error" not in batch.log


def test_the_script_runs_without_its_servers(slurm, tmp_path):
    script = tmp_path / "script"
    script.write_text(re.sub(r"#SBATCH hetjob\n.*\n", "", SCRIPT.read_text()))
    batch = Batch(slurm, BENCH, script=script)
    assert batch.finish() == "0:0", batch.log
    assert bench_shape(batch.log) == (2, 1)


def test_a_failure_ends_the_job_with_its_status(slurm):
    batch = Batch(slurm, ["sh", "-c", "exit 7"])
    assert (batch.finish(), batch.field("Restarts")) == ("7:0", "0")


@pytest.mark.parametrize("options", [[], [ELASTIC]], ids=["rigid", "elastic"])
def test_a_cancelled_job_has_time_to_save(slurm, options):
    command = "trap 'sleep 5; echo saved; exit' TERM; echo ready; while true; do sleep 1; done"
    batch = Batch(slurm, ["sh", "-c", command], ["--nodes=2", *options])
    slurm.wait_until(lambda: batch.log.count("ready") == 2)
    slurm.ask("scancel", batch.id)
    batch.finish()
    assert batch.log.count("saved") == 2, batch.log


@pytest.fixture
def fail_node(slurm):
    yield lambda: slurm.ask("scontrol", "update", "NodeName=host1", "State=DOWN", "Reason=test")
    slurm.run("scontrol", "update", "NodeName=host1", "State=RESUME")


def test_an_elastic_job_replaces_a_step_and_outlives_a_node(slurm, fail_node, tmp_path):
    options = ["--nodes=2", ELASTIC, ":", "--nodes=1"]
    batch = Batch(slurm, ["elastic-scenario", tmp_path / "stop"], options)
    slurm.wait_until(lambda: batch.log.count("of 2 is running") == 2)
    os.kill(int(re.search(r"rank 0 of 2 is running as (\d+)", batch.log)[1]), signal.SIGKILL)
    slurm.wait_until(lambda: batch.log.count("of 2 is running") == 4)
    alone = batch.log.count("of 1 is running")
    fail_node()
    slurm.wait_until(lambda: batch.log.count("of 1 is running") > alone)
    (tmp_path / "stop").touch()
    assert (batch.finish(), batch.field("Restarts")) == ("0:0", "0"), batch.log
    assert batch.log.count("done at step") == 1


def test_a_job_that_fails_with_a_node_is_requeued(slurm, fail_node):
    batch = Batch(slurm, ["scenario", "endless"])
    slurm.wait_until(lambda: batch.log.count("is running") == 2)
    fail_node()
    slurm.wait_until(lambda: batch.field("JobState") == "PENDING")
    assert "queueing the job again" in batch.log


@pytest.mark.parametrize("options", [[], [ELASTIC]], ids=["rigid", "elastic"])
def test_near_the_time_limit_training_is_saved_and_requeued(slurm, training, tmp_path, options):
    model = tmp_path / "model"
    words = training("--steps", 10**6, "--resume", "--checkpoint-every", 10**6)
    batch = Batch(slurm, words, ["--nodes=2", *options])
    slurm.wait_until(lambda: steps_done(model) > 2)
    first_secret = batch.secret()
    assert first_secret not in " ".join(from_proc(slurm.lab.pids(), "cmdline"))

    slurm.ask("scontrol", "update", f"JobId={batch.id}", "TimeLimit=3")
    slurm.wait_until(lambda: batch.field("JobState") == "PENDING")
    (saved,) = checkpoints(model)
    assert f"stopped after {saved} of" in batch.log

    time.sleep(2)  # Slurm refuses to start a job in the second in which it revoked its credential
    slurm.wait_until(batch.hurry)
    slurm.wait_until(lambda: steps_done(model) > saved + 2)
    assert f"resuming from {model}/checkpoint-{saved}" in batch.log
    assert batch.secret() != first_secret

    slurm.ask("scancel", batch.id)
    batch.finish()
    assert checkpoints(model) == [saved, steps_done(model)], batch.log
    assert first_secret not in batch.log
