"""Whole training runs on WikiText-2, in netlab. With -s they print what they measured."""

import pytest

from bert.driver import (
    DEADLINE,
    column,
    dump_batches,
    epoch_samples,
    prepare,
    read_weights,
    succeed,
    train_command,
)
from rigs.lab import Lab, why_unavailable

pytestmark = pytest.mark.slow

LENGTH, BATCH, RATE, WARMUP, STEPS = 128, 32, 1e-3, 30, 400
RECIPE = (
    *("--seq-len", LENGTH, "--global-batch", BATCH, "--learning-rate", RATE),
    *("--warmup-steps", WARMUP, "--schedule", "constant", "--held-out-samples", 10**6),
)


def train_in_lab(command, workers, servers):
    if why_unavailable():
        pytest.skip(why_unavailable())
    with Lab(hosts=workers + servers + 1) as lab:
        lab.start_job([str(word) for word in command], workers, servers).finish(DEADLINE)


def largest_gap(first, second):
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


@pytest.fixture(scope="module")
def data(tmp_path_factory, shared_data):
    folder = tmp_path_factory.mktemp("wikitext")
    prepare(
        shared_data / "wikitext-2-test.txt", folder / "train", "--vocab-size", 4096, "--uncased"
    )
    vocabulary = folder / "train/vocab.txt"
    prepare(shared_data / "wikitext-2-valid.txt", folder / "held-out", "--vocab", vocabulary)
    return folder


def train_at_4_and_2(data, output, *more):
    options = (*RECIPE, "--steps", STEPS, "--held-out", data / "held-out", *more)
    train_in_lab(train_command(data / "train", output, *options), workers=4, servers=2)
    return output


@pytest.fixture(scope="module")
def distributed(data):
    return train_at_4_and_2(data, data / "distributed")


def test_four_workers_follow_one_process(tmp_path, data, distributed):
    succeed(*train_command(data / "train", tmp_path, *RECIPE, "--steps", 20))
    gap = largest_gap(column(tmp_path, "loss"), column(distributed, "loss")[:20])
    print(f"\nlargest gap in the loss over 20 steps: {gap:.1e}")
    assert gap < 1e-3


def test_held_out_loss_matches_pytorch_on_the_same_batches(tmp_path, data, distributed):
    """Both start from the same weights. Each draws its own dropout."""
    pytest.importorskip("transformers")
    reference = pytest.importorskip("bert.reference")
    succeed(*train_command(data / "train", tmp_path, "--steps", 1, "--learning-rate", 0))
    model = reference.load(tmp_path)
    rates = [RATE * min(1, (step + 1) / WARMUP) for step in range(STEPS)]
    reference.train(model, dump_batches(data / "train", LENGTH, BATCH, "--batches", STEPS), rates)

    unseen = dump_batches(data / "held-out", LENGTH, epoch_samples(data / "held-out", LENGTH))[0]
    theirs, _ = reference.evaluate(model, unseen)
    (ours,) = column(distributed, "held_out_mlm_loss")
    print(f"\nheld-out masked-LM loss: ours {ours:.4f}, PyTorch's {theirs:.4f}")
    assert abs(ours - theirs) < 0.05


def test_two_runs_give_the_same_bits(tmp_path, data, distributed):
    again = train_at_4_and_2(data, tmp_path)
    assert column(again, "loss") == column(distributed, "loss")
    assert read_weights(again) == read_weights(distributed)


@pytest.mark.parametrize("wire", ["bf16", "fp16", "int8"])
def test_a_lossy_wire_ends_within_one_percent(tmp_path, data, distributed, wire):
    (lossy,) = column(train_at_4_and_2(data, tmp_path, "--wire", wire), "held_out_mlm_loss")
    (exact,) = column(distributed, "held_out_mlm_loss")
    print(f"\nheld-out masked-LM loss: {wire} {lossy:.4f}, exact {exact:.4f}")
    assert lossy == pytest.approx(exact, rel=0.01)


def test_bert_base_on_two_workers_matches_one_process(tmp_path, data):
    options = ("--model", "base", "--seq-len", LENGTH, "--global-batch", 8, "--steps", 3)
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    train_in_lab(train_command(data / "train", shared, *options), workers=2, servers=1)
    succeed(*train_command(data / "train", alone, *options))
    gap = largest_gap(column(alone, "loss"), column(shared, "loss"))
    weight_gap = largest_gap(read_weights(alone), read_weights(shared))
    print(f"\nlargest gap in the loss: {gap:.1e}; in a weight: {weight_gap:.1e}")
    assert gap < 1e-4
    assert weight_gap < 1e-5, "a tenth of one step at the peak rate"
    assert column(shared, "gradient_norm") == pytest.approx(
        column(alone, "gradient_norm"), rel=1e-4
    )
