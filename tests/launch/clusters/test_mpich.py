"""Jobs under MPICH's mpiexec, with no ranks set by hand."""

import shlex
import sys

import pytest

from bert.upheavals import steps_done
from launch.clusters.sightings import BENCH, BYTEPS_CALLS, TORCH_BACKEND, TWO_BY_TWO, bench_shape
from launch.launchers import run, started


@pytest.fixture
def mpiexec(tools):
    folder = tools("mpich")
    libraries = ":".join(str(each.parent) for each in folder.rglob("libslurm.so*"))
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(folder / "usr/bin/mpiexec.hydra")]


@pytest.fixture
def on_two_hosts(mpiexec, netlab, tmp_path):
    lab, ssh = netlab(hosts=2), tmp_path / "ssh"
    ssh.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(lab.command("rsh"))} "$@"\n')
    ssh.chmod(0o755)
    hosts = ["-hosts", f"{lab.address(0)}:2,{lab.address(1)}:2", "-iface", "eth0"]

    def start(*words):
        command = [*mpiexec, *hosts, "-launcher", "ssh", "-launcher-exec", str(ssh), *words]
        done = run(*lab.beside(0), *command, MASTER_ADDR=lab.address(0))
        assert done.returncode == 0, done.stderr
        return done

    return start


def test_the_trainer_is_one_job(mpiexec, training, tmp_path):
    done = run(*mpiexec, "-n", "2", *training())
    assert done.returncode == 0 and "; 2 processes" in done.stderr, done.stderr
    assert steps_done(tmp_path / "model") == 4


def test_two_jobs_on_one_host_keep_their_ranks_apart(mpiexec):
    """Each job's first process to start is of the rank that the other job lacks."""
    late = '[ "$PMI_RANK" != "$0" ] || sleep 0.5; exec "$@"'
    with (
        started(*mpiexec, "-n", "2", "sh", "-c", late, "0", *BENCH) as one,
        started(*mpiexec, "-n", "2", "sh", "-c", late, "1", *BENCH, "--bytes", "32K") as other,
    ):
        assert [bench_shape(job.finish().stdout) for job in (one, other)] == [(2, 2)] * 2


@pytest.mark.parametrize("daemon", [[], ["gradsum-worker"]], ids=["bare", "daemon"])
def test_a_leaked_worker_id_is_refused_by_name(mpiexec, daemon):
    done = run(*mpiexec, "-n", "2", *daemon, *BENCH, DMLC_WORKER_ID=0)
    assert done.returncode != 0 and "DMLC_WORKER_ID=0 would make separate jobs" in done.stderr


def test_each_task_may_run_a_job_of_its_own(mpiexec):
    for words in (["gradsum", "run", "--workers", "1", "--"], ["env", "GRADSUM_IGNORE_LAUNCHER=1"]):
        done = run(*mpiexec, "-n", "2", *words, *BENCH)
        assert list(map(bench_shape, done.stdout.splitlines())) == [(1, 1)] * 2, done.stderr


def test_two_hosts_are_one_job(on_two_hosts):
    assert bench_shape(on_two_hosts(*BENCH).stdout) == (4, 2)


# As a batch script exports them, where RANK is the script's own.
PYTORCH_S = ["env", "RANK=0", "WORLD_SIZE=4", "MASTER_PORT=29500"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "script", "has_store"),
    [
        ([], BYTEPS_CALLS, False),
        (PYTORCH_S, BYTEPS_CALLS, True),
        (["gradsum-worker"], TORCH_BACKEND, True),
    ],
    ids=["byteps", "byteps with a store", "backend"],
)
def test_python_on_two_hosts_is_one_job(on_two_hosts, before, script, has_store):
    done = on_two_hosts(*before, sys.executable, "-c", script)
    assert sorted(done.stdout.splitlines()) == TWO_BY_TWO
    assert ("without a secret" not in done.stderr) == has_store
