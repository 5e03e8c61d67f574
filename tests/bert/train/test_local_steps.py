"""--sync-every: the outer step, the mean at the end, checkpoints and elastic workers."""

import contextlib
import json
import shutil
import signal
from array import array

import pytest

from bert.driver import column, job, read_weights, refusal, succeed, train_command
from bert.train.elastic import Training
from bert.train.trials import SMALL
from bert.upheavals import ENDLESS

WORKERS = 3
DILOCO = ("--sync-every", 16, "--outer-learning-rate", 0.7, "--outer-momentum", 0.9)


@pytest.fixture
def train(tmp_path, corpus):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 1}))

    def run(name, *options, workers=WORKERS):
        recipe = ("--model-config", tmp_path / "config.json", *ENDLESS, *DILOCO)
        return succeed(*job(workers, 0), *train_command(corpus, tmp_path / name, *recipe, *options))

    return run


def extras(folder):
    data = (folder / "extras.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {
        name: array("f", data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def own_states(output, step):
    return sorted(output.glob(f"rank-*/checkpoint-{step}"))


def mean(vectors):
    return [sum(each) / len(each) for each in zip(*vectors, strict=True)]


def largest_gap(found, expected):
    return max(abs(a - b) for a, b in zip(found, expected, strict=True))


def test_a_fragment_takes_a_nesterov_step_by_the_mean_change_and_ranks_end_at_their_mean(
    train, tmp_path
):
    """The first fragment sets out for the second time after step 18, and returns after step 20."""
    train("long", "--stop-after", 20, "--checkpoint-every", 19)
    before, after = (extras(tmp_path / f"long/checkpoint-{step}") for step in (19, 20))
    sent = [extras(each)["sent"] for each in own_states(tmp_path / "long", 19)]
    assert len(sent) == WORKERS and sent[0] != sent[1]
    change = mean(sent)
    travelled = -(-len(change) // 512) * 64
    assert any(change[:travelled]) and not any(change[travelled:])
    assert any(before["outer_momentum"][:travelled])

    anchor, momentum = list(before["anchor"]), list(before["outer_momentum"])
    for i in range(travelled):
        momentum[i] = 0.9 * momentum[i] + change[i]
        anchor[i] -= 0.7 * (change[i] + 0.9 * momentum[i])
    assert largest_gap(after["outer_momentum"], momentum) < 1e-7
    assert largest_gap(after["anchor"], anchor) < 1e-6

    train("short", "--steps", 20)
    copies = [read_weights(each) for each in own_states(tmp_path / "long", 20)]
    assert largest_gap(copies[0], mean(copies)) > 1e-3
    assert largest_gap(read_weights(tmp_path / "short"), mean(copies)) < 1e-6


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options",
    [
        ("--wire", "int8"),
        pytest.param(("--wire", "topk", "--overlap"), marks=pytest.mark.slow),
        pytest.param(("--wire", "onebit", "--optimizer", "lamb"), marks=pytest.mark.slow),
        pytest.param(("--wire", "bf16", "--sync-every", 1), marks=pytest.mark.slow),
        pytest.param(("--sync-every", 11), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_that_stops_with_a_fragment_in_flight_resumes_to_the_same_bits(
    train, tmp_path, options
):
    options = ("--steps", 45, "--resume", *options)
    train("whole", *options)
    train("cut", *options, "--stop-after", 21)
    assert "without its own state" not in train("cut", *options).stderr
    assert column(tmp_path / "cut", "loss") == column(tmp_path / "whole", "loss")
    assert read_weights(tmp_path / "cut") == read_weights(tmp_path / "whole")


@pytest.mark.slow
def test_a_rank_whose_own_state_is_lost_damaged_or_stale_goes_on_from_rank_0s(train, tmp_path):
    out = tmp_path / "out"
    train("out", "--stop-after", 5, workers=4)
    stale = shutil.copytree(own_states(out, 5)[3], tmp_path / "stale")
    train("out", "--stop-after", 5, "--overwrite", "--seed", 1, workers=4)
    _, lost, damaged, replaced = own_states(out, 5)
    shutil.rmtree(lost)
    (damaged / "extras.safetensors").write_bytes(b"")
    shutil.copytree(stale, replaced, dirs_exist_ok=True)
    log = train("out", "--stop-after", 5, "--resume", "--seed", 1, workers=4).stderr
    assert log.count("resumes without its own state") == 3
    assert all(cause in log for cause in ("is missing", "its checksum", "does not belong"))
    assert column(out, "step") == list(range(1, 11))


def test_ranks_keep_their_own_copies_when_they_resume_with_another_format(train, tmp_path):
    """The next step's loss comes from the copies alone."""
    train("same", "--stop-after", 5, workers=2)
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    train("same", "--stop-after", 1, "--resume", workers=2)
    train("other", "--stop-after", 1, "--resume", "--wire", "topk", "--sync-every", 3, workers=2)
    assert column(tmp_path / "other", "loss") == column(tmp_path / "same", "loss")


def test_survivors_and_a_newcomer_keep_one_anchor(tmp_path, corpus):
    """The ranks compare their anchors before the checkpoint, and would fail."""
    with contextlib.ExitStack() as cleanup:
        run = Training(cleanup, tmp_path, corpus, 3, *DILOCO, "--wire", "int8")
        run.goes_on()
        run.lose(0)
        run.goes_on()
        run.replace()
        run.goes_on()
        run.lose(1, signal.SIGTERM)
        assert run.machines[1].finish().returncode == 0, run.log(1)
        run.goes_on()
        steps = run.stop()
    assert column(run.output(), "step") == list(range(1, steps + 1))
    assert any(extras(run.output() / f"checkpoint-{steps}")["outer_momentum"])
    assert len(own_states(run.output(), steps)) >= 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--sync-every 4 --comm gloo", "needs --comm gradsum"),
        ("--outer-learning-rate 0.3", "need --sync-every"),
        ("--outer-momentum 0.8", "need --sync-every"),
    ],
)
def test_options_that_could_have_no_effect_are_refused(corpus, tmp_path, options, cause):
    assert cause in refusal(*train_command(corpus, tmp_path, *options.split()))
