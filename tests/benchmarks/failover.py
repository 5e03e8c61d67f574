#!/usr/bin/env python3
"""Trains BERT-mini at 4+4 on netlab's emulated links while servers are lost and others join. It
prints what each upheaval cost as Markdown, and exits 1 if it misses a target or changes a weight.

The batch is tiny, so that a step is almost all communication and can be held against the bound.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import Shape, print_head, print_row, run_parts, verdict
from bert.driver import column, job, made_up_text, prepare, read_weights, succeed, train_command
from bert.upheavals import ENDLESS, TIMEOUT, UPHEAVALS, steps_done, train_through_upheavals
from rigs.lab import Lab

WORKERS = SERVERS = BATCH = 4
GAP = 4
RECIPE = (*ENDLESS, "--model", "mini", "--seq-len", 16, "--global-batch", BATCH)
ALLOWANCES = {"SIGKILL": 1, "SIGSTOP": TIMEOUT + 1, "cut link": TIMEOUT + 1, "join": 1}
LEAST_SHARE = 0.9


def report(seconds: list[float], starts: list[int], rate: str, size: int) -> bool:
    """An upheaval costs what its steps took beyond the steady pace that follows it."""
    print_head("Upheaval", "Servers after", "Cost", "Step after", "Share of the bound", "Targets")
    servers, all_met = SERVERS, True
    for upheaval, start, end in zip(UPHEAVALS, starts, [*starts[1:], len(seconds)], strict=True):
        servers += 1 if upheaval == "join" else -1
        pace = statistics.median(seconds[end - 3 : end])
        cost = sum(max(0, step - pace) for step in seconds[start:end])
        share = Shape(WORKERS, servers, rate=rate, size=str(size)).bound / pace
        met = cost < ALLOWANCES[upheaval] and share >= LEAST_SHARE
        print_row(upheaval, servers, f"{cost:.2f} s", f"{pace:.3f} s", f"{share:.1%}", verdict(met))
        all_met &= met
    return all_met


def measure(folder: Path, rate: str) -> Iterator[bool]:
    corpus, shaken, calm = folder / "corpus", folder / "shaken", folder / "calm"
    (folder / "text.txt").write_text(made_up_text(seed=1, documents=200))
    prepare(folder / "text.txt", corpus, "--vocab-size", 200)
    with Lab(WORKERS + SERVERS + 1, rate) as lab:
        command = train_command(corpus, shaken, *RECIPE)
        starts = train_through_upheavals(lab, command, shaken, WORKERS, SERVERS, GAP)
    steps = steps_done(shaken)
    succeed(*job(WORKERS, 0), *train_command(corpus, calm, *RECIPE, "--steps", steps))
    weights = read_weights(calm)
    same = read_weights(shaken / f"checkpoint-{steps}") == weights

    seconds = [BATCH / pace for pace in column(shaken, "sequences_per_s")]
    met = report(seconds, starts, rate, 4 * len(weights))
    print(f"\nThe same weights as an undisturbed run, after {steps} steps: {verdict(same)}")
    yield met and same


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rate", default="100mbit", help="of each link (default 100mbit)")
    rate = parser.parse_args().rate
    title = f"Emulated links of {rate} on one machine, with GRADSUM_TIMEOUT={TIMEOUT}."
    with tempfile.TemporaryDirectory() as folder:
        return run_parts(title, [measure(Path(folder), rate)])


if __name__ == "__main__":
    sys.exit(main())
