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
TANH = Shape(50, 64, 1, 1, 64, hidden_act="gelu_new")
PRECISIONS = ["fp32", "bf16", "fp16"]


def train(folder, *options, shape=SMALL, lengths=(9, 20), steps=1, **variables):
    """`lengths` are those of every batch, or a function that gives a step's."""
    folder.mkdir(exist_ok=True)
    of_step = lengths if callable(lengths) else lambda _: list(lengths)
    batches = [random_batch(of_step(step), shape.vocab_size, step) for step in range(steps)]
    write_case(folder / "case", shape, batches)
    command = ["model-throughput", "--case", folder / "case", *options]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def calls_in(folder):
    [trace] = folder.glob("*.trace")
    return Counter(line.split()[0] for line in trace.read_text().splitlines())


def backend_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[0])["backend"]


def compare_with_cpu(precision, *options):
    command = ["test-bert-cuda", "--precision", precision, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"in {precision}" in result.stdout and "[       OK ]" in result.stdout


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_operation_and_the_whole_model_match_the_cpu(precision):
    compare_with_cpu(precision)


@pytest.mark.parametrize(
    ("precision", "tests"),
    [
        *((precision, "fused_gelu") for precision in PRECISIONS),
        ("fp32", "test_model_follows*"),
        *(pytest.param(precision, "test_*", marks=pytest.mark.slow) for precision in PRECISIONS),
    ],
)
def test_they_match_it_with_graphs_and_fused_gelu(precision, tests):
    compare_with_cpu(precision, "--cuda-graphs", "--fused-gelu", "--only", tests)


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
        (["--fused-gelu"], {}, "this model has the exact one; leave it out, or"),
        (["--fused-gelu"], {"shape": TANH, "GPU_DOUBLE_NO_GELU": 1}, "leave out --fused-gelu"),
        (["--fused-gelu", "--device", "cpu"], {"shape": TANH}, "--fused-gelu needs a GPU"),
        (["--cuda-graphs", "--device", "cpu"], {}, "--cuda-graphs needs a GPU"),
        (
            ["--cuda-graphs", "--precision", "fp32"],
            {"steps": 2, "GPU_DOUBLE_NO_GRAPHS": 1},
            "making a graph for --cuda-graphs failed: out of memory",
        ),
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
        return calls_in(folder)

    one_step = calls(2) - calls(1)
    assert one_step["cublasLtMatmul"] == 3 * (4 + 2 + 2)
    assert one_step["cudaStreamSynchronize"] == 1
    assert not [name for name in one_step if re.search("[aA]lloc|Free|Create|DeviceSync", name)]


def with_and_without_graphs(folder, **arguments):
    """The calls of both runs. The doubles' sums ignore the padding's zeros, so losses are equal."""
    losses, calls = [], []
    for name, options in ("graphs", ["--cuda-graphs"]), ("plain", []):
        result = train(folder / name, *options, GPU_DOUBLE_TRACE=folder / name, **arguments)
        backend_of(result)
        losses.append([json.loads(line)["loss"] for line in result.stdout.splitlines()[1:]])
        calls.append(calls_in(folder / name))
    assert losses[0] == losses[1] and len(set(losses[0])) == arguments["steps"]
    return calls


def test_batches_of_different_sizes_replay_the_same_graphs(tmp_path):
    lengths = [[9, 20], [30, 1, 5], [2], [33, 31], [7, 8]]
    graphs, plain = with_and_without_graphs(tmp_path, lengths=lengths.__getitem__, steps=5)
    assert (graphs["cudaGraphInstantiateWithFlags"], graphs["cudaGraphLaunch"]) == (2, 2 * 4)
    assert graphs["cudaGraphDestroy"] == graphs["cudaGraphExecDestroy"] == 2
    assert plain["cublasLtMatmul"] - graphs["cublasLtMatmul"] == 3 * 3 * 4
    assert "cudaGraphLaunch" not in plain


@pytest.mark.parametrize(
    "lengths", [[[60, 60], [50, 50], [120]], [[30], [40], [2] * 20]], ids=["longer", "more"]
)
def test_longer_or_more_sequences_with_as_many_tokens_get_graphs_of_their_own(tmp_path, lengths):
    shape = Shape(50, 8, 1, 1, 8)
    graphs, _ = with_and_without_graphs(tmp_path, shape=shape, lengths=lengths.__getitem__, steps=3)
    assert graphs["cudaGraphLaunch"] == 2


@pytest.mark.slow
def test_graphs_of_the_shape_that_was_used_longest_ago_are_dropped(tmp_path):
    """Sixteen shapes are kept. The first is used again in time, and the second too late."""
    order = [1, 1, 2, 2, *range(3, 17), 1, 17, 1, 2, 2]
    graphs, _ = with_and_without_graphs(
        tmp_path,
        shape=Shape(50, 8, 1, 1, 8),
        lengths=lambda step: [64] * (order[step] - 1) + [40 + step],
        steps=len(order),
    )
    assert graphs["cudaGraphInstantiateWithFlags"] == graphs["cudaGraphExecDestroy"] == 2 * 3
    assert graphs["cudaGraphLaunch"] == 2 * 5


def test_fused_gelu_needs_no_kernel_of_ours_in_the_forward_pass(tmp_path):
    def launches(name, *options):
        options = ("--precision", "fp32", *options)
        backend_of(train(tmp_path / name, *options, shape=TANH, GPU_DOUBLE_TRACE=tmp_path / name))
        return calls_in(tmp_path / name)["cudaLaunchKernel"]

    assert launches("plain") - launches("fused", "--fused-gelu") == 1
