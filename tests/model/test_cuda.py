"""The CUDA back end, with its kernels on the shim and the runtime's doubles."""

import json
import os
import re
import subprocess
from collections import Counter

import pytest

from model.cases import Shape, random_batch, write_case

pytestmark = pytest.mark.usefixtures("gpu_doubles")

SMALL = Shape(50, 64, 1, 1, 64)


def train(folder, *options, shape=SMALL, lengths=(9, 20), steps=1, **variables):
    folder.mkdir(exist_ok=True)
    batches = [random_batch(list(lengths), shape.vocab_size, seed) for seed in range(steps)]
    write_case(folder / "case", shape, batches)
    command = ["model-throughput", "--case", folder / "case", *options]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def backend_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[0])["backend"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_operation_and_the_whole_model_match_the_cpu(precision):
    command = ["test-bert-cuda", "--precision", precision]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"in {precision}" in result.stdout


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, r"GPU 0 .* in bf16"),
        ({"GPU_DOUBLE_ARCHITECTURE": 75}, r"GPU 0 .* in fp16"),
        ({"GPU_DOUBLE_ARCHITECTURE": 61}, r"the CPU .* in fp32"),
        ({"GPU_DOUBLE_DEVICES": 0}, r"the CPU .* in fp32"),
    ],
)
def test_the_best_device_and_precision_are_chosen(tmp_path, variables, expected):
    assert re.fullmatch(expected, backend_of(train(tmp_path, **variables)))


@pytest.mark.parametrize(
    ("options", "variables", "cause"),
    [
        ([], {"GPU_DOUBLE_DEVICES": 0}, "cannot use a GPU: the driver shows no GPU"),
        ([], {"GPU_DOUBLE_ARCHITECTURE": 61}, "has compute capability 6.1"),
        (["--precision", "bf16"], {"GPU_DOUBLE_ARCHITECTURE": 75}, "has no bf16; use fp16"),
        ([], {"GPU_DOUBLE_MEMORY": 1 << 20}, "allocating a workspace failed"),
        ([], {"shape": Shape(50, 256, 1, 1, 64)}, "heads are 256 wide"),
        ([], {"GRADSUM_MODULE_PATH": "", "CUDA_VISIBLE_DEVICES": ""}, "cannot use a GPU: "),
    ],
)
def test_a_gpu_that_cannot_do_the_job_is_a_clear_error(tmp_path, options, variables, cause):
    result = train(tmp_path, "--device", "cuda", *options, **variables)
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_batch_that_does_not_fit_is_told_the_micro_batch_that_would(tmp_path):
    def attempt(sequences):
        return train(tmp_path, lengths=[4] * sequences, GPU_DOUBLE_MEMORY=(4 << 20) + 1_600_000)

    fits = int(re.search(r"a micro-batch of (\d+) would fit", attempt(1000).stderr)[1])
    assert "GPU" in backend_of(attempt(fits))
    assert f"a micro-batch of {fits} would fit" in attempt(fits + 1).stderr


def test_a_step_allocates_nothing_and_waits_for_the_gpu_once(tmp_path):
    def calls(steps):
        folder = tmp_path / str(steps)
        backend_of(train(folder, steps=steps, GPU_DOUBLE_TRACE=folder))
        [trace] = folder.glob("*.trace")
        return Counter(line.split()[0] for line in trace.read_text().splitlines())

    one_step = calls(2) - calls(1)
    assert one_step["cublasLtMatmul"] == 3 * (4 + 2 + 2)
    assert one_step["cudaStreamSynchronize"] == 1
    assert not [name for name in one_step if re.search("[aA]lloc|Free|Create|DeviceSync", name)]
