"""The samples that training sees, and the checks on the corpus that they come from."""

import hashlib
import json
import shutil
from collections import Counter

import pytest

from bert.driver import (
    CLS,
    MASK,
    SEP,
    dump_batches,
    epoch_samples,
    prepare,
    refusal,
    succeed,
    write_vocabulary,
)

pytestmark = pytest.mark.sanitize

LENGTH, SENTENCE, DOCUMENT, DOCUMENTS, FIRST_ID = 64, 7, 280, 40, 5


def numbered_corpus(folder, document_lengths):
    """A corpus in which a token's id, less FIRST_ID, is its position."""
    words = [f"w{i}" for i in range(sum(document_lengths))]
    left = iter(words)
    text = "\n\n".join(
        "".join(("\n" if i % SENTENCE == 0 else " ") + next(left) for i in range(length))
        for length in document_lengths
    )
    (folder / "text.txt").write_text(text)
    prepare(folder / "text.txt", folder / "data", "--vocab", write_vocabulary(folder / "v", words))
    return folder / "data"


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return numbered_corpus(tmp_path_factory.mktemp("numbered"), [DOCUMENT] * DOCUMENTS)


@pytest.fixture(scope="module")
def epochs(numbered):
    return dump_batches(numbered, LENGTH, epoch_samples(numbered, LENGTH), "--batches", 10)


@pytest.fixture(scope="module")
def samples(epochs):
    return [sample for epoch in epochs for sample in epoch]


def test_each_epoch_takes_every_passage_once_in_a_new_order(epochs):
    orders = [tuple(sample.passage for sample in epoch) for epoch in epochs]
    count = DOCUMENTS * 5
    assert all(sorted(order) == list(range(count)) for order in orders)
    assert len(set(orders)) == len(orders)
    rises = sum(order[i] < order[i + 1] for order in orders for i in range(count - 1))
    assert rises / (len(orders) * count) == pytest.approx(0.5, abs=0.03)


def test_a_sample_depends_on_its_number_and_the_seed_alone(numbered, samples):
    pieces = dump_batches(numbered, LENGTH, 7, "--first", 190, "--batches", 3)
    assert [sample for piece in pieces for sample in piece] == samples[190:211]
    assert dump_batches(numbered, LENGTH, 7, "--seed", 1)[0] != samples[:7]


def test_the_samples_of_a_seed_have_not_changed(numbered):
    options = ("--seq-len", LENGTH, "--size", 50, "--seed", 3, "--first", 10**12)
    dump = succeed("dump_batches", "--data", numbered, *options).stdout
    assert hashlib.sha256(dump.encode()).hexdigest()[:16] == "ed607f6f0a0f8b8c"


def test_pairs_are_cut_at_sentences_and_labelled_truly(samples):
    for sample in samples:
        first, second = sample.parts
        assert sample.unmasked == [CLS, *first, SEP, *second, SEP]
        assert sample.types == [0] * (len(first) + 2) + [1] * (len(second) + 1)
        assert len(first) + len(second) == DOCUMENT // 5, "a length must not give the label away"
        for part in (first, second):
            assert part == list(range(part[0], part[-1] + 1))
            assert (part[0] - FIRST_ID) // DOCUMENT == (part[-1] - FIRST_ID) // DOCUMENT
        assert first[0] - FIRST_ID == sample.passage * DOCUMENT // 5
        assert (second[0] - FIRST_ID) % SENTENCE == 0
        if sample.random_next:
            assert (first[0] - FIRST_ID) // DOCUMENT != (second[0] - FIRST_ID) // DOCUMENT
        else:
            assert second[0] == first[-1] + 1
    assert sum(s.random_next for s in samples) / len(samples) == pytest.approx(0.5, abs=0.04)


def assert_berts_fates(samples):
    fates = Counter()
    for sample in samples:
        for at, label in sample.labels.items():
            assert label >= FIRST_ID
            fates[{MASK: "masked", label: "kept"}.get(sample.tokens[at], "random")] += 1
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"masked": 0.8, "kept": 0.1, "random": 0.1}, abs=0.01)


def test_masks_have_berts_proportions_and_are_drawn_afresh(samples):
    places = Counter()
    for sample in samples:
        assert len(sample.labels) == round(0.15 * (len(sample.tokens) - 3))
        places.update(at - 1 - sample.types[at] for at in sample.labels)
    assert_berts_fates(samples)
    assert len(places) == DOCUMENT // 5 and max(places.values()) < 1.5 * min(places.values())
    assert len({tuple(s.labels) for s in samples if s.passage == 0}) == 10


@pytest.mark.parametrize("options", [(), ("--single-segment",)], ids=["pairs", "single"])
def test_whole_word_masks_split_no_word_and_keep_the_proportions(corpus, options):
    pieces = (corpus / "vocab.txt").read_text().split()
    samples = dump_batches(corpus, LENGTH, 300, "--batches", 10, "--whole-words", *options)
    samples = [sample for batch in samples for sample in batch]
    masked, total = Counter(), Counter()
    for sample in samples:
        words = []
        for at, token in enumerate(sample.unmasked):
            if token in (CLS, SEP):
                continue
            if not (words and pieces[token].startswith("##")):
                words.append([])
            words[-1].append(at in sample.labels)
        for word in words:
            assert all(word) or not any(word)
            masked[len(word) > 1] += sum(word)
            total[len(word) > 1] += len(word)
    assert masked.total() / total.total() == pytest.approx(0.15, abs=0.005)
    assert total[True] > total.total() / 5 and masked[True] / total[True] > 0.11
    assert_berts_fates(samples)


def test_single_segments_hold_every_token_once_and_have_no_label(numbered):
    epoch = dump_batches(numbered, 58, DOCUMENTS * 5, "--single-segment")[0]
    for sample in epoch:
        start = FIRST_ID + 56 * sample.passage
        assert sample.unmasked == [CLS, *range(start, start + 56), SEP]
        assert (sample.types, sample.random_next, len(sample.labels)) == ([0] * 58, -1, 8)
    assert len({sample.passage for sample in epoch}) == len(epoch)


def test_a_corpus_of_one_document_still_gives_both_labels(tmp_path):
    batch = dump_batches(numbered_corpus(tmp_path, [3000]), LENGTH, 400)[0]
    assert 160 < sum(sample.random_next for sample in batch) < 240
    for sample in batch:
        first, second = sample.parts
        assert (second[0] != first[-1] + 1) == sample.random_next
        assert not set(first) & set(second)


def test_very_short_documents_give_whole_samples_or_none(tmp_path):
    data = numbered_corpus(tmp_path, [1] * 70 + [2, 1, 6] + [1] * 40)
    assert epoch_samples(data, 8) == 3
    for sample in dump_batches(data, 8, 60)[0]:
        assert all(sample.parts) and len(sample.labels) == 1
    assert "gives no samples" in refusal("dump_batches", "--data", numbered_corpus(tmp_path, [1]))


@pytest.fixture
def copy(tmp_path, corpus):
    return shutil.copytree(corpus, tmp_path / "copy")


def test_damage_anywhere_in_a_shard_is_noticed(copy):
    shard = copy / "shard-00000.bin"
    whole = shard.read_bytes()
    for at in [*range(0, 64, 4), *range(64, len(whole), 997), len(whole) - 601, len(whole) - 1]:
        shard.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        assert str(shard) in refusal("dump_batches", "--data", copy)
    for cut in (b"", whole[:63], whole[:-1], whole + b"\0"):
        shard.write_bytes(cut)
        assert f"{shard} is damaged" in refusal("dump_batches", "--data", copy)


def test_files_of_another_corpus_are_refused(tmp_path, copy, text, held_out):
    shutil.copy(held_out / "shard-00000.bin", copy)
    assert "is not the shard that corpus.json lists" in refusal("dump_batches", "--data", copy)
    prepare(text, tmp_path / "other", "--vocab-size", 161)
    shutil.copy(tmp_path / "other/shard-00000.bin", copy)
    assert "prepared with another vocabulary" in refusal("dump_batches", "--data", copy)
    shutil.copy(tmp_path / "other/vocab.txt", copy)
    assert "vocab.txt is not the vocabulary" in refusal("dump_batches", "--data", copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "has format version 3"),
        ({"shards": []}, "lists no shard"),
        ({"vocabulary": 3}, "corpus.json is damaged"),
        ({"format": None}, "is not from 'gradsum-bert prepare'"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(copy, change, message):
    manifest = copy / "corpus.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert message in refusal("dump_batches", "--data", copy)
