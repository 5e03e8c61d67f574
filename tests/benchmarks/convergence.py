#!/usr/bin/env python3
"""Trains BERT-tiny on WikiText-2 on 4 workers, exactly and in each given mode. It prints their
held-out losses and bytes as Markdown, and exits 1 if a mode's loss is over 2% higher.

    convergence.py --text DIR --results DIR -- "--sync-every 32 --wire int8" "--wire bf16"

A mode is a string of the trainer's options. Runs that --results already has are not repeated. Each
job has a network namespace of its own, whose loopback counts every byte, headers included.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import fcntl
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bert.driver import job, prepare, train_command
from rigs.programs import put_on_path

WORKERS, ALLOWANCE, DEADLINE = 4, 0.02, 7200
RECIPE = ("--seq-len", 32, "--global-batch", 32, "--learning-rate", 1e-3)
MEASURING = ("--held-out-samples", 4096, "--checkpoint-every", 0)
ISOLATED = ("unshare", "--net", "--uts", "sh", "-c")
COUNTING = 'ip link set lo up && hostname localhost && "$@" && grep lo: /proc/net/dev'

# Measuring the links would count as traffic, and shared memory would not.
VARIABLES = {"BYTEPS_ENABLE_IPC": 0, "GRADSUM_WINDOW_BYTES": "4M", "OPENBLAS_NUM_THREADS": 1}


@dataclass
class Result:
    sent_bytes: int
    curve: list[tuple[int, float, float]]  # step, seconds since the first step, held-out loss

    @property
    def loss(self) -> float:
        return self.curve[-1][2]


def prepare_corpora(text: Path, results: Path) -> None:
    if not (results / "held-out/corpus.json").exists():
        prepare(text / "wikitext-2-test.txt", results / "train", "--vocab-size", 4096, "--uncased")
        prepare(text / "wikitext-2-valid.txt", results / "held-out", "--vocab", results / "train")


def follow(process: subprocess.Popen[str], metrics: Path) -> list[tuple[int, float, float]]:
    """Notes when each held-out loss appears."""
    curve, read, start, deadline = [], 0, 0.0, time.monotonic() + DEADLINE
    while True:
        has_ended, now = process.poll() is not None, time.monotonic()
        text = metrics.read_text()[read:] if metrics.exists() else ""
        for line in text.split("\n")[:-1]:
            fields, read, start = json.loads(line), read + len(line) + 1, start or now
            if "held_out_loss" in fields:
                curve.append((fields["step"], now - start, fields["held_out_loss"]))
        if has_ended:
            return curve
        if now > deadline:
            process.terminate()
        time.sleep(0.2)


def train(
    results: Path,
    name: str,
    options: Sequence[object],
    variables: Mapping[str, object] = {},
    program: str = "gradsum-bert",
) -> Result:
    output = results / re.sub(r"[^\w.]+", "-", name).strip("-")
    output.mkdir(exist_ok=True)
    with (output / "result.json").open("a+") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)  # another call may be making this run
        if kept.seek(0, os.SEEK_END) == 0:
            json.dump(asdict(measure(output, options, variables, program)), kept)
        kept.seek(0)
        return Result(**json.load(kept))


def measure(
    output: Path, options: Sequence[object], variables: Mapping[str, object], program: str
) -> Result:
    results = output.parent
    (output / "metrics.jsonl").unlink(missing_ok=True)
    options = (*RECIPE, *MEASURING, "--held-out", results / "held-out", "--overwrite", *options)
    words = [*ISOLATED, COUNTING, "sh", "env"]
    words += [f"{variable}={value}" for variable, value in {**VARIABLES, **variables}.items()]
    trainer = [program, *train_command(results / "train", output, *options)[1:]]
    words += map(str, [*job(WORKERS, 0), *trainer])
    with (output / "log").open("w") as log:
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=log, text=True)
        curve = follow(process, output / "metrics.jsonl")
    counters = process.communicate()[0].partition("lo:")[2].split()
    if process.returncode:
        sys.exit(f"{output.name} failed:\n{(output / 'log').read_text()}")
    return Result(int(counters[0]), curve)


def parse_folders(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, required=True, help="has wikitext-2-{test,valid}.txt")
    parser.add_argument("--results", type=Path, required=True, help="where runs are kept")
    parser.add_argument("--steps", type=int, default=2000)
    return parser


def main() -> int:
    parser = parse_folders(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seq-len", type=int, default=32, help="for all runs (default 32)")
    parser.add_argument("modes", nargs="*")
    given = parser.parse_args()
    put_on_path()
    prepare_corpora(given.text, given.results)

    def runs_of(mode: str) -> list[Result]:
        options = (*shlex.split(mode), "--seq-len", given.seq_len, "--steps", given.steps, "--seed")
        name = f"{mode or 'exact'} length {given.seq_len} steps {given.steps} seed"
        return [train(given.results, f"{name} {seed}", (*options, seed)) for seed in given.seeds]

    print("| Mode | Held-out loss by seed | Mean | Above exact | MB sent | Times fewer |")
    print("|---|---|---|---|---|---|")
    exact, worst = runs_of(""), 0.0
    for mode in "", *given.modes:
        runs = runs_of(mode)
        loss, sent = statistics.mean(run.loss for run in runs), runs[0].sent_bytes
        gap = loss / statistics.mean(run.loss for run in exact) - 1
        worst = max(worst, gap)
        print(
            f"| {f'`{mode}`' if mode else 'Exact'} | {', '.join(f'{r.loss:.3f}' for r in runs)} "
            f"| {loss:.3f} | {gap:+.2%} | {sent / 1e6:,.0f} | {exact[0].sent_bytes / sent:.1f} |",
            flush=True,
        )
    return worst > ALLOWANCE


if __name__ == "__main__":
    sys.exit(main())
