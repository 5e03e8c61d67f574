#!/usr/bin/env python3
"""Times replays and sums on netlab's emulated links, beside what `gradsum plan` predicts for each.
It prints Markdown, and exits 1 if it misses a target.

schedule  BERT-large by priority, by FIFO and by Open MPI's ring, with compute as long as M/B
models    other models, shapes and amounts of compute
sums      plain allreduces, by gradsum and by Open MPI's ring

It needs root and a build in $GRADSUM_BUILD or build/. Settings in the environment reach the jobs.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import Shape, median_of, print_head, print_row, run_parts, time_mpi, verdict

LONGEST_PRIORITY_STEP = 1.25  # in M/B
LEAST_GAIN_OVER_FIFO = 1.10
GREATEST_ERROR = 0.10


@dataclass(frozen=True)
class Case:
    shape: Shape
    options: str  # which the bench and the plan take alike
    by_ring: bool = False

    def plan(self) -> Any:
        words = ["gradsum", "plan", "--json", "--rate", self.shape.rate, *self.options.split()]
        words += ["--workers", str(self.shape.workers), "--servers", str(self.shape.servers)]
        return json.loads(subprocess.check_output(words))

    def measure(self, iterations: int) -> float:
        shape = self.shape
        program = shutil.which("gradsum-bench") or "gradsum-bench"
        words = [program, "--json", "--iters", str(iterations), *self.options.split()]
        timeout = 60 + 10 * (iterations + 1) * self.plan()["ring_s"]
        with shape.lab() as lab:
            if self.by_ring:
                return time_mpi(lab, shape, words, timeout)
            job = lab.start_job(words, shape.workers, shape.servers, shape.procs)
            job.finish(timeout)
            return median_of(job.workers[0])


MODELS = [
    Case(Shape(4, 2), "--model bert-base --scale 0.05 --compute-ms 300"),
    Case(Shape(4, 0), "--model bert-large --scale 0.02 --compute-ms 600 --schedule fifo"),
    Case(Shape(4, 4), "--model transformer-xl --scale 0.03 --compute-ms 1000"),
    Case(Shape(4, 4), "--model resnet-50 --scale 0.3 --compute-ms 600"),
    Case(Shape(4, 4), "--model vgg-16 --scale 0.05 --compute-ms 550"),
    Case(Shape(4, 4), "--model vgg-16 --scale 0.05 --compute-ms 550 --schedule fifo"),
    Case(
        Shape(4, 4, rate="100mbit"), "--model bert-large --scale 0.02 --compute-ms 600 --wire int8"
    ),
]
SUMS = [
    Case(Shape(4, 4), "--bytes 32M"),
    Case(Shape(4, 2), "--bytes 32M"),
    Case(Shape(4, 0), "--bytes 32M"),
    Case(Shape(4, 0), "--bytes 64M", by_ring=True),
    Case(Shape(3, 1, rate="100mbit"), "--bytes 4M"),
    Case(Shape(8, 8, rate="200mbit"), "--bytes 16M"),
    Case(Shape(4, 4), "--bytes 64M --wire bf16"),
    Case(Shape(4, 4, rate="100mbit"), "--bytes 32M --wire int8"),
]


def check_prediction(case: Case, iterations: int) -> tuple[float, bool]:
    """Prints a row, and returns the measured time and whether the plan was close enough."""
    predicted = case.plan()["ring_s" if case.by_ring else "predicted_s"]
    seconds = case.measure(iterations)
    error = predicted / seconds - 1
    met = abs(error) <= GREATEST_ERROR
    what = f"`{case.options}`" + " by Open MPI's ring" * case.by_ring
    times = f"{seconds:.3f} s", f"{predicted:.3f} s", f"{error:+.1%}"
    print_row(case.shape, case.shape.rate, what, *times, verdict(met))
    return seconds, met


def print_prediction_head() -> None:
    target = f"Within {GREATEST_ERROR:.0%}"
    print_head("Workers + spare", "Link", "Options", "Measured", "Predicted", "Error", target)


def measure_cases(cases: list[Case], iterations: int) -> Iterator[bool]:
    print_prediction_head()
    for case in cases:
        yield check_prediction(case, iterations)[1]


def measure_schedule(iterations: int) -> Iterator[bool]:
    shape, model = Shape(4, 4), "--model bert-large --scale 0.05"
    plan = Case(shape, model).plan()
    unit = 8 * plan["bytes"] / plan["link_bits_per_s"]
    steps = {}
    print_prediction_head()
    for name, schedule in {"priority": "priority", "fifo": "fifo", "ring": "fifo"}.items():
        options = f"{model} --compute-ms {unit * 1e3:.0f} --schedule {schedule}"
        steps[name], met = check_prediction(Case(shape, options, name == "ring"), iterations)
        yield met

    priority, fifo = steps["priority"] / unit, steps["fifo"] / unit
    met = priority <= LONGEST_PRIORITY_STEP and fifo / priority >= LEAST_GAIN_OVER_FIFO
    target = f"{LONGEST_PRIORITY_STEP} M/B and {LEAST_GAIN_OVER_FIFO:.2f}x: {verdict(met)}"
    print_head("M/B", "Priority", "FIFO", "Open MPI's ring", "FIFO / priority", "Target")
    cells = [f"{seconds / unit:.3f} M/B" for seconds in steps.values()]
    print_row(f"{unit:.3f} s", *cells, f"{fifo / priority:.2f}x", target)
    yield met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="example: replay.py --only schedule",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = ["schedule", "models", "sums"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--iters", type=int, default=5, help="timed iterations (default 5)")
    arguments = parser.parse_args()
    parts = {
        "schedule": measure_schedule(arguments.iters),
        "models": measure_cases(MODELS, arguments.iters),
        "sums": measure_cases(SUMS, arguments.iters),
    }
    title = "Emulated links on one machine; simulated compute; median times."
    return run_parts(title, [parts[name] for name in arguments.only])


if __name__ == "__main__":
    sys.exit(main())
