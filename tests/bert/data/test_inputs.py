"""What `gradsum-bert prepare` reads: folders, pipes and every format, on many threads."""

import bz2
import csv
import gzip
import html
import io
import json
import lzma
import os
import pty
import random
import shutil
import subprocess
import sys
import tarfile
import zipfile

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

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.sanitize

LEARN = ("--vocab-size", 160)


@pytest.fixture(autouse=True)
def python_with_pyarrow(monkeypatch):
    """The commands stay first."""
    ours = os.path.dirname(shutil.which("gradsum-bert"))
    folders = [ours, os.path.dirname(sys.executable), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))


def documents_of(text):
    """Blank lines inside a record must not end its document."""
    return [document.replace(". ", ".\n\n \r\n") for document in text.split("\n\n")]


def as_records(text, field="text"):
    others = {"id": 10**400, "score": float("nan"), "low": -float("inf"), "\0": ["\ud83d"]}
    return "".join(json.dumps({**others, field: each}) + "\n" for each in documents_of(text))


def as_articles(text):
    tag = '<doc id="7" url="https://wiki.example/wiki?curid=7" title="A "b" > c">'
    bodies = (html.escape(each, quote=False) for each in documents_of(text))
    return "".join(f"{tag}\n{body}\n\n</doc>\n" for body in bodies)


def as_csv(text, field="text", **dialect):
    rows = [(i, each, 'A "title", too') for i, each in enumerate(["", *documents_of(text)])]
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([("", field, "title"), *rows])
    return file.getvalue()


def table_of(text, field="text", kind=None):
    documents = [None, "", *documents_of(text)]
    return pa.table({"id": range(len(documents)), field: pa.array(documents, kind)})


def written(write, table, **options):
    file = io.BytesIO()
    write(table, file, **options)
    return file.getvalue()


def write_arrow(table, file, new=pa.ipc.new_stream, compression=None):
    with new(file, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=100)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two(compress, data):
    return compress(data[:999]) + compress(data[999:])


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
    "json-pandas": lambda text: ('{"text": NaN}\n' + as_records(text)).encode(),
    "json-zstd": lambda text: in_two(zstd, as_records(text).encode()),
    "xz": lambda text: in_two(lzma.compress, text.encode()),
    "bzip2-utf-16": lambda text: in_two(bz2.compress, text.encode("utf-16")),
    "articles": lambda text: as_articles(text).encode(),
    "articles-bzip2": lambda text: bz2.compress(as_articles(text).encode()),
    "csv": lambda text: as_csv(text).encode(),
    "csv-excel": lambda text: (as_csv(text, "Text", delimiter=";") + ";;\r\n").encode("utf-8-sig"),
    "csv-quoted": lambda text: gzip.compress(as_csv(text, quoting=csv.QUOTE_ALL).encode()),
    "tsv": lambda text: as_csv(text, delimiter="\t", lineterminator="\n").encode("utf-16"),
}

TABLES = {
    "parquet": lambda text: written(pq.write_table, table_of(text), row_group_size=70),
    "parquet-large": lambda text: written(
        pq.write_table, table_of(text, "TEXT", pa.large_string()), compression="zstd"
    ),
    "arrow-stream": lambda text: written(write_arrow, table_of(text)),
    "arrow-file": lambda text: written(
        write_arrow,
        table_of(text, kind=pa.dictionary(pa.int32(), pa.string())),
        new=pa.ipc.new_file,
        compression="lz4",
    ),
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


@pytest.mark.parametrize("form", TABLES)
def test_every_kind_of_table_gives_the_same_corpus(tmp_path, text, corpus, form):
    (tmp_path / "saved").write_bytes(TABLES[form](text.read_text()))
    result = prepare(tmp_path / "saved", tmp_path / "out", "--vocab", corpus / "vocab.txt")
    assert contents(tmp_path / "out") == contents(corpus)
    assert result.stderr == ""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10's csv cannot write a NUL")
def test_awkward_articles_give_the_same_corpus_in_every_format(tmp_path):
    rng = random.Random(1)
    words = ["a", '"b"', "c,", "d;", "&", "&amp;", "<i>", "</doc>x", "NaN", "Infinity", "\\n"]
    words += "ş한😀\U0002d800\\\t\0'!"
    text = "\n\n".join("A " + " ".join(rng.choices(words, k=40)) for _ in range(60))
    results = {}
    for form in "plain", "articles", "json-zstd", "csv", "tsv", "parquet":
        (tmp_path / form).write_bytes((SAVED | TABLES)[form](text))
        result = prepare(tmp_path / form, tmp_path / "out", "--vocab-size", 60, "--cased")
        assert "documents   60 " in result.stdout
        results[form] = contents(tmp_path / "out")
    assert [form for form in results if results[form] != results["plain"]] == []


def test_half_a_surrogate_pair_is_dropped_and_nothing_with_it(tmp_path):
    rng = random.Random(2)
    pieces = ["\ud83d", "\ude00", "😀", "ş", "a", " ", "\t", '"', "\\", "u"]
    texts = ["A " + "".join(rng.choices(pieces, k=8)) for _ in range(300)]
    (tmp_path / "json").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    paired = "\n\n".join(texts).encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
    (tmp_path / "plain").write_text(paired)
    for name in "json", "plain":
        prepare(tmp_path / name, tmp_path / f"{name}-out", *LEARN, "--cased")
    assert contents(tmp_path / "json-out") == contents(tmp_path / "plain-out")


@pytest.mark.parametrize(
    ("name", "saved", "documents"),
    [
        ("a.tsv", 'id\ttext\n1\t"a b\n2\tb "a"\n3\t"a"\n', ['"a b', 'b "a"', '"a"']),
        ("a.tsv", 'id\ttext\n1\t"a b\n2\tb\n', ['"a b', "b"]),
        ("a.csv", 'id,text\n1,a"\n2,"a, b"\n', ['a"', "a, b"]),
        ("a.csv", "id,text\n1,a\rb\n \n2,b,,\n", ["a b", "b"]),
        ("a.csv", 'id,text\r1,"a\nb"\r2,b\r', ["a\nb", "b"]),
        ("A.CSV", 'text\na, b\n"b ""a"""\n', ["a, b", 'b "a"']),
        ("a.csv", "TEXT, text \na, b\n", ["b"]),
        ("a.txt", "Images, text, and sound\n\na\n", ["Images, text, and sound", "a"]),
        ("a", ',text\n0,"a, b"\n1,b\n', ["a, b", "b"]),
        ("a.txt", "Page ID (wiki)\tbaşlık\t2019\ttext\n1\ta\ta\tb\n", ["b"]),
        ("a.csv", "sep=;\nid;text\n1;a, b\n", ["a, b"]),
        ("a.txt", "id|text\n1|a, b\n", ["a, b"]),
        ("a.txt", "[a] b\n\n<a href=b>\n", ["[a] b", "<a href=b>"]),
    ],
    ids=range(13),
)
def test_rows_are_read_as_their_writer_meant(tmp_path, name, saved, documents):
    vocabulary = write_vocabulary(tmp_path / "tokens.txt", 'ab",')
    (tmp_path / name).write_bytes(saved.encode())
    (tmp_path / "meant").write_text("\n\n".join(documents))
    prepare(tmp_path / name, tmp_path / "out", "--vocab", vocabulary)
    prepare(tmp_path / "meant", tmp_path / "expected", "--vocab", vocabulary, "--plain-text")
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


PROSE = [
    "Well,well,well.",
    "Yes,no,maybe",
    "Chapter\tOne\tIntroduction",
    "1,000",
    "Text",
    "Text;",
    "[1]",
    '["Hello," he says]',
    "<html> is the root of a page.",
    "<HTML5 at work>",
    "#!/bin/sh starts a script. ",
    "%PDF-1.4 is what?",
]


def test_prose_that_starts_like_something_else_is_prose(tmp_path):
    (tmp_path / "in").mkdir()
    for i, start in enumerate(PROSE):
        (tmp_path / f"in/{i}").write_text(f'{start}\n"One," she said, "two; three."\na,b,c\n')
    prepare(tmp_path / "in", tmp_path / "out", *LEARN)
    prepare(tmp_path / "in", tmp_path / "expected", *LEARN, "--plain-text")
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_a_dataset_is_read_without_the_files_that_accompany_it(tmp_path, text, corpus):
    folder = tmp_path / "dataset"
    documents = text.read_text().split("\n\n")
    first, second, third = ("\n\n".join(documents[at : at + 50]) for at in (0, 50, 100))
    files = {
        "README.md": b"---\nlicense: mit\n---\nAbout the data.",
        "LICENSE": b"Some terms.",
        "dataset_dict.json": b'{"splits": ["train"]}',
        "data/train-00000.parquet": written(pq.write_table, table_of(first, "body")),
        "data/train-00001.parquet": written(pq.write_table, table_of("", "body").slice(0, 0)),
        "data/_SUCCESS": b"",
        "more/state.json": as_records(second, "body").encode(),
        "train/cache-0123abcd.arrow": written(write_arrow, table_of(third, "body")),
        "train/data-00000-of-00001.arrow": written(write_arrow, table_of(third, "body")),
        "train/dataset_info.json": b'{\n  "citation": ""\n}',
        "train/state.json": b'{\n  "_split": "train"\n}',
    }
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    result = prepare(folder, tmp_path / "out", *LEARN, "--text-field", "body")
    assert contents(tmp_path / "out") == contents(corpus)
    assert result.stderr.count("leaving out") == 7 and "files       4 " in result.stdout
    (folder / "a.jsonl").write_text(as_records(first))
    inputs = ("--input", folder / "README.md", folder / "a.jsonl")
    said = refusal("gradsum-bert", "prepare", *inputs, "--output", tmp_path / "out")
    assert "README.md only accompanies the dataset" in said


def test_a_missing_reader_of_tables_comes_with_its_remedy(tmp_path, text, monkeypatch):
    (tmp_path / "a.parquet").write_bytes(TABLES["parquet"](text.read_text()))
    command = prepare_command(tmp_path / "a.parquet", tmp_path / "out")
    command[0] = shutil.which(command[0])
    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"))
    assert "Python 3.10 or later is needed on PATH" in refusal(*command)
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pyarrow.py").write_text("raise SystemExit('the working folder was searched')")
    monkeypatch.delenv("PYTHONPATH")
    assert "venv/bin/python3 lacks it; run 'pip install pyarrow'" in refusal(*command)


def test_the_field_can_be_named(tmp_path, text, corpus):
    (tmp_path / "saved").write_text(as_records(text.read_text(), "içerik"))
    command = prepare_command(tmp_path / "saved", tmp_path / "out", *LEARN)
    assert 'with --text-field (this line has "içerik")' in refusal(*command)
    assert "(0 plain, 1 " in succeed(*command, "--json-field", "içerik").stdout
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
    (folder / "notes").write_text("About these files.")
    assert "others as plain text" in succeed(*command).stderr
    assert "notes, line 1" in refusal(*command, "--json-field", "text")


def tar_of(data):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("a-name-that-is-long-enough.txt")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


RECORD = b'{"text": "fine"}\n'
PACKED = gzip.compress(b"fine\n" * 7)
LONG = b"fine\n" * 7
CUT = ": the compressed data cannot be unpacked"
NOT_UTF8 = ", line 2: byte 1 (0xE9) is not UTF-8; "
BAD_GZIP = ", after line 7: the gzip data is damaged or cut short"

DAMAGED = [
    (PACKED[:-3], BAD_GZIP),
    (PACKED + PACKED[:-8] + bytes(8), BAD_GZIP),
    (PACKED + b"more text", BAD_GZIP),
    (PACKED + bytes(1) + PACKED[1:] + PACKED, BAD_GZIP),
    (b"fine\n\xe9\n", NOT_UTF8 + "convert the text"),
    (gzip.compress(b"fine\n\xe9\n"), NOT_UTF8 + "unless the compressed file is damaged"),
    (zstd(b"fine\n\xe9\n"), NOT_UTF8 + "unless the compressed file is damaged"),
    (zstd(LONG)[:-3], CUT),
    (lzma.compress(LONG)[:-3], CUT),
    (bz2.compress(LONG)[:-3], CUT),
    (bz2.compress(b"fine\n") + b"BZ?" + bytes(30), ", after line 1: other bytes follow"),
    (b"id,text\n1,fine\n2,one, two\n", ", line 3: the header has 2 columns, but this row 3"),
    (b'id,text,url\n1,"a\nb",c\n2,cut', ", line 4: the header has 3 columns, but this row 2"),
    (b'id,text\n1,fine\n2,"cut\nshort', ", line 3: a quote is never closed"),
    (b"id,url,body\n1,a,b\n", ' starts like CSV or TSV, but has no column "text"'),
    (RECORD * 2 + RECORD[:-4], ", line 3: premature end of input"),
    (RECORD + b"\n[1]", ", line 3: not an object"),
    (RECORD + RECORD.strip() * 2, ", line 2: end of file expected"),
    (RECORD + b'{"text": ["a"]}', ', line 2: the field "text" is not a string'),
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


def zip_of(data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.txt"), data)
    return file.getvalue()


PARQUET = written(pq.write_table, table_of("Some words."))
NOT_TEXT = {
    "twice.gz": (gzip.compress(PACKED), "binary (gzip compressed data"),
    "a.tar.gz": (tar_of(b"fine"), "tar archive"),
    "a.zip": (zip_of(b"fine\n" * 999), "binary (Zip archive"),
    "a.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17), "binary (PNG image"),
    "a.bin": (random.Random(0).randbytes(999), "is not text but binary"),
    "a.pdf": (b"%PDF-1.4\n1 0 obj\n", "PDF"),
    "page": (b"\n<!DOCTYPE html>\n<p>Words.", "is markup"),
    "a.xml.bz2": (bz2.compress(b'<mediawiki xmlns="a">\n'), "extract its text with WikiExtractor"),
    "load.py": (b"import datasets\n", "is a program"),
    "array": (b'[{"text": "Some words."}]', "one whole object on each line"),
    "config": (b'{\n  "a": 1\n}', "one whole object on each line"),
    "latin.txt": (b"fine\n" * 99 + b"caf\xe9", "line 100: byte 4 (0xE9) is not UTF-8"),
    "body.jsonl": (b'{"body": "Words."}', 'no field "text"'),
    "headless.csv": (b"1,Some words.\n", 'no column "text"'),
    "two.txt": (b"label\tsentence\n1\tSome words.\n", 'no column "text"'),
    "first.txt": (b'body,id\n"A title\nSome words.",1\n', 'no column "text"'),
    "spaced.txt": (b"Unnamed: 0,url,body\n1,a,Some words.\n", 'no column "text"'),
    "titled": (b"A report,,\n\nid,url,text\n1,a,Words.\n", "line 3: this is like the header"),
    "inline": (b'<doc id="1">Some words.\n</doc>\n', "is markup"),
    "lists": (b'[1, "Some words."]\n', "one whole object on each line"),
    "printed": (b"{'text': 'Some words.'}\n", "json.dumps"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "a.parquet.gz": (gzip.compress(PARQUET), "neither compressed nor piped"),
    "cut.parquet": (PARQUET[:-9], "damaged, cut short or unreadable"),
    "cut.arrow": (written(write_arrow, table_of("Words."))[:16], "damaged, cut short"),
    "ids.arrow": (written(write_arrow, pa.table({"text": [[1]]})), "holds list<item: int64>"),
    "body.parquet": (written(pq.write_table, table_of("", "body")), "the columns are id, body"),
}


@pytest.mark.parametrize("name", NOT_TEXT)
def test_a_wrong_file_is_refused_before_any_work(tmp_path, name):
    """Nothing ever writes to the pipe that comes first."""
    saved, cause = NOT_TEXT[name]
    (tmp_path / name).write_bytes(saved)
    os.mkfifo(tmp_path / "pipe")
    inputs = ("--input", tmp_path / "pipe", tmp_path / name)
    said = refusal("timeout", 60, "gradsum-bert", "prepare", *inputs, "--output", tmp_path / "out")
    assert str(tmp_path / name) in said and cause in said


def test_a_table_that_is_cut_short_after_its_first_rows_gives_no_corpus(tmp_path, text):
    (tmp_path / "a.arrow").write_bytes(TABLES["arrow-stream"](text.read_text())[:-99])
    said = refusal(*prepare_command(tmp_path / "a.arrow", tmp_path / "out"))
    assert "a.arrow, read as Parquet or Arrow: the file is damaged, cut short" in said
    assert not (tmp_path / "out").exists()


def test_json_that_is_not_one_object_a_line_is_not_taken_for_text(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps([{"text": "Some words."}], indent=2))
    message = refusal(*prepare_command(tmp_path / "all.json", tmp_path / "out", *LEARN))
    assert "all.json, line 1" in message and "one whole object on each line" in message


@pytest.mark.slow
def test_the_ends_of_chunks_do_not_change_which_words_are_forgotten(tmp_path):
    """Over a million different words, so that some are forgotten, and one line of 2.4 MB."""
    rng = random.Random(4)
    words = [f"{rng.getrandbits(22):x}" for _ in range(1_700_000)]
    lines = [" ".join(words[at : at + 10]) for at in range(0, 1_350_000, 10)]
    lines = [line + "\n" * (rng.random() < 0.001) for line in lines]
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
    rng = random.Random(4)
    words = [f"{rng.getrandbits(14):x}" + rng.choice(" \n") for _ in range(300_000)]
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
