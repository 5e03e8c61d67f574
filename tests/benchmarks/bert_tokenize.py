#!/usr/bin/env python3
"""Times `gradsum-bert tokenize` beside Hugging Face's tokenizers, on one thread each.

Both get the same lines and Google's three vocabularies, and must give the same ids. Our time is the
whole command's: starting, loading the vocabulary, reading the text and printing the ids. Theirs is
that of encode_batch_fast() alone, which computes no offsets. Each is the best of a few runs, in CPU
time. Without added tokens, this fails below 20 times their speed.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(TOKENIZERS_PARALLELISM="false", OPENBLAS_NUM_THREADS="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import huggingface_hub
import tokenizers

from rigs.programs import put_on_path

TARGET = 20
RUNS = 2
BATCH = 1000
VOCABULARIES = ["uncased", "cased", "multilingual-cased"]

Ids = list[list[int]]


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_ours(vocabulary: str, text: bytes) -> tuple[float, Ids]:
    command = ["gradsum-bert", "tokenize", "--vocab", vocabulary]
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as output:
        source.write(text)
        source.seek(0)
        start = children_seconds()
        subprocess.run(command, stdin=source, stdout=output, check=True, timeout=600)
        seconds = children_seconds() - start
        output.seek(0)
        return seconds, [list(map(int, line.split())) for line in output]


def run_theirs(path: str, text: bytes) -> tuple[float, Ids]:
    tokenizer = tokenizers.Tokenizer.from_file(path)
    lines = text.decode().split("\n")[:-1]
    seconds = 0.0
    ids: Ids = []
    for at in range(0, len(lines), BATCH):
        start = time.process_time()
        batch = tokenizer.encode_batch_fast(lines[at : at + BATCH], add_special_tokens=False)
        seconds += time.process_time() - start
        ids += [encoding.ids for encoding in batch]
    return seconds, ids


def fetch(model: str, added: list[str], folder: str) -> tuple[str, str]:
    """The file that we read, and the one that they do."""
    theirs = f"{folder}/tokenizer.json"
    tokenizer = tokenizers.Tokenizer.from_file(
        huggingface_hub.hf_hub_download(model, "tokenizer.json")
    )
    tokenizer.add_tokens(added)
    tokenizer.save(theirs)
    if added:
        return theirs, theirs
    plain = huggingface_hub.hf_hub_download(model, "vocab.txt")
    return shutil.copy(plain, f"{folder}/tokens.txt"), theirs


def measure(path: Path, name: str, megabytes: float, added: list[str]) -> float:
    """Prints a row, and returns how many times as fast we are."""
    text = path.read_bytes().rstrip(b"\n") + b"\n"
    text *= max(1, round(megabytes * 1e6 / len(text)))
    model = f"google-bert/bert-base-{name}"
    with tempfile.TemporaryDirectory() as folder:
        our_file, their_file = fetch(model, added, folder)
        ours, our_ids = min(run_ours(our_file, text) for _ in range(RUNS))
        theirs, their_ids = min(run_theirs(their_file, text) for _ in range(RUNS))
    if our_ids != their_ids:
        sys.exit(f"the ids of {path} differ under {model}")
    size = len(text) / 1e6
    print(
        f"{path.name}, {size:.1f} MB, {name}: gradsum {size / ours:.0f} MB/s, "
        f"tokenizers {size / theirs:.2f} MB/s, {theirs / ours:.1f} x",
        flush=True,
    )
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("texts", nargs="+", type=Path, metavar="FILE", help="UTF-8, with LF")
    parser.add_argument("--megabytes", type=float, default=10, help="repeat a shorter text to this")
    parser.add_argument("--vocabularies", nargs="+", choices=VOCABULARIES, default=VOCABULARIES)
    parser.add_argument("--added", nargs="+", default=[], metavar="TOKEN", help="add these")
    options = parser.parse_args()
    put_on_path()
    # Or the trainer's OpenBLAS starts threads as it is loaded, which spin for a while and count.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    print(f"beside tokenizers {tokenizers.__version__}")
    ratios = [
        measure(path, name, options.megabytes, options.added)
        for path in options.texts
        for name in options.vocabularies
    ]
    if min(ratios) < TARGET and not options.added:
        sys.exit(f"the target of {TARGET} times is not met")


if __name__ == "__main__":
    main()
