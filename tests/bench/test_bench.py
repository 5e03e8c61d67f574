import json
import shutil
import subprocess
import time

import pytest

from gpu.jobs import Layout

JOB = ["gradsum", "run", "--workers", "3", "--servers", "1", "--procs", "1", "--"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
MPIRUN += ["--mca", "btl", "self,vader", "--mca", "mpi_yield_when_idle", "1"]
DTYPES = ["f32", "f16", "bf16", "f64", "i32", "i64", "u8"]
PAIR = "reduce-scatter+allgather"
# Bus bandwidth over algorithm bandwidth, on three ranks. Allreduce has tests of its own.
FACTORS = {"reduce": 1, "broadcast": 1, PAIR: 4 / 3}
FACTORS |= dict.fromkeys(["reduce-scatter", "allgather", "all-to-all"], 2 / 3)
SWEEP = ["--min-bytes", "8", "--max-bytes", "256K", "--factor", "32", "--iters", "2", "--json"]


def run(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def result_of(*words):
    done = run(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def results_of(*words):
    done = run(*words)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def check_sweep(results, op):
    """On three ranks, blocks make the sizes multiples of 12 bytes."""
    sizes = [8, 256, 8192, 262144] if FACTORS[op] == 1 else [0, 252, 8184, 262140]
    assert [each["bytes"] for each in results] == sizes
    for each in results:
        assert (each["op"], each["verified"]) == (op, True)
        rate = FACTORS[op] * each["bytes"] / each["median_s"]
        assert each["busbw_bytes_per_s"] == pytest.approx(rate, rel=1e-4)


@pytest.mark.sanitize
@pytest.mark.parametrize("op", FACTORS)
def test_every_collective_is_verified_at_every_size(op):
    check_sweep(results_of(*JOB, "gradsum-bench", "--op", op, *SWEEP), op)


@pytest.mark.usefixtures("gpu_doubles")
@pytest.mark.parametrize("comm", ["gradsum", "nccl"])
@pytest.mark.parametrize("op", FACTORS)
def test_every_collective_is_verified_in_gpu_memory(op, comm):
    done = Layout(3, 1).attempt(
        "gradsum-bench", "--op", op, "--comm", comm, "--device=cuda", *SWEEP
    )
    assert done.returncode == 0, done.stderr
    check_sweep([json.loads(line) for line in done.stdout.splitlines()], op)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("reduce", "rank 0 got a wrong sum at element 29999"),
        ("reduce-scatter", "rank 2 got a wrong sum at element 9999"),
        *(
            (op, "rank 2 got a wrong value at element 29999")
            for op in ("broadcast", "allgather", "all-to-all", PAIR)
        ),
    ],
)
def test_one_wrong_bit_fails_every_collective(op, message):
    done = run(*JOB, "faulty-bench", "--op", op, "--bytes", "120000", "--iters", "1", "--json")
    assert (done.returncode, json.loads(done.stdout)["verified"]) == (1, False)
    assert f"{message} in round 0" in done.stderr


def test_iterations_are_added_until_they_fill_the_time_and_each_can_be_reported():
    words = [*JOB, "gradsum-bench", "--bytes", "4K", "--iters", "1", "--min-time", "1", "--json"]
    began = time.time()
    results = results_of(*words, "--each")
    ends = [each["unix_ms"] / 1e3 for each in results]
    assert ends == sorted(ends) and began + 1 <= ends[-1] <= time.time()
    assert {each["iters"] for each in results} == {1}
    assert results_of(*words)[0]["iters"] > 1


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
def test_sums_of_every_type_are_verified(dtype):
    result = result_of(*JOB, "gradsum-bench", "--bytes", "200008", "--dtype", dtype, "--iters", "2")
    assert result["verified"] is True
    assert 0 < result["min_s"] <= result["median_s"] <= result["max_s"]
    assert (result["dtype"], result["bytes"], result["ranks"]) == (dtype, 200008, 3)
    assert result["environment"]["DMLC_NUM_SERVER"] == "1"
    assert not [name for name in result["environment"] if "SECRET" in name or "KEY" in name]


@pytest.mark.parametrize("size", ["40", "200008"])
def test_a_sum_divided_among_names_is_verified(size):
    result = result_of(*JOB, "gradsum-bench", "--bytes", size, "--named", "--tensors", "37")
    assert (result["verified"], result["tensors"]) == (True, 37)


@pytest.mark.parametrize("wire", ["bf16", "fp16", "int8"])
def test_sums_in_every_wire_format_are_verified(wire):
    result = result_of(*JOB, "gradsum-bench", "--bytes", "200008", "--wire", wire, "--iters", "2")
    assert (result["verified"], result["wire"]) == (True, wire)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "words",
    [
        "--wire onebit --bytes 200008",
        "--wire topk --bytes 200008 --named --tensors 7",
        pytest.param("--wire onebit --model resnet-50 --scale 0.002", marks=pytest.mark.slow),
    ],
)
def test_sums_with_error_feedback_are_verified(words):
    assert result_of(*JOB, "gradsum-bench", *words.split())["verified"] is True


@pytest.mark.sanitize
def test_one_wrong_block_with_error_feedback_fails_the_run():
    done = run(*JOB, "faulty-bench", "--bytes", "4352", "--named", "--wire", "onebit")
    assert done.returncode == 1
    assert "rank 2 got a wrong sum in a message's 1024 elements from 1024 on" in done.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize("wire", ["exact", "int8"])
def test_one_wrong_bit_on_one_rank_fails_the_run(wire):
    done = run(*JOB, "faulty-bench", "--bytes", "1M", "--named", "--wire", wire, "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["verified"] is False
    assert "rank 2 got a wrong sum at element 262143 in round 1" in done.stderr


def test_a_job_of_one_needs_no_launcher():
    done = run("gradsum-bench", "--bytes", "4K", "--named")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("gradsum push_pull of 4096 bytes of f32 on 1 rank: median ")
    assert done.stdout.endswith(", verified\n")


@pytest.fixture(params=["mpi", "gloo"])
def baseline(request, build):
    """The bench's command over that library, on three ranks."""
    comm = request.param
    if not (build / f"worker/apps/baselines/modules/{comm}.so").exists():
        pytest.skip(f"the build has no {comm}.so; configure it with -D{comm}=enabled")
    if comm == "mpi" and not shutil.which("mpirun"):
        pytest.skip("Open MPI's mpirun is not installed")
    return [*(MPIRUN if comm == "mpi" else JOB), "gradsum-bench", "--comm", comm]


@pytest.mark.parametrize(
    "what",
    [
        *(f"--bytes 200008 --dtype {dtype}" for dtype in DTYPES),
        "--bytes 0",
        "--model resnet-50 --scale 0.01 --compute-ms 20 --schedule fifo",
    ],
)
def test_a_baseline_is_timed_and_verified_in_the_same_way(baseline, what):
    result = result_of(*baseline, *what.split(), "--iters", "2")
    assert (result["comm"], result["ranks"], result["verified"]) == (baseline[-1], 3, True)
    assert result["local_size"] == (3 if baseline[-1] == "mpi" else 1)


@pytest.mark.parametrize("op", FACTORS)
def test_a_baseline_has_every_collective(baseline, op):
    check_sweep(results_of(*baseline, "--op", op, *SWEEP), op)


def test_a_rank_that_fails_ends_a_baselines_run(baseline):
    script = '[ ${OMPI_COMM_WORLD_RANK:-$RANK} != 1 ] || set -- "$@" --bytes 8000000000G; exec "$@"'
    done = run(*baseline[:-3], "sh", "-c", script, "sh", *baseline[-3:])
    assert (done.returncode, done.stdout) == (1, "")
    assert "out of memory" in done.stderr


def test_the_bench_needs_no_baselines_library(tmp_path):
    program = shutil.copy(shutil.which("gradsum-bench"), tmp_path)
    assert "libmpi" not in subprocess.check_output(["ldd", program], text=True)
    assert "build gradsum with -Dmpi=enabled" in run(program, "--comm", "mpi").stderr


@pytest.mark.sanitize
@pytest.mark.parametrize("named", [[], ["--named"]])
def test_a_sweep_gives_each_size_with_its_bus_bandwidth(named):
    sweep = ["--min-bytes", "8", "--max-bytes", "1M", "--factor", "32", "--iters", "2", *named]
    done = run(*JOB, "gradsum-bench", *sweep, "--json")
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [each["bytes"] for each in results] == [8, 256, 8192, 262144]
    for each in results:
        assert each["verified"] is True
        rate = each["bytes"] / each["median_s"]
        assert each["algbw_bytes_per_s"] == pytest.approx(rate, rel=1e-4)
        assert each["busbw_bytes_per_s"] == pytest.approx(rate * 4 / 3, rel=1e-4)


def test_a_sweep_marks_the_wrong_size_and_fails_though_later_ones_are_right():
    done = run(*JOB, "faulty-bench", "--max-bytes", "4K", "--named", "--iters", "2")
    assert done.returncode == 1
    title, columns, *rows = (line.split() for line in done.stdout.splitlines())
    assert title[:3] == ["#", "gradsum", "push_pull"] and "busbw" in columns
    assert [(row[0], row[1], row[5]) for row in rows] == [
        ("1024", "256", "WRONG"),
        ("2048", "512", "verified"),
        ("4096", "1024", "verified"),
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize("schedule", ["priority", "fifo"])
def test_a_replay_is_verified_and_says_that_its_compute_is_simulated(schedule):
    replay = ["--model", "bert-large", "--scale", "0.001", "--compute-ms", "90", "--iters", "2"]
    result = result_of(*JOB, "gradsum-bench", *replay, "--schedule", schedule)
    assert result["verified"] is True
    assert (result["schedule"], result["tensors"]) == (schedule, 398)
    assert (result["compute"], result["compute_s"]) == ("simulated", 0.09)
    assert result["bytes"] == pytest.approx(4 * 336_226, rel=0.001)
    assert result["min_s"] >= 0.0899


def test_a_replay_in_words_says_so_too():
    done = run("gradsum-bench", "--model", "vgg-16", "--scale", "1e-6", "--compute-ms", "1.5")
    assert done.returncode == 0, done.stderr
    assert "vgg-16 by priority with 1.5 ms of simulated compute, 32 tensors" in done.stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--bytes", "6"], 2, "--bytes must be a multiple of 4 for f32"),
        (["--min-bytes", "6"], 2, "--min-bytes must be a multiple of 4 for f32"),
        (["--min-bytes", "0"], 2, "--min-bytes must be above 0"),
        (["--min-bytes", "2M", "--max-bytes", "1M"], 2, "at most --max-bytes, 1048576"),
        (["--bytes", "1M", "--factor", "4"], 2, "give only one of --bytes, --model and"),
        (["--bytes", "1M", "--model", "vgg-16"], 2, "give only one of --bytes, --model and"),
        (["--compute-ms", "0"], 2, "need a --model"),
        (["--model", "gpt"], 2, "bert-base|bert-large|transformer-xl|resnet-50|vgg-16"),
        (["--model", "vgg-16", "--scale", "0"], 2, "--scale takes a number from"),
        (["--model", "vgg-16", "--comm", "nccl"], 2, "has no priorities; add --schedule fifo"),
        (["--wire", "int8", "--dtype", "f16"], 2, "--wire int8 needs --dtype f32"),
        (["--wire", "int8", "--comm", "nccl"], 2, "--comm nccl has no --wire"),
        (["--wire", "topk", "--op", "reduce"], 2, "--wire topk needs --op allreduce and --device"),
        (["--op", PAIR, "--wire", "bf16"], 2, "has no --wire, which is for sums"),
        (["--op", "allgather", "--named"], 2, "--op allgather has no --named or --model"),
        (["--op", PAIR, "--bytes", "8000000000G"], 1, "out of memory"),
        (["--tensors", "2"], 2, "--tensors needs --named"),
        (["--iters", "0"], 2, "--iters takes a whole number from 1"),
        (["--comm", "mpi", "--named"], 2, "--comm mpi has no --named"),
        (["--bytes", "8000000000G"], 1, "out of memory for 8589934592000000000 bytes"),
    ],
)
def test_impossible_requests_are_refused(words, status, message):
    done = run("gradsum-bench", *words)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
