"""A tiny BERT on simulated GPUs trains as it does on the CPU, however its gradients are summed.
The bundle also runs these tests on a real GPU."""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess

import pytest

from bert.driver import column, made_up_text, prepare, read_weights, succeed, train_command
from bert.train.elastic import Training
from bert.train.trials import Trial
from gpu.jobs import Layout

pytestmark = pytest.mark.usefixtures("gpu_doubles")

SMALL = ("--seq-len", 16, "--global-batch", 17, "--steps", 3, "--warmup-steps", 1)
ON_GPU = (*SMALL, "--device", "cuda", "--precision", "fp32")
GRAPHS_AND_GELU = ("--cuda-graphs", "--gelu", "tanh", "--fused-gelu")
IN_BUNDLE = "GRADSUM_TEST_DEVICE" in os.environ
ON_HARDWARE = os.environ.get("GRADSUM_TEST_DEVICE") == "cuda"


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
    Layout(2, 1).succeed(*train_command(corpus, tmp_path / "gpu", *lossy))
    for name in ("loss", "gradient_norm"):
        expected = column(tmp_path / "cpu", name)
        assert column(tmp_path / "gpu", name) == pytest.approx(expected, rel=2e-3), name
    assert math.dist(read_weights(tmp_path / "gpu"), read_weights(tmp_path / "cpu")) > 1e-3


@pytest.fixture
def narrow(tmp_path):
    """Options for a model that is quick to simulate."""
    shape = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 32}
    (tmp_path / "narrow.json").write_text(json.dumps(shape | {"num_hidden_layers": 2}))
    return "--model-config", tmp_path / "narrow.json"


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(2, 1), ("--overlap", "--precision", "fp16")),
        pytest.param(Layout(1, 1), ("--optimizer", "lamb"), marks=pytest.mark.slow),
        pytest.param(Layout(2, 2, servers=1), ("--overlap",), marks=pytest.mark.slow),
        pytest.param(Layout(2, 1), ("--comm", "nccl"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_graphs_freeze_nothing_that_changes(tmp_path, corpus, narrow, layout, options):
    """The rate, dropout, batches and their lengths all change, and held-out passes come between."""
    recipe = (*ON_GPU, *narrow, "--steps", 5, "--global-batch", 5, "--micro-batch", 2, *options)
    recipe += ("--long-seq-len", 32, "--long-steps", 2, "--long-global-batch", 4)
    recipe += ("--held-out", corpus, "--held-out-every", 2, "--held-out-samples", 2)
    plain, graphs = tmp_path / "plain", tmp_path / "graphs"
    layout.succeed(*train_command(corpus, plain, *recipe))
    layout.succeed(*train_command(corpus, graphs, *recipe, "--cuda-graphs"))
    # The real cuBLASLt may add in another order when the padding changes a product's shape.
    slack = (5e-3 if "fp16" in options else 1e-4) if ON_HARDWARE else 0
    for name in ("loss", "held_out_loss"):
        assert column(graphs, name) == pytest.approx(column(plain, name), rel=slack, abs=0), name
    size = math.hypot(*read_weights(plain))
    assert math.dist(read_weights(graphs), read_weights(plain)) <= slack * size


@pytest.mark.parametrize(
    "options",
    [
        GRAPHS_AND_GELU,
        pytest.param(("--wire", "fp16", *GRAPHS_AND_GELU), marks=pytest.mark.slow),
        pytest.param(("--wire", "int8"), marks=pytest.mark.slow),
        pytest.param(("--overlap", "--long-seq-len", 32), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_two_gpus_follow_two_cpus_and_leave_a_trace(tmp_path, corpus, narrow, options):
    recipe = (*SMALL, *narrow, "--global-batch", 4)
    shared = [word for word in options if word not in ("--cuda-graphs", "--fused-gelu")]
    cpu, gpu, layout = tmp_path / "cpu", tmp_path / "gpu", Layout(2, 1, servers=1)
    layout.succeed(*train_command(corpus, cpu, *recipe, *shared))
    tracing = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path, "BYTEPS_TRACE_START_STEP": 1}
    layout.succeed(*train_command(corpus, gpu, *ON_GPU, *recipe, *options), **tracing)
    slack = 1e-3 if "--wire" in options or (ON_HARDWARE and "--fused-gelu" in options) else 1e-5
    for name in ("loss", "gradient_norm"):
        assert column(gpu, name) == pytest.approx(column(cpu, name), rel=slack), name
    assert "layer.1" in (tmp_path / "1/comm.json").read_text()
    subprocess.run(["gradsum", "trace", "."], cwd=tmp_path, check=True, timeout=60)


@pytest.mark.parametrize("wire", ["onebit", pytest.param("topk", marks=pytest.mark.slow)])
def test_two_gpus_with_error_feedback_follow_two_cpus(tmp_path, corpus, narrow, wire):
    recipe = (*SMALL, *narrow, "--global-batch", 2, "--wire", wire)
    cpu, gpu, layout = tmp_path / "cpu", tmp_path / "gpu", Layout(2, 1)
    layout.succeed(*train_command(corpus, cpu, *recipe))
    layout.succeed(*train_command(corpus, gpu, *ON_GPU, *recipe))
    assert column(gpu, "loss") == pytest.approx(column(cpu, "loss"), rel=1e-3)
    assert column(gpu, "gradient_norm") == pytest.approx(column(cpu, "gradient_norm"), rel=0.02)


@pytest.mark.parametrize(
    ("share", "options"),
    [
        pytest.param("cpu", (), marks=pytest.mark.slow),
        ("nccl", ()),
        pytest.param("nccl", ("--overlap", "--cuda-graphs"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_either_worker_share_trains_with_a_spare(tmp_path, corpus, narrow, share, options):
    recipe = (*SMALL, *narrow, "--global-batch", 7, "--clip-norm", 0)
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    succeed(*train_command(corpus, cpu, *recipe))
    # With larger chunks, so small a model would not be shared with NCCL.
    sizes = {
        "BYTEPS_PARTITION_BYTES": "16K",
        "GRADSUM_CHUNK_BYTES": "1K",
        "GRADSUM_WINDOW_BYTES": "16K",
    }
    command = train_command(corpus, gpu, *ON_GPU, *recipe, *options)
    tracing = {} if IN_BUNDLE else {"GPU_DOUBLE_TRACE": tmp_path}
    Layout(3, 2, servers=1).succeed(*command, GRADSUM_WORKER_SHARE=share, **sizes, **tracing)
    for name in ("loss", "gradient_norm"):
        assert column(gpu, name) == pytest.approx(column(cpu, name), rel=1e-5), name
    if tracing:
        calls = "".join(trace.read_text() for trace in tmp_path.glob("*.trace"))
        assert ("ncclAllReduce" in calls) == (share == "nccl")
        assert "ncclReduceScatter" in calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("alone", ("--precision", "fp16")),
        ("run", ("--overlap", "--wire", "bf16")),
        ("run", ("--overlap", *GRAPHS_AND_GELU)),
    ],
    ids=str,
)
def test_ctrl_c_saves_a_checkpoint_that_resumes_to_the_same_bits(tmp_path, corpus, layout, options):
    trial = Trial(tmp_path / "trial", corpus, corpus, layout, ("--device", "cuda", *options), None)
    with trial.started(on_terminal=True) as run:
        run.reach(3)
        os.write(run.terminal, b"\x03")
        assert run.finish() in (128 + signal.SIGINT, -signal.SIGINT), run.log
    trial.assert_resumes_exactly()


@pytest.mark.parametrize("comm", ["gradsum", "nccl"])
def test_rank_that_dies_inside_nccl_ends_the_training(tmp_path, corpus, comm):
    command = train_command(corpus, tmp_path / "model", *ON_GPU, "--global-batch", 2)
    [log] = Layout(1, 2).last_words(tmp_path, *command, "--comm", comm)
    assert "worker 1 " in log and "was lost" in log


def test_nccl_without_a_gpu_is_refused(tmp_path, corpus):
    result = Layout(1, 2).attempt(*train_command(corpus, tmp_path, "--comm", "nccl"))
    assert result.returncode == 1
    assert "--comm nccl needs a GPU, but the model is on the CPU" in result.stderr


@pytest.mark.parametrize(
    ("option", "variables", "message"),
    [
        ("--fused-gelu", {}, "this model has the exact one"),
        ("--cuda-graphs", {"GPU_DOUBLE_NO_GRAPHS": 1}, "a graph for --cuda-graphs failed"),
    ],
)
def test_option_that_cannot_work_is_named(tmp_path, corpus, narrow, option, variables, message):
    command = train_command(corpus, tmp_path / "model", *ON_GPU, *narrow, "--global-batch", 1)
    result = Layout(1, 1).attempt(*command, option, **variables)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.skipif(IN_BUNDLE, reason="it starts its machines as the tests of a checkout do")
@pytest.mark.parametrize(
    ("options", "procs"),
    [
        (("--overlap", "--precision", "fp16"), 1),
        pytest.param(("--precision", "fp32"), 2, marks=pytest.mark.slow),
        pytest.param(("--overlap", *GRAPHS_AND_GELU), 1, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_elastic_job_has_the_bits_of_an_undisturbed_one(tmp_path, corpus, narrow, options, procs):
    """In the end, only the replacement has the weights, the moments and the loss scale."""
    recipe = (*narrow, "--device", "cuda", "--seq-len", 16, "--global-batch", 1, *options)
    variables = {"GRADSUM_MIN_WORKERS": 1, "GPU_DOUBLE_DEVICES": procs}
    with contextlib.ExitStack() as cleanup:
        run = Training(cleanup, tmp_path, corpus, 2, *recipe, procs=procs, **variables)
        run.goes_on()
        run.lose(0)
        run.replace()
        run.goes_on()
        run.lose(1)
        run.goes_on()
        run.assert_exact()
