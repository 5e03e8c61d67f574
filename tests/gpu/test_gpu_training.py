"""A tiny BERT on simulated GPUs trains as it does on the CPU, however its gradients are summed."""

import math
import shutil

import pytest

from bert.driver import column, made_up_text, prepare, read_weights, succeed, train_command
from gpu.jobs import Layout

pytestmark = pytest.mark.usefixtures("gpu_doubles")

SMALL = ("--seq-len", 16, "--global-batch", 17, "--steps", 3, "--warmup-steps", 1)
ON_GPU = (*SMALL, "--device", "cuda", "--precision", "fp32")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    if not shutil.which("gradsum-bert"):
        pytest.skip("the build left gradsum-bert out; configure it with -Dbert=enabled")
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "text.txt").write_text(made_up_text(seed=1, documents=40))
    prepare(folder / "text.txt", folder / "corpus", "--vocab-size", 128)
    return folder / "corpus"


@pytest.fixture(scope="module")
def on_cpu(corpus):
    succeed(*train_command(corpus, corpus.parent / "cpu", *SMALL))
    return corpus.parent / "cpu"


@pytest.mark.parametrize("comm", ["gradsum", "nccl"])
@pytest.mark.parametrize("layout", [Layout(2, 2, servers=1), Layout(1, 16)], ids=str)
def test_gpus_follow_the_cpus_loss(tmp_path, corpus, on_cpu, layout, comm):
    output = tmp_path / "model"
    command = train_command(corpus, output, *ON_GPU, "--comm", comm)
    for calls in layout.calls(tmp_path / "traces", *command):
        assert calls["cublasLtMatmul"] > 0
        assert ("ncclAllReduce" in calls) == (comm == "nccl" or layout.machines == 1)
    # The gradient norm would show a wrong divisor, which AdamW hides from the loss.
    for name in ("loss", "gradient_norm"):
        assert column(output, name) == pytest.approx(column(on_cpu, name), rel=1e-5), name
    assert math.dist(read_weights(output), read_weights(on_cpu)) < 1e-3


@pytest.mark.parametrize("comm", ["gradsum", "nccl"])
def test_overlap_and_a_16_bit_wire_stay_near_the_cpus_loss(tmp_path, corpus, comm):
    options = ("--global-batch", 2, "--clip-norm", 0)
    succeed(*train_command(corpus, tmp_path / "cpu", *SMALL, *options))
    lossy = (*ON_GPU, *options, "--comm", comm, "--overlap", "--wire", "bf16")
    Layout(2, 1).calls(tmp_path / "traces", *train_command(corpus, tmp_path / "gpu", *lossy))
    for name in ("loss", "gradient_norm"):
        expected = column(tmp_path / "cpu", name)
        assert column(tmp_path / "gpu", name) == pytest.approx(expected, rel=2e-3), name
    assert math.dist(read_weights(tmp_path / "gpu"), read_weights(tmp_path / "cpu")) > 1e-3


@pytest.mark.parametrize("comm", ["gradsum", "nccl"])
def test_rank_that_dies_inside_nccl_ends_the_training(tmp_path, corpus, comm):
    command = train_command(corpus, tmp_path / "model", *ON_GPU, "--global-batch", 2)
    [log] = Layout(1, 2).last_words(tmp_path, *command, "--comm", comm)
    assert "worker 1 " in log and "was lost" in log


def test_nccl_without_a_gpu_is_refused(tmp_path, corpus):
    result = Layout(1, 2).attempt(*train_command(corpus, tmp_path, "--comm", "nccl"))
    assert result.returncode == 1
    assert "--comm nccl needs a GPU, but the model is on the CPU" in result.stderr
