"""Schedules, tasks and phases of `gradsum-bert train`, each against PyTorch or Hugging Face."""

import pytest

from bert.driver import (
    column,
    dump_batches,
    epoch_samples,
    read_metrics,
    refusal,
    succeed,
    train_command,
)

STEPS, RATE = 6, 3e-3
STEADY = (
    *("--dropout", 0, "--steps", STEPS, "--learning-rate", RATE, "--warmup-steps", 0),
    *("--schedule", "constant", "--weight-decay", 0.5),
)


@pytest.fixture(scope="module")
def first_weights(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("first")
    succeed(*train_command(corpus, folder, "--dropout", 0, "--steps", 1, "--learning-rate", 0))
    return folder


def assert_follows(output, reference, first_weights, batches, **tuning):
    model = reference.load(first_weights)
    expected = reference.train(model, batches, [RATE] * STEPS, weight_decay=0.5, **tuning)
    for name, values in expected.items():
        assert column(output, name) == pytest.approx(values, rel=2e-4), name
    return model


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_schedules_match_hugging_faces(tmp_path, corpus, schedule):
    """Theirs spends its first step at a rate of zero, so warms up one step behind ours."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    options = ("--steps", 40, "--warmup-steps", 7, "--global-batch", 1, "--learning-rate", RATE)
    succeed(*train_command(corpus, tmp_path, *options, "--schedule", schedule))
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=RATE)
    scheduler = transformers.get_scheduler(schedule, optimizer, 7, 40)
    rates = [RATE * scheduler.lr_lambdas[0](step) for step in (*range(1, 8), *range(7, 40))]
    assert column(tmp_path, "learning_rate") == pytest.approx(rates, rel=1e-8)


def test_without_next_sentence_that_head_is_left_alone(
    tmp_path, corpus, held_out, reference, first_weights
):
    options = ("--no-next-sentence", "--whole-words", "--held-out", held_out)
    log = succeed(*train_command(corpus, tmp_path, *STEADY, *options)).stderr
    assert "nan" not in log
    assert set(column(tmp_path, "nsp_loss")) == {None}
    batches = dump_batches(corpus, 32, 8, "--batches", STEPS, "--single-segment", "--whole-words")
    assert_follows(tmp_path, reference, first_weights, batches)
    before, after = (reference.load(folder).state_dict() for folder in (first_weights, tmp_path))
    unchanged = {name.rsplit(".", 1)[0] for name in before if before[name].equal(after[name])}
    assert unchanged == {"bert.pooler.dense", "cls.seq_relationship"}


def test_a_second_phase_begins_an_epoch_of_longer_sequences(
    tmp_path, corpus, reference, first_weights
):
    options = ("--seq-len", 16, "--long-seq-len", 50, "--long-steps", 2, "--micro-batch", 4)
    succeed(*train_command(corpus, tmp_path, *STEADY, *options))
    short = dump_batches(corpus, 16, 8, "--batches", 4)
    long = dump_batches(corpus, 50, 3, "--batches", 2, "--first", epoch_samples(corpus, 50))
    assert max(len(sample.tokens) for batch in long for sample in batch) > 32
    assert_follows(tmp_path, reference, first_weights, short + long)
    epochs = 4 * 8 / epoch_samples(corpus, 16) + 2 * 3 / epoch_samples(corpus, 50)
    assert read_metrics(tmp_path)[-1]["epoch"] == pytest.approx(epochs)


def test_overlap_clips_by_the_previous_steps_norm(tmp_path, corpus, reference, first_weights):
    succeed(*train_command(corpus, tmp_path, *STEADY, "--overlap", "--clip-norm", 0.1))
    batches = dump_batches(corpus, 32, 8, "--batches", STEPS)
    assert_follows(tmp_path, reference, first_weights, batches, clip_norm=0.1, clips_late=True)


@pytest.mark.sanitize
def test_both_phases_fit_the_models_memory(tmp_path, corpus, held_out):
    options = ("--seq-len", 9, "--long-seq-len", 40, "--long-steps", 2, "--global-batch", 23)
    log = succeed(*train_command(corpus, tmp_path, *options, "--held-out", held_out)).stderr
    assert "then, from step 3:\nbatch: 6 sequences of up to 40 tokens" in log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--long-steps", 2), "a second phase needs --long-seq-len"),
        (("--long-seq-len", 16), "less than --seq-len 32"),
        (("--long-seq-len", 64, "--long-steps", 5), "part of --steps 4"),
    ],
)
def test_a_second_phase_that_makes_no_sense_is_refused(tmp_path, corpus, options, message):
    assert message in refusal(*train_command(corpus, tmp_path, *options))


def test_a_step_with_no_word_short_enough_to_mask_is_not_a_divergence(tmp_path, corpus):
    small = ("--whole-words", "--global-batch", 1, "--seq-len", 8, "--steps", 60)
    succeed(*train_command(corpus, tmp_path, *small))
    assert {loss is None for loss in column(tmp_path, "mlm_loss")} == {True, False}
    assert not any(column(tmp_path, "skipped"))
