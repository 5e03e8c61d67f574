"""`gradsum-bert train` across ranks: any layout trains the same model, or all say why not."""

import math
import os
import shlex

import pytest

from bert.driver import (
    attempt,
    column,
    job,
    prepare,
    read_metrics,
    read_weights,
    succeed,
    train_command,
)
from bert.upheavals import ENDLESS, steps_done, train_through_upheavals

COMPARED = ("loss", "mlm_loss", "gradient_norm", "held_out_loss")


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus, held_out):
    """Seven sequences a step, with dropout, divide evenly among none of the layouts."""

    def start(launcher, *options):
        output = tmp_path_factory.mktemp("run")
        usual = ("--global-batch", 7, "--steps", 6, "--held-out", held_out, "--held-out-every", 3)
        succeed(*launcher, *train_command(corpus, output, *usual, *options))
        return output

    return start


@pytest.fixture(scope="module")
def alone(run):
    return run([])


def assert_same_training(output, expected):
    """The gradient norm would show a wrong divisor, which AdamW hides from the loss."""
    for name in COMPARED:
        assert column(output, name) == pytest.approx(column(expected, name), rel=1e-5), name
    assert math.dist(read_weights(output), read_weights(expected)) < 1e-3


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        pytest.param([], ("--micro-batch", 2), id="accumulated"),
        pytest.param(job(2, 0), (), id="2+0"),
        pytest.param(job(3, 1), ("--micro-batch", 2), id="3+1-accumulated"),
        pytest.param(job(1, 0, procs=2), (), id="one-machine"),
        pytest.param(job(2, 2, procs=2), (), id="2x2+2"),
    ],
)
def test_every_layout_trains_the_same_model(run, alone, launcher, options):
    assert_same_training(run(launcher, *options), alone)


def test_ranks_without_a_sample_still_take_part(run):
    small = ("--global-batch", 2, "--held-out-samples", 1)
    assert_same_training(run(job(3, 1), *small), run([], *small))


def test_an_epoch_on_three_ranks_sees_every_sample_once(tmp_path):
    """The lengths are powers of two, so the bits of a step's token count name its samples."""
    (tmp_path / "text.txt").write_text("\n\n".join("a " * 2**bit for bit in range(1, 9)))
    prepare(tmp_path / "text.txt", tmp_path / "data", "--vocab-size", 32)
    options = ("--seq-len", 260, "--global-batch", 4, "--steps", 6)
    succeed(*job(3, 1), *train_command(tmp_path / "data", tmp_path / "run", *options))
    steps = [
        round(4 * (line["tokens_per_s"] / line["sequences_per_s"] - 3))
        for line in read_metrics(tmp_path / "run")
    ]
    assert [tokens.bit_count() for tokens in steps] == [4] * 6
    assert [a | b for a, b in zip(steps[::2], steps[1::2], strict=True)] == [0b111111110] * 3
    assert len(set(steps)) > 2, "each epoch has its own order"


def test_two_runs_give_the_same_bits_whatever_the_servers(run):
    first, second = run(job(3, 2)), run(job(3, 0))
    assert read_weights(first) == read_weights(second)
    assert column(first, "loss") == column(second, "loss")


@pytest.mark.threads
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options",
    [(), ("--optimizer", "lamb", "--micro-batch", 2), ("--order", "fifo", "--no-next-sentence")],
)
def test_overlap_without_clipping_gives_the_bits_of_the_plain_loop(run, options):
    plain = run(job(2, 1), "--clip-norm", 0, *options)
    overlapped = run(job(2, 1), "--clip-norm", 0, "--overlap", *options)
    assert read_weights(overlapped) == read_weights(plain)
    for name in COMPARED:
        assert column(overlapped, name) == pytest.approx(column(plain, name), rel=1e-7), name
    assert all(0 < share < 1 for share in column(overlapped, "wait_share")[1:3])


@pytest.mark.parametrize("wire", ["bf16", "fp16", "int8"])
def test_a_lossy_wire_stays_near_the_exact_run(run, alone, wire):
    lossy = run(job(2, 1), "--wire", wire)
    assert column(lossy, "loss") == pytest.approx(column(alone, "loss"), rel=1e-2)
    assert math.dist(read_weights(lossy), read_weights(alone)) > 1e-3


def test_losing_and_gaining_servers_changes_no_bit(tmp_path, corpus, netlab):
    shaken, options = tmp_path / "shaken", (*ENDLESS, "--overlap", "--wire", "int8")
    command = train_command(corpus, shaken, *options)
    train_through_upheavals(netlab(hosts=7, rate="100mbit"), command, shaken, 3, 3, gap=2)
    steps = steps_done(shaken)
    succeed(*job(3, 0), *train_command(corpus, tmp_path / "calm", *options, "--steps", steps))
    assert read_weights(shaken / f"checkpoint-{steps}") == read_weights(tmp_path / "calm")


def test_only_ranks_that_have_peers_wait_for_communication(run, alone):
    assert set(column(alone, "wait_share")) == {0}
    assert all(0 < share < 1 for share in column(run(job(2, 1)), "wait_share"))


def test_ranks_on_one_computer_divide_its_cores(tmp_path, corpus):
    cores = os.cpu_count()
    if cores > 8:
        pytest.skip("this takes a worker for each core, and there are too many")
    command = train_command(corpus, tmp_path)
    log = succeed("env", "-u", "OPENBLAS_NUM_THREADS", *job(cores, 0), *command).stderr
    assert "the CPU (1 thread)" in log


def causes(tmp_path, corpus, *odd_options, odd_rank=1):
    """Runs three ranks, one of them with other options. Returns what each said as it failed."""
    command = shlex.join(map(str, train_command(corpus, tmp_path / "out")))
    script = f"""
        [ $DMLC_WORKER_ID = {odd_rank} ] || set --
        {command} "$@" 2>"{tmp_path}/log.$DMLC_WORKER_ID"
        echo $? >"{tmp_path}/status.$DMLC_WORKER_ID"
    """
    assert attempt(*job(3, 1), "sh", "-c", script, "sh", *odd_options).returncode != 0
    assert [(tmp_path / f"status.{rank}").read_text() for rank in range(3)] == ["1\n"] * 3
    assert not (tmp_path / "out/model.safetensors").exists()
    return [(tmp_path / f"log.{rank}").read_text() for rank in range(3)]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--seed", 9), "rank 1 has --seed 9, but rank 0 has --seed 0"),
        (("--steps", 40), "rank 1 has --steps 40, but rank 0 has --steps 4"),
        (("--learning-rate", 0.01), "rank 1 has --learning-rate 0.01, but"),
        (("--data", "no-such-folder"), "no-such-folder is not a corpus"),
    ],
)
def test_one_ranks_mistake_is_named_by_every_rank(tmp_path, corpus, options, message):
    for cause in causes(tmp_path, corpus, *options):
        assert message in cause
    assert not (tmp_path / "out").exists()


def test_ranks_with_other_text_or_another_vocabulary_are_refused(tmp_path, text, corpus, held_out):
    for cause in causes(tmp_path, corpus, "--data", held_out):
        assert "rank 1 has --data of" in cause
    prepare(text, tmp_path / "other", "--vocab-size", 99)
    for cause in causes(tmp_path, corpus, "--data", tmp_path / "other"):
        assert "rank 1 has a vocabulary of 99 uncased tokens" in cause


@pytest.mark.sanitize
def test_rank_0s_failure_to_write_is_named_by_every_rank(tmp_path, corpus):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/metrics.jsonl").symlink_to("/dev/full")
    for cause in causes(tmp_path, corpus, "--output", tmp_path / "full", odd_rank=0):
        assert "metrics.jsonl: No space left on device" in cause
