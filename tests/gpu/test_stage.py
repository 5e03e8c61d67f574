"""Tensors in GPU memory, and --comm nccl in the bench, against the doubles."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest

from gpu.jobs import Layout

pytestmark = pytest.mark.usefixtures("gpu_doubles")

BENCH = ("gradsum-bench", "--bytes", "100000", "--json")
# Rings of a few small partitions, so that an operation reuses its staging many times.
SMALL = {
    "BYTEPS_PARTITION_BYTES": "16K",
    "BYTEPS_SCHEDULING_CREDIT": 2,
    "GRADSUM_WINDOW_BYTES": "16K",
    "GRADSUM_STALL_TIMEOUT": 60,
}
HOST_COPIES = {"cudaMemcpyAsync:DeviceToHost", "cudaMemcpyAsync:HostToDevice"}


@pytest.mark.parametrize(
    ("layout", "scenario"),
    [
        (Layout(1, 1), "collectives"),
        (Layout(2, 1, servers=1), "collectives"),
        (Layout(1, 3), "collectives"),
        (Layout(2, 2, servers=1), "collectives"),
        (Layout(2, 3), "some-collectives"),
        (Layout(1, 16), "some-collectives"),
    ],
    ids=str,
)
def test_every_operation_gives_the_bits_of_the_host_path(layout, scenario):
    layout.succeed("gpu-scenario", scenario, BYTEPS_PARTITION_BYTES="8K")


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2, servers=1), Layout(1, 16)], ids=str)
def test_streams_can_chain_operations_while_named_tensors_travel(layout):
    layout.succeed("gpu-scenario", "chains", BYTEPS_PARTITION_BYTES="32K")


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2, servers=1), Layout(1, 3)], ids=str)
def test_groups_share_a_gpu_whatever_order_ranks_start_them_in(layout):
    layout.succeed("gpu-scenario", "groups", BYTEPS_PARTITION_BYTES="32K")


@pytest.mark.parametrize("queue", [0, 100_000], ids=["many queues", "one queue"])
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2, servers=1)], ids=str)
def test_wait_returns_before_a_peer_has_started_and_the_caller_may_then_free_memory(layout, queue):
    layout.succeed("gpu-scenario", "ahead", GPU_DOUBLE_ONE_QUEUE=queue, **SMALL)


@pytest.mark.parametrize("scenario", ["crossed", "chains", "groups"])
@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2)], ids=str)
def test_no_wait_wedges_a_gpu_with_one_short_queue(layout, scenario):
    layout.succeed("gpu-scenario", scenario, GPU_DOUBLE_ONE_QUEUE=16, **SMALL)


@pytest.mark.parametrize("layout", [Layout(1, 3), Layout(3, 1), Layout(2, 2)], ids=str)
def test_messages_go_between_gpus_through_pinned_memory_that_is_reused(tmp_path, layout):
    for calls in layout.calls(tmp_path, "gpu-scenario", "messages"):
        assert calls["cudaHostAlloc"] <= 3 + 2 + layout.ranks + 1


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2)], ids=str)
def test_failure_after_a_wait_stops_the_stream_and_names_its_cause(tmp_path, layout):
    script = f"""
        trap '' TERM
        cd {tmp_path}
        "$@" 2>log.$RANK
        echo $? >status.$RANK
        until [ $(ls status.* | wc -l) = {layout.ranks} ]; do sleep 0.1; done
    """
    layout.attempt("gpu-scenario", "late-mismatch", script=script, GPU_DOUBLE_ONE_QUEUE=1000)
    for rank in range(layout.ranks):
        log = (tmp_path / f"log.{rank}").read_text()
        assert (tmp_path / f"status.{rank}").read_text() == "1\n", log
        assert re.search("^mismatch: .*max", log, re.MULTILINE), log
        assert "NCCL did not stop" not in log
        for words in "work on the GPU is stopped", "the stream was stopped":
            assert (words in log) == (rank < layout.gpus), log


def test_bits_are_the_same_on_every_rank_whatever_the_window_and_servers():
    lines = Layout(2, 3).succeed("gpu-scenario", "digest", GRADSUM_WINDOW_BYTES="64K")
    lines += Layout(2, 3, servers=2).succeed("gpu-scenario", "digest")
    digests = [line.split()[-1] for line in lines.splitlines()]
    assert digests == digests[:1] * 12


@pytest.mark.parametrize("gpus", [1, 2])
def test_every_wire_format_gives_the_bits_of_the_host_path(gpus):
    Layout(2, gpus, servers=1).succeed("gpu-scenario", "wire", BYTEPS_PARTITION_BYTES=9000)


@pytest.mark.parametrize(("wire", "size"), [("exact", 256), ("bf16", 128), ("int8", 66)])
def test_a_wire_format_shrinks_the_copies_between_gpu_and_host(tmp_path, wire, size):
    bench = ("gradsum-bench", "--bytes", 256_000, "--device", "cuda", "--wire", wire)
    Layout(2, 1).succeed(*bench, GPU_DOUBLE_TRACE=tmp_path)
    lines = Counter(next(tmp_path.glob("*.trace")).read_text().splitlines())
    assert [lines[f"{name} {1000 * size}"] for name in HOST_COPIES] == [6, 6]


def test_one_machine_uses_nccl_and_no_host_copies(tmp_path):
    for calls in Layout(1, 2).calls(tmp_path, *BENCH, "--device", "cuda"):
        assert calls["ncclAllReduce"] == 6
        assert not calls.keys() & HOST_COPIES


def test_one_gpu_a_machine_uses_host_copies_and_no_nccl(tmp_path):
    for calls in Layout(2, 1).calls(tmp_path, *BENCH, "--device", "cuda"):
        assert [calls[name] for name in HOST_COPIES] == [6, 6]
        assert not [name for name in calls if name.startswith("nccl")]


def test_further_operations_neither_allocate_nor_wait_for_the_whole_gpu(tmp_path):
    def counts(iterations):
        command = (*BENCH, "--device", "cuda", "--named", "--iters", iterations)
        return sum(Layout(2, 2).calls(tmp_path / iterations, *command), start=Counter())

    few, many = counts("2"), counts("12")
    assert many["ncclReduceScatter"] - few["ncclReduceScatter"] == 40
    assert many["ncclAllGather"] - few["ncclAllGather"] == 40
    for name in ("cudaMalloc", "cudaHostAlloc", "cudaFree"):
        assert many[name] == few[name] > 0, name
    assert many["cudaEventCreateWithFlags"] <= 4 * (4 + 12 + 2)
    assert "cudaDeviceSynchronize" not in many


@pytest.mark.parametrize("layout", [Layout(2, 2), Layout(1, 16)], ids=str)
def test_nccl_is_timed_and_verified_in_the_same_way(layout):
    result = json.loads(layout.succeed(*BENCH, "--comm", "nccl", NCCL_ALGO="Ring"))
    assert (result["comm"], result["device"], result["verified"]) == ("nccl", "cuda", True)
    assert (result["ranks"], result["environment"]["NCCL_ALGO"]) == (layout.ranks, "Ring")


@pytest.mark.parametrize(
    ("layout", "comm", "habit"),
    [
        (Layout(1, 3), "gradsum", None),
        (Layout(2, 2, servers=1), "gradsum", None),
        (Layout(1, 2), "gradsum", "GPU_DOUBLE_ABORT_HANGS"),
        (Layout(1, 2), "gradsum", "GPU_DOUBLE_NOTICES_DEATH"),
        (Layout(2, 2), "nccl", None),
        (Layout(1, 2), "nccl", "GPU_DOUBLE_NOTICES_DEATH"),
    ],
    ids=str,
)
def test_rank_that_dies_inside_nccl_is_named_by_the_others(tmp_path, layout, comm, habit):
    command = (*BENCH, "--device", "cuda", "--comm", comm)
    for log in layout.last_words(tmp_path, *command, **({habit: 1} if habit else {})):
        assert f"worker {layout.ranks - 1} " in log and "was lost" in log
        assert ("NCCL did not stop" in log) == (habit == "GPU_DOUBLE_ABORT_HANGS")


@pytest.mark.parametrize("layout", [Layout(1, 3), Layout(2, 2), Layout(2, 1)], ids=str)
def test_no_stream_goes_on_with_a_wrong_sum_when_a_rank_dies(tmp_path, layout):
    for log in layout.last_words(tmp_path, "gpu-scenario", "death"):
        assert f"worker {layout.ranks - 1} " in log and "was lost" in log


def test_every_groups_nccl_is_aborted_before_their_shared_streams_are_awaited(tmp_path):
    [log] = Layout(1, 2).last_words(
        tmp_path, "gpu-scenario", "death-in-group", GPU_DOUBLE_TRACE=tmp_path
    )
    assert "worker 1 " in log and "was lost" in log
    calls = "".join(trace.read_text() for trace in tmp_path.glob("*.trace"))
    order = re.findall("ncclCommAbort|cudaStreamQuery", calls)
    assert order[:3] == ["ncclCommAbort", "ncclCommAbort", "cudaStreamQuery"]


def test_rank_that_aborts_nccl_first_gives_the_others_no_wrong_sum():
    script = '[ $RANK != 1 ] || export GPU_DOUBLE_STICKS_IN_CALL=2; exec "$@"'
    result = Layout(1, 2).attempt("gpu-scenario", "early-abort", script=script)
    assert result.returncode == 1, result.stderr
    assert "aborted: the news came early" in result.stderr
    # Its news is planted, so it does not wait for the scheduler, which may first hear of its exit.
    assert re.search(r"worker 1 \(.*\) (ended the job|was lost)", result.stderr)


@pytest.mark.parametrize("layout", [Layout(1, 2), Layout(2, 2)], ids=str)
def test_program_may_call_nccl_itself_once_it_has_waited(layout):
    layout.succeed("gpu-scenario", "beside-nccl")


def test_a_thread_without_a_context_makes_none_on_another_gpu(tmp_path):
    Layout(1, 2).succeed("gpu-scenario", "new-thread", GPU_DOUBLE_TRACE=tmp_path)
    traces = [trace.read_text() for trace in tmp_path.glob("*.trace")]
    assert sorted(sorted(set(re.findall(r"cudaSetDevice (\d)", text))) for text in traces) == [
        ["0"],
        ["1"],
    ]


def test_gpu_memory_passed_as_host_memory_is_refused_and_the_job_goes_on():
    Layout(2, 1).succeed("gpu-scenario", "wrong-memory")


def test_trace_points_to_a_slowed_rank(tmp_path):
    bench = ("gradsum-bench", "--device", "cuda", "--model", "vgg-16", "--scale", 0.001)
    script = 'exec "$@" --iters 1 --compute-ms $((RANK * 1000))'
    variables = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path, "BYTEPS_TRACE_START_STEP": 2}
    done = Layout(2, 1).attempt(*bench, script=script, **variables)
    assert done.returncode == 0, done.stderr
    findings = subprocess.check_output(["gradsum", "trace", "."], cwd=tmp_path, text=True)
    assert findings.endswith("The others waited longest for rank 1.\n")


def test_wrong_buffers_are_refused_and_the_job_goes_on():
    Layout(1, 2).succeed("gpu-scenario", "refusals")


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        (("gpu-scenario", "first-use"), {"GPU_DOUBLE_DEVICES": 0}, "there is no usable GPU"),
        (("gpu-scenario", "first-use"), {}, "is in host memory"),
        ((*BENCH, "--device", "cuda"), {"GPU_DOUBLE_DEVICES": 1}, "does another rank use GPU 0"),
        ((*BENCH, "--comm", "nccl"), {"GPU_DOUBLE_DEVICES": 1}, "does another rank use GPU 0"),
        (
            (*BENCH, "--device", "cuda"),
            {"GPU_DOUBLE_MEMORY": 1 << 20},
            "cannot get 64.0 MiB of GPU memory for staging",
        ),
        (
            (*BENCH, "--device", "cuda"),
            {"GPU_DOUBLE_NCCL_VERSION": 21403},
            "has loaded NCCL 2.14, but gradsum needs 2.18",
        ),
        (
            ("gpu-scenario", "digest"),
            {"GPU_DOUBLE_CAPTURES": 1},
            "bad argument: an operation cannot be captured in a CUDA graph",
        ),
    ],
)
def test_unusable_gpu_is_explained(command, variables, message):
    result = Layout(1, 2).attempt(*command, **variables)
    assert result.returncode == 1
    assert message in result.stderr


def first_use(program="gpu-scenario", **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        [program, "first-use"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    return done.stderr


def test_real_module_is_found_in_the_build_tree_and_says_when_there_is_no_gpu():
    assert "there is no usable GPU" in first_use(GRADSUM_MODULE_PATH="", CUDA_VISIBLE_DEVICES="")


def test_moved_program_finds_the_modules_beside_it_and_not_the_build_trees(tmp_path, build):
    program = shutil.copy(shutil.which("gpu-scenario"), tmp_path)
    assert f"stage.so is not in {tmp_path}/gradsum, " in first_use(program, GRADSUM_MODULE_PATH="")
    (tmp_path / "gradsum").symlink_to(build / "tests/gpu/modules")
    assert "is in host memory" in first_use(program, GRADSUM_MODULE_PATH="")


def test_foreign_modules_are_refused(tmp_path, build):
    module = tmp_path / "stage.so"
    path = f"{tmp_path}/missing::{tmp_path}"
    module.write_text("not a library")
    assert f"cannot load {module}" in first_use(GRADSUM_MODULE_PATH=path)

    module.unlink()
    module.symlink_to(build / "tests/gpu/libgpu_doubles.so")
    assert "is not a gradsum module" in first_use(GRADSUM_MODULE_PATH=path)

    module.unlink()
    module.symlink_to(build / "worker/cuda/buffers.so")
    assert "is from another build" in first_use(GRADSUM_MODULE_PATH=path)

    version = subprocess.check_output(["gradsum", "--version"]).split()[-1]
    other = module.read_bytes().replace(version + b"\0", b"9" * len(version) + b"\0")
    module.unlink()
    module.write_bytes(other)
    assert "is from gradsum 99999" in first_use(GRADSUM_MODULE_PATH=path)
