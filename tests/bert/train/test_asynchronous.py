"""BYTEPS_ENABLE_ASYNC=1. These results hold however the ranks' steps interleave."""

import contextlib
import json
import signal
import statistics

import pytest

from bert.driver import column, job, read_weights, refusal, succeed, train_command
from bert.train.elastic import Training
from bert.train.trials import SMALL
from bert.upheavals import ENDLESS

ASYNCHRONOUS = ("env", "BYTEPS_ENABLE_ASYNC=1")


@pytest.fixture
def train(tmp_path, corpus):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 1}))

    def run(name, launcher, *options):
        recipe = ("--model-config", tmp_path / "config.json", *ENDLESS, "--global-batch", 6)
        _, *words = train_command(corpus, tmp_path / name, *recipe, "--steps", 20, *options)
        succeed(*launcher, "paced-bert", *words)
        return tmp_path / name

    return run


def unequal(*variables):
    return *ASYNCHRONOUS, "PACES=0 0 0.02", *variables, *job(3, 0)


@pytest.mark.sanitize
@pytest.mark.threads
def test_each_sample_is_taken_once_and_each_change_is_applied_once(train):
    """With no learning, the mean loss shows the samples. A position beyond the sequences' length
    only decays, by a sixtieth of the whole for each part."""
    frozen, decaying = ("--learning-rate", 0), ("--learning-rate", 1e-4, "--weight-decay", 1)
    first, mixed = train("first", (), *frozen), train("mixed", unequal(), *frozen)
    assert column(mixed, "step") == list(range(1, 21))
    assert column(mixed, "nsp_loss") != column(first, "nsp_loss")
    mean = statistics.mean(column(first, "nsp_loss"))
    assert statistics.mean(column(mixed, "nsp_loss")) == pytest.approx(mean, rel=1e-7)

    def unused(output):
        return sum(map(abs, read_weights(output)[200 * 32 : 600 * 32]))

    expected = unused(first) - unused(train("alone", (), *decaying))
    found = unused(first) - unused(train("decayed", unequal("GRADSUM_MAX_STALENESS=3"), *decaying))
    assert expected / unused(first) == pytest.approx(19.5e-4, rel=0.01)
    assert found == pytest.approx(expected, rel=0.004)


def test_it_learns_and_resumes_with_equal_weights(train, held_out):
    """The ranks compare their weights before each checkpoint, and would fail."""
    options = ("--steps", 60, "--learning-rate", 1e-2, "--resume", "--wire", "int8")
    options += ("--held-out", held_out, "--held-out-every", 5, "--held-out-samples", 32)
    train("out", unequal(), *options, "--stop-after", 7)
    out = train("out", unequal(), *options)
    assert column(out, "step") == list(range(1, 61))
    losses = column(out, "held_out_mlm_loss")
    assert len(losses) == 12 and min(losses) < losses[0] - 0.1  # at this rate, any one may spike


def test_workers_come_and_go(tmp_path, corpus):
    with contextlib.ExitStack() as cleanup:
        run = Training(cleanup, tmp_path, corpus, 3, BYTEPS_ENABLE_ASYNC=1)
        run.goes_on()
        run.lose(2)
        run.goes_on()
        run.replace()
        run.goes_on()
        run.lose(1, signal.SIGTERM)
        assert run.machines[1].finish().returncode == 0, run.log(1)
        run.goes_on()
        steps = run.stop()
    assert column(run.output(), "step") == list(range(1, steps + 1))


@pytest.mark.parametrize("options", [("--sync-every", 4), ("--wire", "topk")], ids=str)
def test_what_needs_synchronous_steps_is_refused(corpus, tmp_path, options):
    found = refusal(*ASYNCHRONOUS, *job(2, 0), *train_command(corpus, tmp_path, *options))
    assert "asynchronous training cannot have" in found and options[0] in found
