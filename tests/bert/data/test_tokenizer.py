"""`gradsum-bert tokenize` against Hugging Face's tokenizers, and the reader of users' text."""

import gzip
import os
import pty
import random
import select
import shutil
import subprocess

import pytest

from bert.driver import DEADLINE, refusal, succeed, tokenize, write_vocabulary

PUBLISHED = ["uncased", "cased", "multilingual-cased"]

LINES = [
    "Hello, World! It's 3.14, isn't it? (Unaffable) e-mail@example.org $5+2=7 ~`^|<>",
    "İstanbul'da ılık bir gün; ŞÇĞÖÜ şçğöü IĞDIR çalışıyorlarmış",
    "我们在北京学习机器学习。日本語のテキスト、ｶﾀｶﾅ！𠀀𫠠豈",
    "한국어 문장을 토큰으로 나눕니다 각",
    "ΟΔΥΣΣΕΥΣ Οδυσσεύς; ΐ \u037e ᾼ",
    "naïve cafe\u0301 Ångström ﬁne ǅ ẞ a≠b \u0301lone",
    "हिन्दी भाषा। বাংলা কো ไทยภาษา العَرَبِيَّة؟ עִבְרִית",
    "emoji 😀 👩\u200d👩\u200d👧 ❤\ufe0f 🇹🇷 a😀b",
    "con\x00tr\x07ol\x1f \x7f\x85s\u00adoft \ufffd zero\u200bwidth \ufeffmark \ue000 a\x0bb\x0cc",
    "tab\tand\rreturn\u00a0no\u2003break\u2028line\u3000wide",
    "[CLS] a[MASK]b [SEP][PAD] [UNK]s [mask] [MASK [[MASK]] [MA\u200bSK] [unused1] ##ing",
    " ".join(["a" * 100, "a" * 101, "é" * 100, "é" * 101, "각" * 33, "각" * 34, "b" * 5000 + "."]),
    "",
    "   ",
]


@pytest.fixture(scope="module", params=PUBLISHED)
def published(request, tmp_path_factory):
    """Asserts that lines get Hugging Face's ids under one of Google's vocabularies, from which
    alone the case must follow."""
    hub = pytest.importorskip("huggingface_hub")
    transformers = pytest.importorskip("transformers")
    name = f"google-bert/bert-base-{request.param}"
    try:
        vocabulary = shutil.copy(
            hub.hf_hub_download(name, "vocab.txt"), tmp_path_factory.mktemp("v")
        )
        reference = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")

    def check(lines):
        expected = reference(lines, add_special_tokens=False)["input_ids"]
        assert_same(lines, tokenize(vocabulary, lines), expected)

    return check


def assert_same(lines, ours, expected):
    for line, got, wanted in zip(lines, ours, expected, strict=True):
        assert got == wanted, ascii(line)


def test_ids_match_hugging_face_in_many_scripts(published):
    published(LINES)


def test_ids_match_hugging_face_on_shuffled_fragments(published):
    rng = random.Random(5)
    source = " ".join(LINES[:-3])
    fragments = [source[at : at + size] for at in range(len(source)) for size in (1, 3, 7)]
    published(["".join(rng.choices(fragments, k=20)) for _ in range(1000)])


def test_ids_match_hugging_face_on_wikitext(published, shared_data):
    published((shared_data / "wikitext-2-valid.txt").read_text().split("\n"))


@pytest.mark.parametrize(
    ("lower", "strip", "others"),
    [
        (True, True, True),
        (False, False, True),
        pytest.param(True, False, False, marks=pytest.mark.slow),
        pytest.param(False, True, False, marks=pytest.mark.slow),
    ],
)
def test_every_character_is_normalised_as_by_hugging_face(tmp_path, lower, strip, others):
    """Every character is a token here, so no difference can hide behind [UNK]."""
    tokenizers = pytest.importorskip("tokenizers")
    # Capitals from Unicode 16 and 17, of which utf8proc 2.8 knows nothing.
    too_new = {0x1C89, *range(0xA7CB, 0xA7DD), *range(0x10D50, 0x10D66), *range(0x16EA0, 0x16EB9)}
    codes = [*range(0xD800), *range(0xE000, 0x32400), *range(0xE0000, 0xE0200), 0xF0000, 0x10FFFF]
    characters = [chr(code) for code in codes if code != 10 and code not in too_new]
    visible = [c for c in characters if not c.isspace() and c != "\0"]
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", visible + ["##" + c for c in visible])
    reference = tokenizers.BertWordPieceTokenizer(
        str(vocabulary),
        lowercase=lower,
        strip_accents=strip,
        clean_text=others,
        handle_chinese_chars=others,
    )
    reference.save(str(tmp_path / "saved.json"))

    words = [f"x{character}y" for character in characters]
    lines = [" ".join(words[at : at + 16]) for at in range(0, len(words), 16)]
    expected = [line.ids for line in reference.encode_batch(lines, add_special_tokens=False)]
    assert_same(lines, tokenize(tmp_path / "saved.json", lines), expected)


@pytest.fixture
def command(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", ["un", "##aff", "##able", "##a", "😀"])
    return ["gradsum-bert", "tokenize", "--vocab", vocabulary]


CLEAN = "Unaffable 😀\n\nun unb\n"
CLEAN_IDS = "5 6 7 9\n\n5 1\n"


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\n").encode(),
        CLEAN.rstrip().encode(),
        gzip.compress(CLEAN.encode(), mtime=0),
        ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
        ("\ufeff" + CLEAN.rstrip()).encode("utf-16-be"),
    ],
)
def test_text_gives_the_same_ids_however_it_was_saved(command, saved):
    assert succeed(*command, stdin=saved).stdout == CLEAN_IDS


@pytest.mark.sanitize
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_characters_and_lines_may_span_reads(command, encoding):
    text = "😀 " * 300_000 + "\n" + CLEAN * 20_000
    expected = " ".join(["9"] * 300_000) + "\n" + CLEAN_IDS * 20_000
    assert succeed(*command, stdin=text.encode(encoding)).stdout == expected


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (b"un\nun\ncaf\xe9 un\n", "stdin, line 3: byte 4 (0xE9) is not UTF-8"),
        (b"un\n\xc0\xaf\n", "line 2: byte 1 (0xC0)"),
        (b"\xed\xa0\x80\n", "line 1: byte 1 (0xED)"),
        (b"un \xf0\x9f\x98", "line 1: byte 4 (0xF0)"),
        ("un\nun".encode("utf-16")[:-1], "line 2: damaged UTF-16"),
        ("un\n\ud83dun\n".encode("utf-16", "surrogatepass"), "line 2: damaged UTF-16"),
        (CLEAN.encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (CLEAN.encode("utf-32"), "is UTF-32"),
    ],
)
def test_damaged_text_is_refused_with_its_place(command, damaged, message):
    assert message in refusal(*command, stdin=damaged)


def test_a_short_line_typed_at_a_terminal_is_answered_at_once(command):
    screen, terminal = pty.openpty()
    with subprocess.Popen(list(map(str, command)), stdin=terminal, stdout=terminal) as process:
        os.write(screen, b"un\n")
        shown = b""
        while b"5" not in shown and select.select([screen], [], [], DEADLINE)[0]:
            shown += os.read(screen, 99)
        process.kill()
    os.close(screen)
    os.close(terminal)
    assert shown.split() == [b"un", b"5"]


def test_an_endless_line_is_refused(command):
    assert "line 2: longer than 64 MiB" in refusal(*command, stdin=b"un\n" + b"a" * (65 << 20))


@pytest.mark.sanitize
def test_a_vocabulary_saved_on_windows_gives_the_same_ids(command):
    vocabulary = command[-1]
    vocabulary.write_bytes((vocabulary.read_text() + "\n").replace("\n", " \r\n").encode("utf-16"))
    result = succeed(*command, stdin=CLEAN.encode())
    assert (result.stdout, result.stderr) == (CLEAN_IDS, "")


def test_empty_and_repeated_vocabulary_lines_keep_their_ids_and_are_reported(tmp_path):
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", ["a", "", "b", "a"])
    result = succeed("gradsum-bert", "tokenize", "--vocab", vocabulary, stdin=b"a b\n")
    assert result.stdout == "8 7\n"
    assert "line 6: empty, or repeated further down (2 such lines)" in result.stderr


@pytest.mark.sanitize
def test_a_vocabulary_without_a_special_token_is_refused(command):
    vocabulary = command[-1]
    vocabulary.write_text(vocabulary.read_text().replace("[MASK]\n", ""))
    assert f"{vocabulary}: none of its 9 lines is [MASK]" in refusal(*command)
