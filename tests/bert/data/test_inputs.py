"""What `gradsum-bert prepare` reads: folders, pipes, gzip and JSON Lines, on many threads."""

import bz2
import gzip
import io
import json
import lzma
import os
import pty
import random
import shutil
import subprocess
import tarfile

import pytest

from bert.driver import (
    DEADLINE,
    contents,
    prepare,
    prepare_command,
    read_shard,
    refusal,
    succeed,
    write_vocabulary,
)

pytestmark = pytest.mark.sanitize

LEARN = ("--vocab-size", 160)


def as_records(text, field="text"):
    """Blank lines inside a record must not end its document."""
    documents = [document.replace(". ", ".\n\n \r\n") for document in text.split("\n\n")]
    return "".join(json.dumps({"id": 10**30, field: each}) + "\n" for each in documents)


def in_members(data):
    """As bgzip and `cat a.gz b.gz` leave it: cut anywhere, with an empty member and padding."""
    members = [data[at : at + 999] for at in range(0, len(data), 999)]
    return b"".join(map(gzip.compress, [*members, b""])) + bytes(100)


SAVED = {
    "plain": lambda text: text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-members": lambda text: in_members(text.encode()),
    "gzip-utf-16": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
    "json": lambda text: as_records(text).encode(),
    "json-gzip": lambda text: gzip.compress(as_records(text).rstrip().encode()),
    "json-windows": lambda text: (
        ("\n" + as_records(text)).replace("\n", " \r\n\r\n").encode("utf-16")
    ),
    "json-empty-records": lambda text: (
        '{"text": null}\n{"text": ""}\n' + as_records(text)
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_corpus_from_a_file_or_a_pipe(tmp_path, text, corpus, form):
    saved = SAVED[form](text.read_text())
    (tmp_path / "saved").write_bytes(saved)
    for source in (tmp_path / "saved", "-", "/dev/stdin"):
        result = succeed(*prepare_command(source, tmp_path / "out", *LEARN), stdin=saved)
        assert contents(tmp_path / "out") == contents(corpus)
        assert "warning" not in result.stderr
        shutil.rmtree(tmp_path / "out")


def test_the_field_can_be_named(tmp_path, text, corpus):
    (tmp_path / "saved").write_text(as_records(text.read_text(), "içerik"))
    command = prepare_command(tmp_path / "saved", tmp_path / "out", *LEARN)
    assert 'with --json-field (this line has "içerik")' in refusal(*command)
    assert "(0 plain, 1 JSON Lines)" in succeed(*command, "--json-field", "içerik").stdout
    assert contents(tmp_path / "out") == contents(corpus)


def test_escapes_are_decoded_unless_the_text_is_said_to_be_plain(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "tokens.txt", ["ş", "😀", '"', "{"])
    (tmp_path / "saved").write_text(json.dumps({"text": 'ş\0 😀\t"'}))
    command = prepare_command(
        tmp_path / "saved", tmp_path / "out", "--vocab", vocabulary, "--cased"
    )
    succeed(*command)
    assert read_shard(tmp_path / "out/shard-00000.bin") == [[[5, 6, 7]]]
    assert "looks like JSON Lines" in succeed(*command, "--plain-text").stderr
    assert read_shard(tmp_path / "out/shard-00000.bin")[0][0][:2] == [8, 7]


def test_a_folder_is_read_in_the_order_of_its_names(tmp_path, text, corpus):
    folder = tmp_path / "books"
    names = ["B.txt", "a/1.gz", "a/deep/z", "b.txt", "../outside.txt"]
    documents = text.read_text().split("\n\n")
    for i, name in reversed(list(enumerate(names))):
        part = "\n\n".join(documents[30 * i : 30 * i + 30]).encode()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(part) if name.endswith(".gz") else part)
    (folder / "link").symlink_to("../outside.txt")
    (folder / "a/loop").symlink_to("..")
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text("hidden")
    (folder / ".DS_Store").write_bytes(b"\xff")
    shutil.copytree(corpus, folder / "an-earlier-corpus")
    for _ in range(2):
        assert "files       5 " in prepare(folder, folder / "out", *LEARN).stdout
        assert contents(folder / "out") == contents(corpus)
    prepare(folder, tmp_path / "out", "--vocab", shutil.copy(corpus / "vocab.txt", folder))
    assert contents(tmp_path / "out") == contents(corpus)


def test_a_folders_faults_are_named(tmp_path):
    folder = tmp_path / "books"
    folder.mkdir()
    command = prepare_command(folder, tmp_path / "out", *LEARN)
    assert "holds no file to read" in refusal(*command)
    assert "both the input and the output" in refusal(*prepare_command(folder, folder, *LEARN))
    (folder / "a.jsonl").symlink_to("../moved")
    assert "a.jsonl is a link to nothing" in refusal(*command)
    (tmp_path / "moved").write_text('{"text": "Some words."}')
    (folder / "README").write_text("About these files.")
    assert "others as plain text" in succeed(*command).stderr
    assert "README, line 1" in refusal(*command, "--json-field", "text")


def tar_of(data):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("a-name-that-is-long-enough.txt")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


RECORD = b'{"text": "fine"}\n'
PACKED = gzip.compress(b"fine\n" * 7)

DAMAGED = [
    (PACKED[:-3], ", after line 7: the gzip data is cut short"),
    (PACKED + PACKED[:-8] + bytes(8), ", after line 7: the gzip data is damaged (incorrect data"),
    (PACKED + b"more text", ", after line 7: the gzip data is damaged (incorrect header"),
    (gzip.compress(b"fine\n\xe9\n"), ", line 2: byte 1 (0xE9) is not UTF-8"),
    (gzip.compress(PACKED), " is compressed, and not just with gzip"),
    (bz2.compress(b"fine"), " is compressed, and not just with gzip"),
    (lzma.compress(b"fine"), " is compressed, and not just with gzip"),
    (tar_of(b"fine"), " is a tar archive"),
    (b"PAR1\x15\x04\x15", " is Parquet"),
    (RECORD * 2 + RECORD[:-4], ", line 3: premature end of input"),
    (RECORD + b"\n[1]", ", line 3: not an object"),
    (RECORD + RECORD.strip() * 2, ", line 2: end of file expected"),
    (RECORD + b'{"text": ["a"]}', ', line 2: the field "text" is not a string'),
    (RECORD + b'{"text": "\\ud83d"}', ", line 2: invalid Unicode"),
    (RECORD + b"[" * 100_000, ", line 2: nested more than 2048 deep"),
    (RECORD * 50_000 + b"{}\n" * 400_000 + b"\xff", ', line 50001: no field "text"'),
    (RECORD + b"{}\n\xff", ', line 2: no field "text"'),
]


@pytest.mark.parametrize(("saved", "message"), DAMAGED, ids=range(len(DAMAGED)))
def test_the_first_damage_is_reported_with_its_place(tmp_path, corpus, saved, message):
    (tmp_path / "saved").write_bytes(saved)
    for source, options in (tmp_path / "saved", ("--vocab", corpus / "vocab.txt")), ("-", LEARN):
        command = prepare_command(source, tmp_path / "out", *options, "--threads", 4)
        name = "stdin" if source == "-" else source
        assert f"{name}{message}" in refusal(*command, stdin=saved)
        assert not (tmp_path / "out").exists()


def test_json_that_is_not_one_object_a_line_is_not_taken_for_text(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps([{"text": "Some words."}], indent=2))
    message = refusal(*prepare_command(tmp_path / "all.json", tmp_path / "out", *LEARN))
    assert "all.json, line 1" in message and "one whole object on each line" in message


@pytest.mark.slow
def test_the_ends_of_chunks_do_not_change_which_words_are_forgotten(tmp_path):
    """Over a million different words, so that some are forgotten, and one line of 2.4 MB."""
    dice = random.Random(4)
    words = [f"{dice.getrandbits(22):x}" for _ in range(1_700_000)]
    lines = [" ".join(words[at : at + 10]) for at in range(0, 1_350_000, 10)]
    lines = [line + "\n" * (dice.random() < 0.001) for line in lines]
    lines.insert(70_000, " ".join(words[1_350_000:]))
    results = []
    for threads, line_end in (1, "\n"), (7, "   \n"):
        (tmp_path / "text.txt").write_text(line_end.join(lines))
        options = ("--vocab-size", 400, "--threads", threads)
        result = prepare(tmp_path / "text.txt", tmp_path / "out", *options)
        results.append((result.stdout, contents(tmp_path / "out")))
    assert results[0] == results[1]


@pytest.mark.threads
def test_threads_change_nothing(tmp_path):
    """The last line is too long to be counted apart."""
    dice = random.Random(4)
    words = [f"{dice.getrandbits(14):x}" + dice.choice(" \n") for _ in range(300_000)]
    (tmp_path / "text.txt").write_text("".join(words) + "\n" + "zyzzyva " * 300_000)
    for threads in 1, 7:
        prepare(tmp_path / "text.txt", tmp_path / f"{threads}", *LEARN, "--threads", threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "7")
    assert "zyzzyva" in (tmp_path / "7/vocab.txt").read_text().split()


def test_documents_and_sentences_survive_many_chunks(tmp_path, text, corpus):
    (tmp_path / "text.txt").write_text((text.read_text().replace(". ", ".\n") + "\n") * 60)
    options = ("--vocab", corpus / "vocab.txt", "--threads", 3)
    result = prepare(tmp_path / "text.txt", tmp_path / "out", *options)
    documents = read_shard(corpus / "shard-00000.bin") * 60
    assert read_shard(tmp_path / "out/shard-00000.bin") == documents
    assert f"documents   {len(documents)} (0.0% have one sentence)" in result.stdout
    assert f"sentences   {sum(map(len, documents))} " in result.stdout


def test_a_terminal_gets_a_bar_and_a_log_does_not(tmp_path, text):
    command = prepare_command(text, tmp_path / "out", *LEARN)
    assert "\r" not in succeed(*command).stderr
    screen, terminal = pty.openpty()
    subprocess.run(list(map(str, command)), stderr=terminal, check=True, timeout=DEADLINE)
    os.write(terminal, b"\n")
    with open(screen, "rb") as output, open(terminal, "wb"):
        shown = output.readline().decode()
    assert "\rcounting words: [##############] 100%, 0:00 left" in shown
    assert "\rtokenising: [" in shown and shown.endswith("\r\033[K\r\n")
