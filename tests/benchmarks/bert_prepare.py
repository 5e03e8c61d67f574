#!/usr/bin/env python3
"""Runs `gradsum-bert prepare` on 100 MB and on 1 GB, and reports time, memory and output size.

The text is generated: sentences of made-up words with Turkish letters, drawn by Zipf's law from
four million, so that new words keep coming as they do on the web. Each size is prepared twice: with
a vocabulary to learn, and with the one that the small text gave. This fails if a run takes 300 MB
of memory, if an output is larger than its text, or if 1 GB takes over 11 times as long as 100 MB.

--formats instead saves 10 MB and 100 MB in each format, and fails if the corpora differ or if the
larger takes 10 MB more memory. With Parquet and Arrow the peak is Python's, beside which
gradsum-bert takes what it does for plain text. --against fails if plain text takes 3% more CPU time
than in another build.
"""

import argparse
import bz2
import concurrent.futures
import csv
import filecmp
import gzip
import json
import lzma
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rigs.programs import put_on_path

SMALL, LARGE = 10**8, 10**9
MAX_MEMORY, MAX_RATIO = 300e6, 11
MAX_GROWTH, MAX_SLOWDOWN = 10e6, 1.03
FORMATS = ["txt", "txt.gz", "txt.xz", "txt.bz2", "doc", "jsonl.zst", "csv", "parquet", "arrow"]
WORDS, WORDS_AT_ONCE = 4_000_000, 200_000
SYLLABLES = [a + b for a in "bcçdfgğklmnprsştvyz" for b in "aeıioöuü"]
GAPS = {" ": 0.87, ", ": 0.06, " . ": 0.05, ".\n": 0.018, ".\n\n": 0.002}


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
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


def write_formats(path: Path, size: int) -> None:
    """A table is one row group, or one batch, which is the hardest to read in little memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_text(path, size)
    data = path.read_bytes()
    documents = data.decode().split("\n\n")
    path.with_suffix(".txt.gz").write_bytes(gzip.compress(data, 1))
    path.with_suffix(".txt.xz").write_bytes(lzma.compress(data, preset=0))
    path.with_suffix(".txt.bz2").write_bytes(bz2.compress(data))
    path.with_suffix(".doc").write_text("".join(f'<doc id="1">\n{d}\n</doc>\n' for d in documents))
    with pa.output_stream(path.with_suffix(".jsonl.zst"), compression="zstd") as packed:
        packed.write("".join(json.dumps({"text": each}) + "\n" for each in documents).encode())
    with path.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(documents)])
    table = pa.table({"text": documents})
    pq.write_table(table, path.with_suffix(".parquet"))
    with pa.ipc.new_stream(str(path.with_suffix(".arrow")), table.schema) as writer:
        writer.write_table(table)


def prepare(text: Path, output: Path, options: list[str], program: str = "gradsum-bert") -> Run:
    command = [program, "prepare", "--input", str(text), "--output", str(output), "--cased"]
    start = time.monotonic()
    with subprocess.Popen(command + options, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.monotonic() - start
    if process.returncode:
        sys.exit("prepare failed")
    size = sum(file.stat().st_size for file in output.iterdir())
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, size)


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


def generate(write: Callable[[Path, int], None], folder: Path, *sizes: int) -> list[Path]:
    paths = [folder / f"{size}.txt" for size in sizes]
    # A child's peak memory counts its parent's, so this process must stay small.
    with concurrent.futures.ProcessPoolExecutor() as pool:
        list(pool.map(write, paths, sizes))
    return paths


def compare_sizes(folder: Path, learn: list[str], common: list[str]) -> bool:
    small, large = generate(write_text, folder, SMALL, LARGE)
    learnt = compare(small, large, "learnt", learn + common)
    given = ["--vocab", f"{folder}/{small.stem}-learnt/vocab.txt"]
    return compare(small, large, "given", given + common) and learnt


def compare_format(suffix: str, texts: list[Path], options: list[str]) -> bool:
    output, plain = texts[0].with_name(suffix), texts[0].with_name(FORMATS[0])
    small, large = (prepare(text.with_suffix(f".{suffix}"), output, options) for text in texts)
    same = filecmp.cmp(output / "shard-00000.bin", plain / "shard-00000.bin", shallow=False)
    print(
        f"{suffix}: {small.memory / 1e6:.0f} MB of memory for 10 MB, and {large.memory / 1e6:.0f} "
        f"for 100 MB, which takes {large.seconds:.2f} s and {large.cpu_seconds:.2f} s of CPU; "
        f"{'the same' if same else 'ANOTHER'} corpus",
        flush=True,
    )
    return same and large.memory < small.memory + MAX_GROWTH


def compare_formats(folder: Path, learn: list[str], common: list[str]) -> bool:
    texts = generate(write_formats, folder, SMALL // 10, SMALL)
    prepare(texts[0], folder / "learnt", learn + common)
    options = ["--vocab", f"{folder}/learnt/vocab.txt", *common]
    met = [compare_format(suffix, texts, options) for suffix in FORMATS]
    return all(met)


def compare_builds(folder: Path, learn: list[str], common: list[str], other: str) -> bool:
    """The builds take turns, and the best run of each counts, since noise only adds."""
    (text,) = generate(write_text, folder, SMALL)
    prepare(text, folder / "learnt", learn + common, other)
    options = ["--vocab", f"{folder}/learnt/vocab.txt", *common]
    programs = ["gradsum-bert", other]
    runs = [prepare(text, folder / "out", options, program) for program in programs * 9]
    best = [min(run.cpu_seconds for run in runs[i::2]) for i in (0, 1)]
    for i, program in enumerate(programs):
        seconds = min(run.seconds for run in runs[i::2])
        print(f"{program}: 100 MB takes {seconds:.2f} s and {best[i]:.2f} s of CPU")
    return best[0] <= MAX_SLOWDOWN * best[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vocab-size", default="30000", metavar="N")
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))), metavar="N")
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--formats", action="store_true")
    task.add_argument("--against", metavar="PROGRAM", help="another build's gradsum-bert")
    options = parser.parse_args()
    put_on_path()
    learn, common = ["--vocab-size", options.vocab_size], ["--threads", options.threads]
    with tempfile.TemporaryDirectory() as folder:
        if options.against:
            met = compare_builds(Path(folder), learn, common, options.against)
        else:
            met = (compare_formats if options.formats else compare_sizes)(
                Path(folder), learn, common
            )
    if not met:
        sys.exit("a target is not met")


if __name__ == "__main__":
    main()
