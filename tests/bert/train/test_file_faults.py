"""A corpus that changes under a run, or metrics that cannot be written, lose no training."""

import json
import os
import random
import shutil
import time

import pytest

from bert.driver import prepare, refusal
from bert.train.trials import OPTIONS, SMALL
from bert.upheavals import steps_done
from launch.clusters.sightings import checkpoints


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def reverse_tokens(shard, _):
    data = shard.read_bytes()
    overwrite(shard, data[:64] + data[64:8000][::-1])


CHANGES = {
    "truncated": lambda shard, _: os.truncate(shard, 100),
    "copied-over": lambda shard, other: shutil.copyfile(other, shard),
    "same-size": lambda shard, other: overwrite(shard, other.read_bytes()),
    "tokens-alone": reverse_tokens,
    "replaced": lambda shard, other: os.rename(shutil.copy(other, shard.parent / "new"), shard),
    "deleted": lambda shard, _: shutil.rmtree(shard.parent),
}


def change_corpus_and_resume(case, corpus, held_out, change, rng):
    with case.started() as run:
        run.reach(rng.randint(1, 12))
        time.sleep(rng.uniform(0, 0.03))
        CHANGES[change](case.data / "shard-00000.bin", held_out / "shard-00000.bin")
        assert run.finish() == 1, run.log
        assert f"{case.data}/shard-00000.bin" in run.log
    shutil.copytree(corpus, case.data, dirs_exist_ok=True)
    case.assert_resumes_exactly()


@pytest.mark.sanitize
@pytest.mark.parametrize("change", CHANGES)
def test_a_corpus_that_changes_gives_an_error_and_a_checkpoint(trial, corpus, held_out, change):
    case = trial("run", "overlap") if change == "copied-over" else trial("alone")
    change_corpus_and_resume(case, corpus, held_out, change, random.Random(change))


@pytest.mark.slow
def test_a_corpus_changed_at_twenty_moments_loses_nothing(trial, corpus, held_out):
    for seed in range(20):
        case = trial("run", list(OPTIONS)[seed % len(OPTIONS)], str(seed))
        change = list(CHANGES)[seed % len(CHANGES)]
        change_corpus_and_resume(case, corpus, held_out, change, random.Random(seed))


def test_a_corpus_may_be_replaced_by_an_identical_one(trial, text):
    case = trial("alone")
    prepare(text, case.folder / "again", "--vocab-size", 160)
    with case.started() as run:
        run.reach(1)
        os.rename(case.folder / "again/shard-00000.bin", case.data / "shard-00000.bin")
        run.reach(steps_done(case.output) + 20)


def test_a_measurement_that_was_cut_short_is_made_on_resuming(trial, held_out):
    case = trial("alone", "held-out")
    with case.started() as run:
        run.reach(1)
        shutil.rmtree(case.held_out)
        assert run.finish() == 1
    assert checkpoints(case.output) == [steps_done(case.output) + 1]
    shutil.copytree(held_out, case.held_out)
    case.assert_resumes_exactly()


@pytest.mark.sanitize
def test_metrics_that_cannot_be_written_lose_no_training(trial):
    """The limit on a file's size leaves room for a checkpoint's files, but not for the metrics."""
    case = trial("alone")
    least = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    (case.folder / "config.json").write_text(json.dumps(SMALL | least))
    assert "File too large" in refusal("prlimit", "--fsize=40000", *case.command())
    assert checkpoints(case.output)[0] > 10
    case.assert_resumes_exactly()
