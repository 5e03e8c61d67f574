"""A corpus of made-up text, for a comparison that was given none. Speed does not depend on what
the words mean."""

import io
import itertools
import random
import subprocess
import tarfile
from pathlib import Path

from . import Failure
from .cluster import Cluster

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "."]
VOCABULARY_SIZE = 4096


def write_text(folder: Path) -> None:
    """Words follow Zipf's law, and every document is long enough to fill a sequence."""
    words = [f"w{rank}" for rank in range(1, VOCABULARY_SIZE - len(SPECIALS) + 1)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    dice = random.Random(0)

    def sentence() -> str:
        return " ".join(dice.choices(words, cum_weights=weights, k=dice.randint(6, 24))) + " .\n"

    documents = ("".join(sentence() for _ in range(80)) for _ in range(100))
    (folder / "text.txt").write_text("\n".join(documents))
    (folder / "vocab.txt").write_text("".join(token + "\n" for token in SPECIALS + words))


def provide(cluster: Cluster) -> str:
    """Copies the corpus to every worker, and returns its path there."""
    write_text(cluster.folder)
    words = ["gradsum-bert", "prepare", "--input", "text.txt", "--vocab", "vocab.txt"]
    done = subprocess.run(
        [*words, "--output", "corpus"], cwd=cluster.folder, capture_output=True, timeout=120
    )
    if done.returncode != 0:
        raise Failure(f"cannot prepare a corpus: {done.stderr.decode().strip()}")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(cluster.folder / "corpus", "corpus")
    # In turn, since hosts may share the folder.
    for host in cluster.workers:
        cluster.shell(host, f"tar -x -m -o -f - -C {cluster.scratch}", archive.getvalue())
    return f"{cluster.scratch}/corpus"
