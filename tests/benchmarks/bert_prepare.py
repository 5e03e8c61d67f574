#!/usr/bin/env python3
"""Runs `gradsum-bert prepare` on 100 MB and on 1 GB, and reports time, memory and output size.

The text is generated: sentences of made-up words with Turkish letters, drawn by Zipf's law from
four million, so that new words keep coming as they do on the web. Each size is prepared twice: with
a vocabulary to learn, and with the one that the small text gave. This fails if a run takes 300 MB
of memory, if an output is larger than its text, or if 1 GB takes over 11 times as long as 100 MB.
"""

import argparse
import concurrent.futures
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rigs.programs import put_on_path

SMALL, LARGE = 10**8, 10**9
MAX_MEMORY, MAX_RATIO = 300e6, 11
WORDS, WORDS_AT_ONCE = 4_000_000, 200_000
SYLLABLES = [a + b for a in "bcçdfgğklmnprsştvyz" for b in "aeıioöuü"]
GAPS = {" ": 0.87, ", ": 0.06, " . ": 0.05, ".\n": 0.018, ".\n\n": 0.002}


@dataclass
class Run:
    seconds: float
    memory: int
    output: int


def write_text(path: Path, size: int) -> None:
    """A word's syllables are the digits of its rank, so common words are short."""
    import numpy as np

    spellings = [each.encode() for each in ["", *SYLLABLES, *GAPS]]
    table = np.array(spellings, dtype="S4").view(np.uint32)
    dice = np.random.default_rng(0)
    with path.open("wb") as file:
        while file.tell() < size:
            rank = (10 * (WORDS / 10) ** dice.random(WORDS_AT_ONCE)).astype(np.int32)
            columns: list[Any] = [1 + rank % 7]
            while rank.any():
                rank, digit = np.divmod(rank, len(SYLLABLES))
                columns.append(np.where(rank + digit > 0, 1 + digit, 0))
            gaps = dice.choice(len(GAPS), WORDS_AT_ONCE, p=list(GAPS.values()))
            columns.append(1 + len(SYLLABLES) + gaps)
            file.write(table[np.stack(columns, axis=1)].tobytes().translate(None, b"\0"))
        os.fsync(file.fileno())


def prepare(text: Path, output: Path, options: list[str]) -> Run:
    command = ["gradsum-bert", "prepare", "--input", str(text), "--output", str(output), "--cased"]
    start = time.monotonic()
    with subprocess.Popen(command + options, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.monotonic() - start
    if process.returncode:
        sys.exit("prepare failed")
    return Run(seconds, usage.ru_maxrss * 1024, sum(f.stat().st_size for f in output.iterdir()))


def measure(text: Path, label: str, options: list[str], runs: int) -> tuple[float, bool]:
    """Prints a row. Returns the median time, and whether memory and output are within bounds."""
    output = text.with_name(f"{text.stem}-{label}")
    results = [prepare(text, output, options) for _ in range(runs)]
    seconds = statistics.median(run.seconds for run in results)
    memory, size = max(run.memory for run in results), text.stat().st_size
    print(
        f"{size / 1e6:.0f} MB, vocabulary {label}: {seconds:.2f} s, {memory / 1e6:.0f} MB of "
        f"memory, output {results[0].output / size:.0%} of the text",
        flush=True,
    )
    return seconds, memory < MAX_MEMORY and results[0].output <= size


def compare(small: Path, large: Path, label: str, options: list[str]) -> bool:
    # Without learning, the small text is done so soon that one run would be mostly noise.
    small_seconds, small_fits = measure(small, label, options, runs=3 if label == "given" else 1)
    large_seconds, large_fits = measure(large, label, options, runs=1)
    print(f"1 GB takes {large_seconds / small_seconds:.1f} times as long")
    return small_fits and large_fits and large_seconds <= MAX_RATIO * small_seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vocab-size", default="30000", metavar="N")
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))), metavar="N")
    options = parser.parse_args()
    put_on_path()
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.txt"), Path(folder, "large.txt")
        # A child's peak memory counts its parent's, so this process must stay small.
        with concurrent.futures.ProcessPoolExecutor() as pool:
            list(pool.map(write_text, (small, large), (SMALL, LARGE)))
        choices = {
            "learnt": ["--vocab-size", options.vocab_size],
            "given": ["--vocab", f"{folder}/small-learnt/vocab.txt"],
        }
        met = [
            compare(small, large, label, [*choice, "--threads", options.threads])
            for label, choice in choices.items()
        ]
    if not all(met):
        sys.exit("a target is not met")


if __name__ == "__main__":
    main()
