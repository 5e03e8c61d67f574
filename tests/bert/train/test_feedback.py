"""--wire onebit and topk in the trainer. tests/benchmarks/convergence.py measures their loss."""

import contextlib
import json

import numpy
import pytest
from safetensors.numpy import load_file

from bert.driver import column, job, read_weights, succeed, train_command
from bert.train.elastic import Training, on_one_core
from bert.train.trials import SMALL
from launch.clusters.sightings import checkpoints


def own_state(output, rank, step):
    (path,) = output.glob(f"rank-{rank}-of-run-*/checkpoint-{step}/extras.safetensors")
    return path.read_bytes()


@pytest.fixture
def train(tmp_path, corpus):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 1}))
    recipe = ("--model-config", tmp_path / "config.json", "--seq-len", 16, "--global-batch", 4)

    def train(name, launcher, *more, steps=12):
        words = train_command(corpus, tmp_path / name, *recipe, "--steps", steps, *more)
        succeed("env", "OPENBLAS_NUM_THREADS=1", *launcher, *on_one_core(0), *words)
        return tmp_path / name

    return train


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options", [("--wire", "onebit", "--overlap"), ("--wire", "topk")], ids=str
)
def test_neither_resuming_nor_a_server_changes_a_bit(train, options):
    whole = train("whole", job(3, 0), *options)
    train("halves", job(3, 1), *options, "--stop-after", 5)
    halves = train("halves", job(3, 1), *options, "--resume")
    assert column(halves, "loss") == column(whole, "loss")
    assert read_weights(halves) == read_weights(whole)


def test_adamw_makes_up_for_the_noise_of_one_bit(train):
    """Its first step moves every weight by the learning rate."""

    def weights_at(rate):
        output = train(str(rate), job(2, 0), "--wire", "onebit", "--learning-rate", rate, steps=1)
        return load_file(output / "model.safetensors")["bert.pooler.dense.weight"]

    moves = abs(weights_at(0.02) - weights_at(0.01))
    assert numpy.median(moves) == pytest.approx(0.015, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["onebit", "topk"])
@pytest.mark.parametrize("procs", [1, 2])
def test_the_loss_falls_most_of_the_way_that_an_exact_runs_does(train, wire, procs):
    exact, lossy = (
        column(train(each, job(2, 0, procs=procs), "--wire", each, steps=200), "loss")
        for each in ("exact", wire)
    )
    assert lossy != exact
    assert exact[0] - sum(lossy[-50:]) / 50 > 0.85 * (exact[0] - sum(exact[-50:]) / 50) > 0


@pytest.mark.parametrize(
    "options",
    [("--wire", "topk", "--overlap"), pytest.param(("--wire", "onebit"), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_regrouping_keeps_the_survivors_residuals(tmp_path, corpus, options):
    """The job falls under its minimum, so the survivor saves what it has."""
    with contextlib.ExitStack() as cleanup:
        run = Training(cleanup, tmp_path, corpus, 2, *options)
        run.goes_on()
        run.lose(0)
        run.wait_until(lambda: "saved" in run.log(1))
        (step,) = checkpoints(run.output())
        kept = own_state(run.output(), 0, step)
        run.replace()
        run.goes_on()
        run.stop()
        assert kept == own_state(run.undisturbed(step, workers=2), 1, step)
