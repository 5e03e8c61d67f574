import json
import shutil
import subprocess

import pytest

JOB = ["gradsum", "run", "--workers", "3", "--servers", "1", "--procs", "1", "--"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "mpi_yield_when_idle", "1"]


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def result_of(*words):
    done = run(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "f64", "i32", "i64", "u8"])
def test_sums_of_every_type_are_verified(dtype):
    result = result_of(*JOB, "gradsum-bench", "--bytes", "200008", "--dtype", dtype, "--iters", "2")
    assert result["verified"] is True
    assert 0 < result["min_s"] <= result["median_s"] <= result["max_s"]
    assert (result["dtype"], result["bytes"], result["ranks"]) == (dtype, 200008, 3)
    assert result["environment"]["DMLC_NUM_SERVER"] == "1"
    assert "GRADSUM_MACHINE_KEY" not in result["environment"]


@pytest.mark.sanitize
def test_one_wrong_bit_on_one_rank_fails_the_run():
    done = run(*JOB, "faulty-bench", "--bytes", "1M", "--named", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["verified"] is False
    assert "rank 2 got a wrong sum at element 262143 in round 1" in done.stderr


def test_a_job_of_one_needs_no_launcher():
    done = run("gradsum-bench", "--bytes", "4K", "--named")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("gradsum push_pull of 4096 bytes of f32 on 1 rank: median ")
    assert done.stdout.endswith(", verified\n")


def test_mpi_is_timed_and_verified_in_the_same_way():
    if (
        not shutil.which("mpirun")
        or "has no --comm" in run("gradsum-bench", "--comm=mpi", "--named").stderr
    ):
        pytest.skip("this needs mpirun, and a build with MPI")
    result = result_of(*MPIRUN, "gradsum-bench", "--comm", "mpi", "--bytes", "1M")
    assert (result["comm"], result["ranks"], result["verified"]) == ("mpi", 3, True)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--bytes", "6"], 2, "--bytes must be a multiple of 4 for f32"),
        (["--iters", "0"], 2, "--iters takes a whole number from 1"),
        (["--comm", "mpi", "--named"], 2, " has no --"),
        (["--bytes", "8000000000G"], 1, "out of memory for 8589934592000000000 bytes"),
    ],
)
def test_impossible_requests_are_refused(words, status, message):
    done = run("gradsum-bench", *words)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
