"""`gradsum-bert prepare`: what it stores, what it learns, what it warns of and what it leaves."""

import hashlib
import itertools
import math
import signal
import subprocess
import time
from collections import Counter

import pytest

from bert.driver import (
    SPECIALS,
    attempt,
    column,
    contents,
    made_up_text,
    prepare,
    prepare_command,
    read_shard,
    refusal,
    succeed,
    tokenize,
    train_command,
    write_vocabulary,
)

pytestmark = pytest.mark.sanitize


@pytest.fixture
def prepare_text(tmp_path):
    def run(text, *options):
        (tmp_path / "text.txt").write_text(text)
        return prepare(tmp_path / "text.txt", tmp_path / "out", *options or ("--vocab-size", 300))

    return run


def test_shards_hold_the_tokenizers_ids_by_document_and_sentence(text, corpus):
    documents = [line.replace(". ", ".\n").split("\n") for line in text.read_text().split("\n\n")]
    documents[-1].pop()
    ids = iter(tokenize(corpus / "vocab.txt", list(itertools.chain(*documents))))
    expected = [[next(ids) for _ in document] for document in documents]
    assert read_shard(corpus / "shard-00000.bin") == expected
    assert sum(map(len, contents(corpus).values())) < text.stat().st_size


def test_the_format_has_not_changed(tmp_path, prepare_text):
    vocabulary = write_vocabulary(tmp_path / "tokens.txt", ["a", "b", "##b", "."])
    prepare_text("A abb.\nB c.\n\nB a.\n" * 400, "--vocab", vocabulary)
    files = contents(tmp_path / "out")
    assert sorted(files) == ["corpus.json", "shard-00000.bin", "vocab.txt"]
    digest = hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()
    assert digest[:16] == "7fb4ae25ab53033c"


@pytest.mark.parametrize(
    "sentences",
    [
        ["It rains.", "Does it?", "Yes!", "3 more came."],
        ['He said "stop."', "(Then he left.)", "“Why?”", "Nobody knew..."],
        ["Mrs. Jones met J. R. Smith of the U.S. Navy at 3.15, e.g. today.", "Fine."],
        ["text that was tokenised .", "has small letters ."],
        ["Ödül Ş. Kaya'ya verildi.", "İyi oldu."],
        ["你好。", "「再见！」", "好吗？"],
    ],
)
def test_paragraphs_are_cut_into_sentences(tmp_path, prepare_text, sentences):
    prepare_text(("" if "你好。" in sentences else " ").join(sentences))
    expected = tokenize(tmp_path / "out/vocab.txt", sentences)
    assert read_shard(tmp_path / "out/shard-00000.bin") == [expected]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: ("\n\n" + text.replace("\n\n", "\n \t\n\u00a0\n")).encode(),
        lambda text: text.replace(". ", ".\n").encode(),
    ],
    ids=["again", "windows", "utf-16", "more-blank-lines", "a-sentence-a-line"],
)
def test_the_same_text_gives_the_same_files_however_it_was_saved(tmp_path, text, corpus, save):
    (tmp_path / "saved.txt").write_bytes(save(text.read_text()))
    prepare(tmp_path / "saved.txt", tmp_path / "out", "--vocab-size", 160)
    assert contents(tmp_path / "out") == contents(corpus)


def test_a_file_ends_a_document_and_an_empty_one_is_named(tmp_path):
    paths = [tmp_path / name for name in ("a.txt", "empty.txt", "b.txt")]
    for path, words in zip(paths, ("one", "", "two"), strict=True):
        path.write_text(words)
    options = ("--output", tmp_path / "out", "--vocab-size", 99)
    result = succeed("gradsum-bert", "prepare", "--input", *paths, *options)
    assert len(read_shard(tmp_path / "out/shard-00000.bin")) == 2
    assert "empty.txt is empty" in result.stderr


def joined(word, pair):
    pieces = []
    for piece in word:
        if pieces and (pieces[-1], piece) == pair:
            pieces[-1] += piece[2:]
        else:
            pieces.append(piece)
    return tuple(pieces)


def test_the_vocabulary_grows_by_a_commonest_pair_each_time(tmp_path, prepare_text):
    """Replays the learning with counts made afresh at every step."""
    text = made_up_text(seed=3, documents=30).lower().replace(".", "") + "aaaaa aaa abababa " * 9
    prepare_text(text, "--vocab-size", 150)
    tokens = (tmp_path / "out/vocab.txt").read_text().splitlines()
    assert tokens[:5] == SPECIALS and len(set(tokens)) == len(tokens) == 150

    words = Counter((word[0], *("##" + c for c in word[1:])) for word in text.split())
    alphabet = {piece for word in words for piece in word}
    assert set(tokens[5 : 5 + len(alphabet)]) == alphabet
    for token in tokens[5 + len(alphabet) :]:
        pairs = Counter()
        for word, count in words.items():
            for pair in itertools.pairwise(word):
                pairs[pair] += count
        best = max((pair for pair in pairs if pair[0] + pair[1][2:] == token), key=pairs.get)
        assert pairs[best] == max(pairs.values()), token
        words = Counter({joined(word, best): count for word, count in words.items()})


@pytest.mark.parametrize(
    ("padding", "encoding"), [("\r\n", "utf-8-sig"), (" \t\n", "utf-8"), ("\r\n", "utf-16")]
)
def test_a_vocabulary_gives_the_same_files_however_it_was_saved(
    tmp_path, text, corpus, padding, encoding
):
    saved = padding.join((corpus / "vocab.txt").read_text().split())
    (tmp_path / "tokens.txt").write_bytes(saved.encode(encoding))
    prepare(text, tmp_path / "out", "--vocab", tmp_path / "tokens.txt")
    assert contents(tmp_path / "out") == contents(corpus)


def test_a_vocabulary_of_100000_words_is_learnt_and_trains(tmp_path, prepare_text):
    words = ["".join(letters) for letters in itertools.product("bcdfghjklmnpqrstvw", repeat=4)]
    rare = "\n".join(" ".join(words[at : at + 50]) for at in range(0, len(words), 50))
    prepare_text(rare, "--vocab-size", 100_000)
    tokens = (tmp_path / "out/vocab.txt").read_text().split()
    assert len(set(tokens)) == 100_000

    last = [token for token in tokens if token.isalpha()][-8:]
    prepare_text((" ".join(last * 3) + "\n\n") * 50, "--vocab", tmp_path / "out/vocab.txt")
    assert min(read_shard(tmp_path / "out/shard-00000.bin")[0][0]) > 99_000
    options = ("--steps", 8, "--global-batch", 4, "--learning-rate", 0.01)
    succeed(*train_command(tmp_path / "out", tmp_path / "run", *options))
    losses = column(tmp_path / "run", "mlm_loss")
    assert losses[0] == pytest.approx(math.log(100_000), abs=0.5) and losses[-1] < losses[0] - 3


def test_a_million_rare_words_do_not_push_out_a_common_one(tmp_path, prepare_text):
    lines = (f"{i}" + ("\n" if i % 2 else " common\n") for i in range(1_200_000))
    prepare_text("".join(lines), "--vocab-size", 40)
    assert "common" in (tmp_path / "out/vocab.txt").read_text().split()


def test_well_laid_out_text_gets_statistics_and_no_warning(tmp_path, text):
    result = prepare(text, tmp_path / "out", "--vocab-size", 160)
    documents = read_shard(tmp_path / "out/shard-00000.bin")
    sentences = list(itertools.chain(*documents))
    figures = {line.split()[0]: line.split()[1] for line in result.stdout.splitlines()}
    counts = [len(documents), len(sentences), sum(map(len, sentences)), 0]
    assert [int(figures[k]) for k in ("documents", "sentences", "tokens", "unknown")] == counts
    assert "warning" not in result.stderr


@pytest.mark.parametrize(
    ("written", "warning"),
    [
        ("A short sentence.\n\n" * 20, "double-spaced"),
        ("A short sentence.\n" * 20, "no blank line"),
        ('{"text": "A short sentence."}\n' * 20, "most records hold one sentence"),
        ("A title\n" + '{"text": "A short sentence."}\n' * 20, "looks like JSON Lines"),
        ("Few words.\n", "of the 300 tokens asked for"),
        ("".join(map(chr, range(0x4E00, 0x5000))), "unknown to the vocabulary; raise --vocab-size"),
    ],
)
def test_likely_mistakes_are_named(prepare_text, written, warning):
    assert warning in prepare_text(written).stderr


HARMED = [
    "Çocuklar bahçede",
    "한국어 문장입니다",
    "ILIK ılık",
    "Мой край",
    "हिन्दी",
    "がぎ",
    "cafe\u0301",
]


@pytest.mark.parametrize("words", HARMED)
def test_by_default_text_is_learnt_as_it_is_if_lower_casing_would_harm_any(
    tmp_path, text, prepare_text, words
):
    """The words come last, after many chunks of English."""
    written = text.read_text() * 20 + words + "\n"
    assert "tokens, cased" in prepare_text(written, "--vocab-size", 900).stdout
    tokens = (tmp_path / "out/vocab.txt").read_text().split()
    ids = read_shard(tmp_path / "out/shard-00000.bin")[-1][-1]
    assert " ".join(tokens[id] for id in ids).replace(" ##", "") == words
    options = ("--vocab-size", 900, "--cased", "--threads", 1)
    succeed(*prepare_command("-", tmp_path / "cased", *options), stdin=written.encode())
    assert contents(tmp_path / "out") == contents(tmp_path / "cased")


def test_text_that_loses_only_its_capitals_is_lower_cased(tmp_path, text, corpus):
    prepare(text, tmp_path, "--vocab-size", 160, "--uncased")
    assert contents(tmp_path) == contents(corpus)


def test_harm_that_was_asked_for_is_warned_of(prepare_text):
    result = prepare_text("Güneş açtı.\n", "--uncased")
    assert "tokens, uncased" in result.stdout and "--cased leaves the text" in result.stderr


SMALL = [*"abcdefghijklmnopqrstuvwxyz", "seoul"]


@pytest.mark.parametrize(
    ("tokens", "word", "contrary"),
    [
        (["Seoul", "Ankara", "the"], "Seoul", "--uncased"),
        (["Ödül", "Şu"], "Ödül", "--uncased"),
        (SMALL, "Séoul", "--cased"),
        ([*SMALL, "güneş"], "Güneş", "--cased"),
        (["한국"], "한국", None),
        ([*SMALL, "DNA"], "Seoul", None),
    ],
)
def test_case_and_accents_follow_from_a_bare_vocabulary(tmp_path, text, tokens, word, contrary):
    vocabulary = write_vocabulary(tmp_path / "tokens.txt", tokens)
    (ids,) = tokenize(vocabulary, [word])
    assert ids == [5 + tokens.index(word if word in tokens else word.lower().replace("é", "e"))]
    if contrary:
        command = prepare_command(text, tmp_path / "out", "--vocab", vocabulary, contrary)
        assert f"leave out {contrary}" in refusal(*command)


def test_a_vocabulary_that_suits_both_cases_takes_either_flag(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "tokens.txt", ["the", "The"])
    found = [tokenize(vocabulary, ["The"], *flag) for flag in ((), ["--uncased"], ["--cased"])]
    assert found == [[[5]], [[5]], [[6]]]


@pytest.mark.parametrize("name", [".", "vocab.txt"])
def test_case_follows_from_a_corpus(tmp_path, prepare_text, name):
    prepare_text("The the\n", "--cased")
    given = tmp_path / "out" / name
    prepare(tmp_path / "text.txt", tmp_path / "again", "--vocab", given)
    assert contents(tmp_path / "again") == contents(tmp_path / "out")
    assert "is cased" in refusal("gradsum-bert", "tokenize", "--vocab", given, "--uncased")


def test_a_corpus_shares_a_folder_only_with_a_model_of_its_tokenizer(tmp_path, text):
    prepare(text, tmp_path, "--vocab-size", 99)
    succeed(*train_command(tmp_path, tmp_path, "--steps", 1))
    before = contents(tmp_path)
    said = refusal(*prepare_command(text, tmp_path, "--vocab-size", 98))
    assert "tokenizer_config.json belongs to a model with another tokenizer" in said
    prepare(text, tmp_path, "--vocab-size", 99)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"ok\n" * 9999 + b"\xff\n", "bad.txt, line 10000"),
    ],
    ids=["empty", "blank", "not-utf-8"],
)
def test_bad_text_leaves_no_output_and_spares_an_earlier_corpus(tmp_path, text, written, message):
    (tmp_path / "bad.txt").write_bytes(written)
    prepare(text, tmp_path / "old", "--vocab-size", 99)
    before = contents(tmp_path / "old")
    for output in (tmp_path / "new", tmp_path / "old"):
        options = ("--vocab", tmp_path / "old/vocab.txt")
        assert message in refusal(*prepare_command(tmp_path / "bad.txt", output, *options))
    assert not (tmp_path / "new").exists()
    assert contents(tmp_path / "old") == before


def test_a_write_that_fails_leaves_no_output(tmp_path, text):
    command = prepare_command(text, tmp_path / "out", "--vocab-size", 99)
    assert "File too large" in refusal("prlimit", "--fsize=2000", *command)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["vocab.txt", "corpus.json", "shard-00000.bin"])
def test_an_unrelated_file_is_never_replaced(tmp_path, text, name):
    (tmp_path / name).write_text("{}")
    assert f"{name} is in the way" in refusal(*prepare_command(text, tmp_path, "--vocab-size", 99))
    assert contents(tmp_path) == {name: b"{}"}


def test_preparing_again_replaces_the_corpus_and_nothing_else(tmp_path, text, corpus):
    (tmp_path / "notes.txt").write_text("mine")
    prepare(text, tmp_path, "--vocab-size", 99)
    (tmp_path / "shard-00001.bin").write_bytes((tmp_path / "shard-00000.bin").read_bytes())
    prepare(text, tmp_path, "--vocab-size", 160)
    assert contents(tmp_path) == {**contents(corpus), "notes.txt": b"mine"}


def test_the_vocabulary_given_may_lie_in_the_output(tmp_path, text, corpus):
    saved = (corpus / "vocab.txt").read_text().encode("utf-16")
    (tmp_path / "vocab.txt").write_bytes(saved)
    prepare(text, tmp_path, "--vocab", tmp_path / "vocab.txt")
    assert contents(tmp_path) == {**contents(corpus), "vocab.txt": saved}
    succeed("dump_batches", "--data", tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_is_not_taken_for_a_corpus(tmp_path, text, corpus, stop):
    output = tmp_path / "out"
    command = prepare_command("-", output, "--vocab", corpus / "vocab.txt")
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(text.read_bytes() * 30)
        process.stdin.flush()
        deadline = time.monotonic() + 60
        while not list(output.glob(".*/shard*")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert "another gradsum-bert is writing" in refusal(*command)
        process.send_signal(stop)
    assert process.returncode == -stop
    assert output.exists() == (stop == signal.SIGKILL)
    assert attempt("dump_batches", "--data", output).returncode == 1
    succeed(*command, stdin=text.read_bytes())
    assert contents(output) == contents(corpus)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("missing.txt", ("--vocab-size", 99), "cannot open missing.txt"),
        ("-", ("--vocab-size", 99), "stdin is empty"),
        ("-", ("--vocab-size", 99, "--plain-text", "--json-field", "a"), "not both"),
        ("-", ("--vocab", "v", "--vocab-size", 99), "either --vocab or --vocab-size"),
        ("-", ("--vocab", "missing.txt"), "cannot open missing.txt"),
    ],
)
def test_mistakes_in_the_command_are_named(tmp_path, name, options, message):
    assert message in refusal(*prepare_command(name, tmp_path / "out", *options))
    assert not (tmp_path / "out").exists()


def test_a_vocabulary_is_learnt_when_none_is_given(tmp_path, text):
    assert "of the 30000 tokens asked for" in prepare(text, tmp_path / "usual").stderr
    prepare(text, tmp_path / "asked", "--vocab-size", 30000)
    assert contents(tmp_path / "usual") == contents(tmp_path / "asked")
