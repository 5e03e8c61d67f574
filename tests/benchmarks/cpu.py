#!/usr/bin/env python3
"""Measures gradsum where the CPU is the limit: 4 workers and no spare machine, on netlab's links
left unshaped. It prints Markdown, and exits 1 if it misses a target.

large    an allreduce of 64 MiB against Gloo and Open MPI, and again on a PyTorch tensor
small    an allreduce of 4 KiB, against Open MPI
many     a thousand named tensors of 16 KiB, against one of their total size
kernels  the rate at which a sum reads its inputs, against memcpy()

Open MPI counts with the better of its ring and its own choice. Contenders take turns, and each
counts with the median of its turns.

It needs root, a Python with torch, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import csv
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import (
    Shape,
    bench,
    print_head,
    print_row,
    run_parts,
    time_mpi,
    time_sum,
    verdict,
)
from benchmarks.pytorch_links import time_task
from rigs.lab import Lab

LEAST_GAIN = 1.6
LEAST_GAIN_IN_PYTORCH = 1.0
MOST_LATENCY = 1.5
MOST_COST_OF_MANY = 1.5
LEAST_SHARE_OF_MEMCPY = 0.8


def unshaped(size: str) -> Shape:
    return Shape(4, 0, rate="none", size=size)


def time_untuned_mpi(lab: Lab, shape: Shape, iterations: int) -> float:
    return time_mpi(lab, shape, bench(shape, iterations), 120, ["its own choice"])


def allreduces(lab: Lab, shape: Shape, iterations: int) -> dict[str, Callable[[], float]]:
    return {
        "gradsum": partial(time_sum, lab, shape, "allreduce", iterations),
        "Open MPI's ring": partial(time_sum, lab, shape, "mpi", iterations),
        "Open MPI's choice": partial(time_untuned_mpi, lab, shape, iterations),
    }


def race(task: str, contenders: Mapping[str, Callable[[], float]], turns: int, most: float) -> bool:
    """The first contender may take `most` times as long as the best of the others."""
    times = [[run() for run in contenders.values()] for _ in range(turns)]
    ours, *others = medians = [statistics.median(each) for each in zip(*times, strict=True)]
    ratio: float = ours / min(others)
    cells = [f"{seconds * 1e3:.3g} ms" for seconds in medians]
    print_head("Task", *contenders, "Time against the best", "Target")
    print_row(task, *cells, f"{ratio:.2f}×", f"at most {most:g}×: {verdict(ratio <= most)}")
    return ratio <= most


def measure_large(turns: int) -> Iterator[bool]:
    shape = unshaped("64M")
    with shape.lab() as lab:
        gloo = {"Gloo": partial(time_task, lab, "gloo", "allreduce", 0, 7)}
        yield race("64 MiB", allreduces(lab, shape, 7) | gloo, turns, 1 / LEAST_GAIN)
        ours = {"gradsum": partial(time_task, lab, "gradsum", "allreduce", 0, 7)}
        yield race("64 MiB from PyTorch", {**ours, **gloo}, turns, 1 / LEAST_GAIN_IN_PYTORCH)


def measure_small(turns: int) -> Iterator[bool]:
    shape = unshaped("4K")
    with shape.lab() as lab:
        yield race("4 KiB", allreduces(lab, shape, 1000), turns, MOST_LATENCY)


def measure_many(turns: int) -> Iterator[bool]:
    shape = unshaped("16000K")
    with shape.lab() as lab:
        named = partial(time_sum, lab, shape, "named", 15)
        contenders = {"1000 tensors": partial(named, "--tensors", "1000"), "One tensor": named}
        yield race("16,000 KiB", contenders, turns, MOST_COST_OF_MANY)


def measure_kernels() -> Iterator[bool]:
    """The target is for exact sums. The codecs do far more for each byte that they read."""
    print_head("Task", "Each input", "Reads", "memcpy", "Share", "Target")
    lines = subprocess.check_output(["sum-rate"], text=True).splitlines()
    for task, size, ours, copying in csv.reader(lines):
        share = float(ours) / float(copying)
        rates = [f"{float(rate) / 1e9:.1f} GB/s" for rate in (ours, copying)]
        has_target = task.startswith("sum") and "int8" not in task
        met = share >= LEAST_SHARE_OF_MEMCPY or not has_target
        target = f"{LEAST_SHARE_OF_MEMCPY:.0%}: {verdict(met)}" if has_target else "none"
        print_row(task, f"{int(size) >> 10} KiB", *rates, f"{share:.0%}", target)
        yield met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ["large", "small", "many", "kernels"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--turns", type=int, default=7, help="runs of each contender (default 7)")
    arguments = parser.parse_args()
    parts = {
        "large": measure_large(arguments.turns),
        "small": measure_small(arguments.turns),
        "many": measure_many(arguments.turns),
        "kernels": measure_kernels(),
    }
    title = "Emulated, unshaped links on one machine; fp32; median times."
    return run_parts(title, [parts[name] for name in arguments.only])


if __name__ == "__main__":
    sys.exit(main())
