"""Tokenizers in the files that Transformers saves, from `--vocab` to the saved model."""

import json
import random
import shutil
from pathlib import Path

import pytest

from bert.driver import (
    SPECIALS,
    contents,
    prepare,
    read_shard,
    refusal,
    succeed,
    tokenize,
    write_vocabulary,
)
from bert.typed import SAVED_FORMS

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
ids_of = pytest.importorskip("bert.reference").ids_of

pytestmark = pytest.mark.sanitize

LETTERS = "abcenrzABEZéÉiIİ\u0307\u0301_1中文가각\u1100\u1161\u11a8\u200b\x07"
PIECES = [*LETTERS, *("##" + letter for letter in LETTERS), *".[]<>-", "ab", "[unused0]"]
IDS = {token: id for id, token in enumerate([*SPECIALS, *PIECES])}
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}

CONTENTS = [
    "zebra",
    "Zeb",
    "ra",
    "ab",
    "É",
    "a b",
    " c",
    "n ",
    "中文",
    "가",
    "<e>",
    "b-",
    "[unused0]",
]
FRAGMENTS = [*CONTENTS, *LETTERS, *SPECIALS, *" \t\u00a0\x0b.[", *"     ", "[mask]", "ZEBRA"]
FRAGMENTS += ["ze\u200bbra"]
RNG = random.Random(0)
LINES = ["".join(RNG.choices(FRAGMENTS, k=RNG.randint(0, 12))) for _ in range(300)]


def write(folder, files):
    """Each file is merged into what is there, and None removes one."""
    folder.mkdir(exist_ok=True)
    for name, changes in files.items():
        path = folder / f"{name}.json"
        if changes is None:
            path.unlink()
        else:
            before = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(before | changes, indent=2))
    return folder


def random_tokens(rng):
    def flags():
        names = "single_word", "lstrip", "rstrip", "normalized", "special"
        return {name: rng.random() < 0.4 for name in names}

    chosen = rng.sample([*CONTENTS, "[MASK]"], rng.randint(0, 9))
    return [tokenizers.AddedToken(content, **flags()) for content in chosen]


def berts_class(rng):
    tokenizer = transformers.BertTokenizer(
        vocab=IDS,
        do_lower_case=rng.random() < 0.5,
        strip_accents=rng.choice([None, False, True]),
        tokenize_chinese_chars=rng.random() < 0.5,
    )
    tokenizer.add_tokens(random_tokens(rng))
    return tokenizer


def bare_pipeline():
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordPiece(IDS, unk_token="[UNK]"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return pipeline


def own_pipeline(rng):
    pipeline = bare_pipeline()
    if rng.random() < 0.8:
        pipeline.normalizer = tokenizers.normalizers.BertNormalizer(
            *(rng.random() < 0.5 for _ in range(4))
        )
    pipeline.add_tokens(random_tokens(rng))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline, unk_token="[UNK]")


def train(data, output, *options):
    return [
        *("gradsum-bert", "train", "--data", data, "--output", output, "--device", "cpu"),
        *("--seq-len", 16, "--global-batch", 2, "--steps", 1, *options),
    ]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    config = transformers.BertConfig(vocab_size=128, **SHAPE)
    transformers.BertForPreTraining(config).save_pretrained(folder)
    return folder


@pytest.fixture
def source(weights, tmp_path):
    """A model that has no tokenizer yet."""
    return shutil.copytree(weights, tmp_path / "source")


def corpus_of(folder, lines, *options):
    (folder / "text").write_text("\n".join(lines))
    prepare(folder / "text", folder / "corpus", *options)
    return folder / "corpus"


def assert_kept_throughout(tmp_path, source):
    expected = ids_of(source, LINES)
    assert tokenize(source, LINES) == expected
    corpus = corpus_of(tmp_path, LINES, "--vocab", source)
    assert sum(sum(read_shard(corpus / "shard-00000.bin"), []), []) == sum(expected, [])
    assert tokenize(corpus / "vocab.txt", LINES) == expected
    succeed(*train(corpus, tmp_path / "out", "--init-from", source))
    assert ids_of(tmp_path / "out", LINES) == tokenize(tmp_path / "out", LINES) == expected
    load = transformers.AutoTokenizer.from_pretrained
    assert set(load(source).all_special_ids) <= set(load(tmp_path / "out").all_special_ids)


@pytest.mark.parametrize("make", [berts_class, own_pipeline])
@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 100))]
)
def test_any_normalizer_and_added_tokens_give_transformers_ids(tmp_path, source, make, seed):
    make(random.Random(seed)).save_pretrained(source)
    assert_kept_throughout(tmp_path, source)


NEXT = len(IDS)
LOWER = {"do_lower_case": True}
DECODER = {"added_tokens_decoder": {str(NEXT): {"content": "Zeb", "single_word": True}}}
OLDER_FOLDERS = {
    "added file": {"added_tokens": {"Zeb": NEXT + 1, "ra": NEXT}},
    "named in the settings": {
        "added_tokens": {"Zeb": NEXT},
        "tokenizer_config": {"additional_special_tokens": ["Zeb", "[unused0]"], "bos_token": "ab"},
    },
    "named in the map": {
        "added_tokens": {"Zeb": NEXT},
        "special_tokens_map": {
            "additional_special_tokens": ["Zeb", "[unused0]"],
            "mask_token": {"content": "[MASK]", "normalized": True, "lstrip": True},
        },
    },
    "decoder first": {
        "tokenizer_config": DECODER,
        "added_tokens": {"ra": NEXT},
        "special_tokens_map": {"additional_special_tokens": ["[unused0]"]},
    },
    "own roles": {
        "tokenizer_config": {"extra_special_tokens": {"image_token": "[unused0]"}, "a_token": "ab"}
    },
    "accents": {"tokenizer_config": {"strip_accents": False, "tokenize_chinese_chars": False}},
    "another class": {"tokenizer_config": {"tokenizer_class": "DistilBertTokenizerFast"}},
}


@pytest.mark.parametrize("kind", OLDER_FOLDERS)
def test_folders_of_older_versions_give_transformers_ids(tmp_path, source, kind):
    write_vocabulary(source / "vocab.txt", PIECES)
    write(write(source, {"tokenizer_config": LOWER}), OLDER_FOLDERS[kind])
    assert_kept_throughout(tmp_path, source)


@pytest.fixture
def saved(source):
    tokenizer = transformers.BertTokenizer(vocab=IDS, do_lower_case=False)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(source)
    return source


@pytest.mark.parametrize(
    "settings", [LOWER, DECODER, LOWER | {"tokenizer_class": "PreTrainedTokenizerFast"}]
)
def test_where_files_disagree_the_same_one_wins_as_in_transformers(tmp_path, saved, settings):
    write_vocabulary(saved / "vocab.txt", PIECES[::-1])
    assert_kept_throughout(tmp_path, write(saved, {"tokenizer_config": settings}))
    said = refusal("gradsum-bert", "tokenize", "--vocab", saved / "vocab.txt")
    assert "vocab.txt, line 6: the tokenizer.json beside it differs" in said


def test_tokenizer_json_is_read_alone_and_however_it_was_saved(tmp_path, saved):
    expected = ids_of(saved, LINES)
    assert tokenize(saved / "tokenizer.json", LINES) == expected
    for save in SAVED_FORMS.values():
        (tmp_path / "mine.json").write_bytes(save((saved / "tokenizer.json").read_text()))
        assert tokenize(tmp_path / "mine.json", LINES) == expected


def model(**changes):
    return {"tokenizer": {"model": {"type": "WordPiece", "vocab": IDS} | changes}}


def settings(**changes):
    return {"tokenizer_config": changes}


def added(*tokens):
    return {"tokenizer": {"added_tokens": [{"id": id, "content": text} for id, text in tokens]}}


REFUSED = {
    'tokenizer_class is "BertJapaneseTokenizer"': settings(tokenizer_class="BertJapaneseTokenizer"),
    'tokenizer_class is "T5': settings(tokenizer_class=None)
    | {"config": {"tokenizer_class": "T5Tokenizer"}},
    "word_tokenizer_type is": settings(word_tokenizer_type="mecab"),
    "auto_map is": settings(auto_map={"AutoTokenizer": ["a.B", None]}),
    "do_basic_tokenize is false": settings(do_basic_tokenize=False),
    "never_split is": settings(never_split=["ab"]),
    "split_special_tokens is true": settings(split_special_tokens=True),
    'mask_token is "<mask>"': settings(mask_token="<mask>"),
    'do_lower_case is "no"': settings(do_lower_case="no"),
    "the special token '<s>' has no id": settings(bos_token="<s>"),
    "tokenizer.json is cased, but Transformers lower-cases": {"tokenizer_config": None},
    'model.type is "BPE"': model(type="BPE"),
    "model.continuing_subword_prefix is": model(continuing_subword_prefix="@@"),
    "model.max_input_chars_per_word is 200": model(max_input_chars_per_word=200),
    "model.vocab lacks [PAD]": model(vocab={"[UNK]": 0}),
    "the id of 'x' is out of range": model(vocab=IDS | {"x": 5}),
    "has a line break": model(vocab=IDS | {"x\ny": NEXT}),
    'normalizer.type is "NFKC"': {"tokenizer": {"normalizer": {"type": "NFKC"}}},
    "pre_tokenizer is null": {"tokenizer": {"pre_tokenizer": None}},
    "post_processor is": settings(tokenizer_class="TokenizersBackend")
    | {"tokenizer": {"post_processor": {"type": "RobertaProcessing"}}},
    f"'ra' has the id 999, but the vocabulary makes it {NEXT}": added((999, "ra")),
    "'Ra' and 'ra' match the same text": added((NEXT, "Ra"), (NEXT + 1, "ra")) | settings(**LOWER),
    "from 1 to 400 bytes": added((NEXT, "a" * 401)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_implemented_is_refused_by_name(saved, message):
    said = refusal("gradsum-bert", "tokenize", "--vocab", write(saved, REFUSED[message]))
    assert message in said and f"{saved}/" in said


def test_a_setting_that_transformers_only_carries_along_changes_nothing(saved):
    write(saved, settings(max_seq_length=128, keep_accents=False, trust_remote_code=False))
    assert tokenize(saved, LINES) == ids_of(saved, LINES)


@pytest.mark.parametrize(
    ("line", "changes", "message"),
    [
        ("a", {"added_tokens": {"zebra": NEXT}}, "model's tokenizer has the added token 'zebra'"),
        ("a", settings(strip_accents=True), "the corpus keeps accents, unlike the model"),
        ("中文", settings(tokenize_chinese_chars=False), "(tokenize_chinese_chars)"),
    ],
)
def test_a_corpus_of_another_tokenizer_is_refused(tmp_path, source, line, changes, message):
    write_vocabulary(source / "vocab.txt", PIECES)
    write(source, settings(do_lower_case=False))
    corpus = corpus_of(tmp_path, [f"a b {line}"], "--vocab", source)
    said = refusal(*train(corpus, tmp_path / "out", "--init-from", write(source, changes)))
    assert message in said and f"--vocab {source}" in said


def test_a_corpus_fits_a_tokenizer_that_differs_only_on_other_text(tmp_path, source):
    """The model's tokenizer is the one that is saved, also after --resume."""
    pipeline = bare_pipeline()
    transformers.PreTrainedTokenizerFast(tokenizer_object=pipeline).save_pretrained(source)
    options = ("--vocab", write_vocabulary(tmp_path / "tokens.txt", PIECES), "--cased")
    command = train(tmp_path / "corpus", tmp_path / "out", "--init-from", source, "--steps", 2)
    for line, cause in ("中文", "Chinese"), ("a\x07b", "clean_text"), ("[SEP]", "added token"):
        corpus_of(tmp_path, [f"a b {line}"], *options)
        assert cause in refusal(*command)
    corpus_of(tmp_path, ["A b é"], *options)
    succeed(*command, "--stop-after", 1)
    succeed(*command, "--resume")
    expected = ids_of(source, LINES)
    assert (
        ids_of(tmp_path / "out", LINES) == ids_of(tmp_path / "out/checkpoint-1", LINES) == expected
    )


def test_added_tokens_leave_sentences_where_they_were(tmp_path, saved):
    write(saved, settings(**LOWER))
    sentences = ["A zebra ran.", "Zebra É. B ran!", "中文。", "Be zebra"]
    corpus = corpus_of(tmp_path, [" ".join(sentences)], "--vocab", saved)
    assert read_shard(corpus / "shard-00000.bin") == [ids_of(saved, sentences)]


def test_a_change_to_the_recorded_tokenizer_is_noticed(tmp_path, saved):
    corpus = corpus_of(tmp_path, LINES, "--vocab", saved)
    manifest = (corpus / "corpus.json").read_text()
    for old, new in ("zebra", "cobra"), ('chinese": false', 'chinese": true'):
        (corpus / "corpus.json").write_text(manifest.replace(old, new))
        assert "is not the vocabulary" in refusal("dump_batches", "--data", corpus)


def test_a_corpus_and_a_checkpoint_of_version_1_still_give_their_tokenizer(tmp_path):
    stored = Path(__file__).parent / "stored/version-1"
    model = stored / "checkpoint-4"
    lines = ["The Bado of sé."]
    assert tokenize(stored / "corpus", lines) == tokenize(model, lines) == ids_of(model, lines)
    succeed(*train(stored / "corpus", tmp_path, "--init-from", model))
    assert contents(tmp_path)["tokenizer_config.json"] == contents(model)["tokenizer_config.json"]
