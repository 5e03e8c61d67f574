"""Jobs under Open MPI's mpirun, with no ranks set by hand."""

import os
import subprocess
import sys

import pytest

from bert.upheavals import steps_done
from launch.clusters.sightings import (
    BENCH,
    BYTEPS_CALLS,
    TORCH_BACKEND,
    TWO_BY_TWO,
    bench_shape,
)
from rigs.lab import finish, mpi

SECRET = {"GRADSUM_SECRET": "0123456789abcdef" * 2}


@pytest.fixture
def lab(netlab):
    return netlab(hosts=3)


@pytest.fixture
def mpirun(lab, tmp_path):
    """It starts on a host that is not the job's."""

    def run(*words, procs=2, **variables):
        exported = [word for name in variables for word in ("-x", name)]
        command = [*lab.beside(2), *mpi.mpirun([lab.address(0), lab.address(1)], procs, tmp_path)]
        return subprocess.run(
            [*command, *exported, *words],
            env=os.environ | mpi.variables(lab.command("rsh"), emulated=True) | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


def output_of(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_mpirun_on_one_host_needs_no_variable(lab, tmp_path):
    node = lab.start("mpirun", 0, [*mpi.mpirun(["localhost"], 2, tmp_path), *BENCH], {})
    finish([node], timeout=120)
    assert bench_shape(node.output) == (2, 2)


def test_mpirun_trains_bert_on_two_hosts(mpirun, training, tmp_path):
    done = mpirun(*training(), MASTER_ADDR="host0")
    assert output_of(done).count("saved") == 1
    assert steps_done(tmp_path / "model") == 4
    assert "without a secret" not in done.stderr  # mpirun's own key serves as one


@pytest.mark.parametrize("procs", [1, 2])
def test_mpirun_starts_the_worker_daemon_for_each_host_or_rank(mpirun, procs):
    done = mpirun("gradsum-worker", *BENCH, procs=procs, MASTER_ADDR="host0", BYTEPS_LOCAL_SIZE="2")
    assert bench_shape(output_of(done)) == (4, 2)


def test_mpirun_uses_a_server_at_a_stated_address(lab, mpirun):
    job = {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "1", "GRADSUM_HOST_SCHEDULER": "1"}
    job |= {"DMLC_PS_ROOT_URI": "host0", "DMLC_PS_ROOT_PORT": "9000"}
    server = lab.start("the server", 2, ["gradsum-server"], job | SECRET)
    assert bench_shape(output_of(mpirun(*BENCH, **job, **SECRET))) == (4, 2)
    finish([server], timeout=60)


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ([], {}, "set MASTER_ADDR to its host"),
        (["--map-by", "node"], {"MASTER_ADDR": "host0"}, "fill one host after another"),
    ],
)
def test_mpirun_s_mistakes_are_named(mpirun, options, variables, message):
    done = mpirun(*options, *BENCH, **variables)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [[sys.executable, "-c", BYTEPS_CALLS], ["gradsum-worker", sys.executable, "-c", TORCH_BACKEND]],
    ids=["byteps", "backend"],
)
def test_mpirun_runs_python(mpirun, words):
    assert sorted(output_of(mpirun(*words, MASTER_ADDR="host0")).splitlines()) == TWO_BY_TWO
