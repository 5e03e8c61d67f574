"""`gradsum-bert train` in one process: against PyTorch, and when things go wrong."""

import math
import shutil
from collections import Counter

import pytest

from bert.driver import (
    column,
    contents,
    dump_batches,
    epoch_samples,
    prepare,
    read_metrics,
    read_shard,
    read_weights,
    refusal,
    succeed,
    tokenize,
    train_command,
)

OUTPUTS = [
    "config.json",
    "metrics.jsonl",
    "model.safetensors",
    "tokenizer_config.json",
    "vocab.txt",
]


def test_steps_and_held_out_loss_follow_pytorch(tmp_path, corpus, held_out, reference):
    """The gradient norm would show a wrong divisor, which AdamW hides from the loss."""
    shared = ("--seed", 5, "--dropout", 0, "--global-batch", 10, "--micro-batch", 4)
    succeed(*train_command(corpus, tmp_path / "start", *shared, "--learning-rate", 0))
    options = ("--steps", 8, "--warmup-steps", 3, "--learning-rate", 3e-3, "--held-out", held_out)
    tuning = ("--weight-decay", 0.5, "--clip-norm", 2)
    succeed(*train_command(corpus, tmp_path / "end", *shared, *options, *tuning))

    model = reference.load(tmp_path / "start")
    rates = [3e-3 * share for share in (1 / 3, 2 / 3, 1, 1, 0.8, 0.6, 0.4, 0.2)]
    batches = dump_batches(corpus, 32, 10, "--seed", 5, "--batches", 8)
    expected = reference.train(model, batches, rates, weight_decay=0.5, clip_norm=2)
    for name, values in {**expected, "learning_rate": rates}.items():
        assert column(tmp_path / "end", name) == pytest.approx(values, rel=2e-4), name

    last = read_metrics(tmp_path / "end")[-1]
    ours = last["held_out_mlm_loss"], last["held_out_nsp_loss"]
    unseen = dump_batches(held_out, 32, epoch_samples(held_out, 32))[0]
    assert ours == pytest.approx(reference.evaluate(model, unseen), rel=2e-4)
    saved = reference.load(tmp_path / "end")
    assert ours == pytest.approx(reference.evaluate(saved, unseen), rel=1e-5)


@pytest.mark.parametrize("case", [(), ("--cased",)])
def test_hugging_face_loads_our_tokenizer(tmp_path, text, case):
    transformers = pytest.importorskip("transformers")
    prepare(text, tmp_path / "data", "--vocab-size", 200, *case)
    succeed(*train_command(tmp_path / "data", tmp_path / "out", "--steps", 1))
    lines = [*text.read_text().split("\n")[:5], "Thé [MASK] of"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    theirs = tokenizer(lines, add_special_tokens=False)["input_ids"]
    assert theirs == tokenize(tmp_path / "data/vocab.txt", lines, *case)


def test_the_defaults_learn_from_context(tmp_path, corpus, held_out):
    options = ("--steps", 500, "--global-batch", 16, "--held-out", held_out)
    succeed("env", "OPENBLAS_NUM_THREADS=1", *train_command(corpus, tmp_path, *options))
    documents = read_shard(held_out / "shard-00000.bin")
    counts = Counter(token for document in documents for line in document for token in line)
    shares = [count / counts.total() for count in counts.values()]
    best_without_context = -sum(share * math.log(share) for share in shares)
    assert column(tmp_path, "held_out_mlm_loss")[0] < best_without_context - 0.3


@pytest.mark.threads
@pytest.mark.sanitize
def test_a_run_writes_its_outputs_and_reports_its_pace(tmp_path, corpus, held_out):
    options = ("--steps", 5, "--held-out", held_out, "--held-out-every", 2, "--held-out-samples", 9)
    log = succeed(*train_command(corpus, tmp_path / "new/out", *options)).stderr
    assert sorted(contents(tmp_path / "new/out")) == OUTPUTS
    lines = read_metrics(tmp_path / "new/out")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert [line["step"] for line in lines if "held_out_loss" in line] == [2, 4, 5]
    assert lines[-1]["epoch"] == pytest.approx(5 * 8 / epoch_samples(corpus, 32))
    for line in lines:
        assert line["loss"] == pytest.approx(line["mlm_loss"] + line["nsp_loss"])
        assert 8 < line["tokens_per_s"] / line["sequences_per_s"] <= 32
    for words in ("sequences/s in total", "per process", "waiting for communication", "FLOP/s"):
        assert words in log


def test_a_run_depends_on_seed_and_optimizer_but_not_on_being_measured(tmp_path, corpus, held_out):
    def weights(name, *options):
        succeed(*train_command(corpus, tmp_path / name, *options))
        return (tmp_path / name / "model.safetensors").read_bytes()

    first = weights("first")
    assert weights("measured", "--held-out", held_out, "--held-out-every", 1) == first
    assert weights("reseeded", "--seed", 1) != first
    assert weights("lamb", "--optimizer", "lamb", "--learning-rate", 1e-3) != first


@pytest.mark.sanitize
def test_a_model_is_replaced_only_on_request(tmp_path, corpus):
    succeed(*train_command(corpus, tmp_path))
    before = contents(tmp_path)
    assert "give --overwrite" in refusal(*train_command(corpus, tmp_path, "--seed", 1))
    assert contents(tmp_path) == before
    succeed(*train_command(corpus, tmp_path, "--seed", 1, "--overwrite"))
    assert contents(tmp_path)["model.safetensors"] != before["model.safetensors"]


@pytest.mark.sanitize
def test_a_model_that_cannot_be_saved_leaves_a_checkpoint(tmp_path, corpus):
    obstacle = tmp_path / "out/model.safetensors.partial"
    obstacle.mkdir(parents=True)
    assert "cannot write" in refusal(*train_command(corpus, tmp_path / "out"))
    obstacle.rmdir()
    assert "checkpoint-4" in succeed(*train_command(corpus, tmp_path / "out", "--resume")).stderr
    succeed(*train_command(corpus, tmp_path / "calm"))
    assert read_weights(tmp_path / "out") == read_weights(tmp_path / "calm")


def test_a_corpus_is_safe_from_a_model_saved_over_it(tmp_path, text, corpus):
    own = shutil.copytree(corpus, tmp_path / "own")
    succeed(*train_command(own, own))
    assert contents(corpus).items() <= contents(own).items()
    prepare(text, tmp_path / "other", "--vocab-size", 99)
    assert "vocab.txt exists" in refusal(*train_command(corpus, tmp_path / "other"))


@pytest.mark.sanitize
def test_divergence_stops_the_run(tmp_path, corpus):
    wild = ("--learning-rate", 1e6, "--weight-decay", 1, "--steps", 50)
    assert "training diverged" in refusal(*train_command(corpus, tmp_path, *wild))
    assert len(read_metrics(tmp_path)) < 50
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.sanitize
def test_held_out_text_of_another_vocabulary_is_refused(tmp_path, text, corpus):
    prepare(text, tmp_path / "cased", "--vocab-size", 160, "--cased")
    message = refusal(*train_command(corpus, tmp_path / "out", "--held-out", tmp_path / "cased"))
    assert "different vocabularies or case settings" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--data", "no-such-folder"), "no-such-folder is not a corpus"),
        (("--output", "/dev/null/out"), "cannot make the folder /dev/null/out"),
        (("--precision", "bf16"), "bf16 needs a GPU"),
        (("--device", "cuda"), "cannot use a GPU"),
        (("--model", "huge"), "tiny|mini|base|large"),
        (("--seq-len", 3), "--seq-len takes a whole number from 8"),
        (("--model", "large", "--global-batch", 65536, "--micro-batch", 65536), "micro-batch"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, corpus, options, message):
    command = train_command(corpus, tmp_path / "out", *options)
    assert message in refusal("env", "CUDA_VISIBLE_DEVICES=", *command)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("gpu_doubles")
def test_a_gpu_is_taken_unasked_and_follows_the_cpu(tmp_path, corpus, held_out):
    small = ("--steps", 2, "--global-batch", 3, "--micro-batch", 2, "--seq-len", 12)
    options = (*small, "--held-out", held_out, "--held-out-samples", 2, "--precision", "fp32")
    succeed(*train_command(corpus, tmp_path / "cpu", *options))
    log = succeed(*train_command(corpus, tmp_path / "gpu", *options, "--device", "auto")).stderr
    assert "on GPU 0" in log
    for name in ("loss", "gradient_norm", "held_out_loss"):
        expected = column(tmp_path / "cpu", name)
        assert column(tmp_path / "gpu", name) == pytest.approx(expected, rel=1e-4), name
