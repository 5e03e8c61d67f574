"""Small corpora that the tests of gradsum-bert share, and must not change."""

from pathlib import Path

import pytest

from bert.driver import made_up_text, prepare

pytest.register_assert_rewrite("bert.train.elastic", "bert.train.trials")


@pytest.fixture(scope="session", autouse=True)
def needs_gradsum_bert(build: Path) -> None:
    if not (build / "worker/apps/bert/gradsum-bert").exists():
        pytest.skip("the build left gradsum-bert out; configure it with -Dbert=enabled")


@pytest.fixture(scope="session")
def text(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(made_up_text(seed=1, documents=150))
    return path


@pytest.fixture(scope="session")
def corpus(text: Path) -> Path:
    prepare(text, text.parent / "corpus", "--vocab-size", 160)
    return text.parent / "corpus"


@pytest.fixture(scope="session")
def held_out(corpus: Path) -> Path:
    path = corpus.parent / "held-out.txt"
    path.write_text(made_up_text(seed=2, documents=25))
    prepare(path, corpus.parent / "held-out", "--vocab", corpus / "vocab.txt")
    return corpus.parent / "held-out"


@pytest.fixture(scope="session")
def reference():
    pytest.importorskip("transformers")
    return pytest.importorskip("bert.reference")
