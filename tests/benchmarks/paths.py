#!/usr/bin/env python3
"""Measures gradsum over long paths and with encryption, prints Markdown, and exits 1 if it misses a
target. The links are netlab's, and a relay on TAP devices delays the packets between two sites.

long       allreduce with 100 ms of round trip, as a share of the bound
encrypted  the same on short links of 400 Mbit/s, encrypted
unshaped   encrypted against clear, in turns, where the CPU is the limit

It needs root and a build in $GRADSUM_BUILD or build/. Settings in the environment reach the jobs.
"""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import (
    COUNT,
    Shape,
    bench,
    new_parser,
    print_head,
    print_row,
    run_parts,
    verdict,
)
from rigs.lab import Lab
from rigs.sites import move_away

ROUND_TRIP = 0.1
LEAST_SHARE_FAR = 0.9
LEAST_SHARE_ENCRYPTED = 0.97
LEAST_SHARE_OF_CLEAR = 0.7

# The hosts at the other site. Workers come first.
SITES = {
    "pair": (Shape(2, 0, size="128M"), [1], "One worker"),
    "halves": (Shape(4, 4, size="128M"), [2, 3, 6, 7], "Two workers and two spares"),
    "worker": (Shape(4, 0, size="128M"), [3], "One worker"),
    "server": (Shape(4, 2, size="128M"), [5], "One spare"),
}


class Times(NamedTuple):
    median: float
    least: float


def time_sum(lab: Lab, shape: Shape, iterations: int, *flags: str, encrypts: bool) -> Times:
    words, variables = bench(shape, iterations, *flags), {"GRADSUM_ENCRYPT": int(encrypts)}
    job = lab.start_job(words, shape.workers, shape.servers, variables=variables)
    job.finish(timeout=120 + 10 * (iterations + 1) * shape.bound)
    result = json.loads(job.workers[0].output.splitlines()[-1])
    return Times(result["median_s"], result["min_s"])


def report(shape: Shape, what: str, seconds: float, target: float) -> bool:
    share = shape.bound / seconds
    cells = f"{shape.bound:.3f} s", f"{seconds:.3f} s ({share:.1%})"
    print_row(shape, what, shape.size, *cells, f"{target:.0%}: {verdict(share >= target)}")
    return share >= target


def measure_long(names: list[str], iterations: int) -> Iterator[bool]:
    print_head("Workers + spare", "100 ms away", "Size", "Bound", "Encrypted allreduce", "Target")
    for shape, far, words in map(SITES.__getitem__, names):
        with shape.lab() as lab:
            move_away(lab, far, ROUND_TRIP)
            seconds = time_sum(lab, shape, iterations, encrypts=True).median
        yield report(shape, words, seconds, LEAST_SHARE_FAR)


def measure_encrypted(iterations: int) -> Iterator[bool]:
    print_head("Workers + spare", "Operation", "Size", "Bound", "Encrypted", "Target")
    for shape, flags in ((Shape(4, 4), []), (Shape(4, 4), ["--named"]), (Shape(4, 0), [])):
        with shape.lab() as lab:
            seconds = time_sum(lab, shape, iterations, *flags, encrypts=True).median
        name = "Named push_pull" if flags else "Allreduce"
        yield report(shape, name, seconds, LEAST_SHARE_ENCRYPTED)


def measure_unshaped(turns: int) -> Iterator[bool]:
    """A job that its CPUs hold back measures its links again, which only its best time escapes."""
    titles = "Clear", "Encrypted", "Share of the rate", "The same for the best times"
    print_head("Workers + spare", "Size", *titles, "Target")
    for shape in (Shape(4, 0, rate="none"), Shape(4, 4, rate="none")):
        with shape.lab() as lab:
            jobs = [
                [time_sum(lab, shape, 7, encrypts=encrypts) for encrypts in (False, True)]
                for _ in range(turns)
            ]
        clear, encrypted = (
            Times(*map(statistics.median, zip(*each, strict=True)))
            for each in zip(*jobs, strict=True)
        )
        share = clear.median / encrypted.median
        met = share >= LEAST_SHARE_OF_CLEAR
        cells = [f"{times.median * 1e3:.0f} ms" for times in (clear, encrypted)]
        cells += f"{share:.1%}", f"{clear.least / encrypted.least:.1%}"
        print_row(shape, shape.size, *cells, f"{LEAST_SHARE_OF_CLEAR:.0%}: {verdict(met)}")
        yield met


def main() -> int:
    names = ["long", "encrypted", "unshaped"]
    parser = new_parser(__doc__, names, "paths.py --only long --sites pair")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=list(SITES), help="for long")
    parser.add_argument("--iters", type=COUNT, default=5, help="iterations or turns (default 5)")
    arguments = parser.parse_args()
    parts = {
        "long": measure_long(arguments.sites, arguments.iters),
        "encrypted": measure_encrypted(arguments.iters),
        "unshaped": measure_unshaped(arguments.iters),
    }
    title = "Emulated links of 400 Mbit/s, or unshaped, on one machine; fp32; median times."
    return run_parts(title, [parts[name] for name in arguments.only])


if __name__ == "__main__":
    sys.exit(main())
