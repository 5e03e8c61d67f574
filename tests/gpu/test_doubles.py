"""The shim and the doubles accept right CUDA programs and catch wrong ones."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("gpu_doubles")


def probe(case, **variables):
    environment = os.environ | {"GPU_DOUBLE_DEVICES": "2"} | variables
    command = ["doubles-probe", case]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=60, check=False
    )


@pytest.mark.parametrize(
    "case",
    [
        "barrier",
        "vector-store",
        "stream-wait",
        "matrix-product",
        "gelu",
        "same-order",
        "graph",
        "allocation-beside-a-capture",
    ],
)
def test_right_program_passes(case):
    result = probe(case)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "case", ["no-barrier", "no-stream-wait", "short-columns", "odd-auxiliary-columns"]
)
def test_mistake_gives_wrong_data(case):
    assert probe(case).returncode == 1


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("misaligned", ""),
        ("host-reads-device", ""),
        ("past-the-end", "wrote outside an allocation of 28 bytes"),
        ("row-major", "cublasLtMatmul's A: 32 bytes"),
        ("misaligned-auxiliary", "auxiliary matrix is not aligned"),
        ("allocation-in-a-capture", "cudaMalloc was called while a stream was being captured"),
        ("wait-in-a-capture", "cudaStreamSynchronize was called while"),
        ("wait-for-captured-work", "waits for work that was captured"),
        ("different-orders", "ranks issued NCCL calls in different orders"),
    ],
)
def test_mistake_ends_the_process(case, message):
    result = probe(case)
    assert result.returncode < 0
    assert message in result.stderr


def test_a_waiting_stream_holds_others_up_only_in_one_queue():
    assert probe("work-behind-a-gate").returncode == 0
    assert probe("work-behind-a-gate", GPU_DOUBLE_ONE_QUEUE="100").returncode == 1


@pytest.mark.parametrize("case", ["query-during-a-free", "query-during-a-first-launch"])
def test_a_call_that_waits_for_the_gpu_holds_other_threads_up(case):
    assert probe(case, GPU_DOUBLE_ONE_QUEUE="100").returncode == 1
