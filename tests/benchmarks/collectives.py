#!/usr/bin/env python3
"""Measures every collective in netlab. It prints Markdown, and exits 1 if it misses a target.

bound  each collective of 64 MiB as a share of its own bound, and a reduce-scatter with an allgather
       against a perfect ring
sizes  each from 4 KiB to 64 MiB, beside Gloo and the best of several tunings of Open MPI; it also
       draws a plot, which needs matplotlib
sends  messages of 64 MiB in several patterns, and an uneven all-to-all, against the links

It needs root and a build in $GRADSUM_BUILD or build/. Settings in the environment reach the jobs.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import links
from benchmarks.links import Shape, bytes_of, print_head, print_row, verdict
from rigs.lab import Lab, Node, finish, mpi

PAIR = "reduce-scatter+allgather"
OPS = ["allreduce", "reduce", "reduce-scatter", "broadcast", "allgather", "all-to-all", PAIR]
TARGET = 0.95
PATTERN_TARGETS = {"one-way": 0.95, "both-ways": 0.95, "ring": 0.95, "uneven": 0.92}
PAIR_GAIN = 1.15  # over a perfect ring, at 4+4
ALLOWANCE = 1.03  # of the better library's time
FACTOR = 4
SIZES = [4096 * FACTOR**step for step in range(8)]
LARGEST_TUNED = 4 * 2**20  # larger sizes get only the tuning that was best at the largest tried

# Open MPI's name for each collective, and its algorithm that keeps every link busy.
MPI_ALGORITHMS = {
    "allreduce": ("allreduce", "ring"),
    "reduce": ("reduce", "pipeline"),
    "reduce-scatter": ("reduce_scatter", "ring"),
    "broadcast": ("bcast", "pipeline"),
    "allgather": ("allgather", "ring"),
    "all-to-all": ("alltoall", "pairwise"),
}

Times = dict[int, float]  # by size


def bound_of(op: str, shape: Shape) -> float:
    """For the pair it is a perfect ring's time, which spare servers can beat."""
    others = (shape.workers - 1) / shape.workers
    crossings = {
        "reduce": 1,
        "broadcast": 1,
        "reduce-scatter": others,
        "allgather": others,
        "all-to-all": others * shape.procs,
        PAIR: 2 * others,
    }
    if op == "allreduce":
        return shape.bound
    return crossings[op] * 8 * bytes_of(shape.size) / shape.rates[0]


def measure_bound(shapes: Sequence[Shape], ops: Sequence[str], iterations: int) -> Iterator[bool]:
    print_head("Workers + spare", "Link", "Size", "Collective", "Bound", "gradsum", "Target")
    for shape in shapes:
        with shape.lab() as lab:
            for op in ops:
                bound = bound_of(op, shape)
                seconds = links.time_sum(lab, shape, "allreduce", iterations, "--op", op)
                least = PAIR_GAIN if op == PAIR and shape.servers >= shape.workers >= 4 else TARGET
                met = bound / seconds >= least
                form, whose = ("{:.2f}x", " for a ring") if op == PAIR else ("{:.1%}", "")
                cells = f"{bound:.3f} s{whose}", f"{seconds:.3f} s ({form.format(bound / seconds)})"
                target = f"{form.format(least)}: {verdict(met)}"
                print_row(shape, shape.rate, shape.size, op, *cells, target)
                yield met


def measure_sends(shape: Shape, iterations: int) -> Iterator[bool]:
    print_head("Workers", "Link", "Size", "Pattern", "Bound", "gradsum", "Target")
    with shape.lab() as lab:
        for pattern, least in PATTERN_TARGETS.items():
            words = ["message-worker", pattern, str(bytes_of(shape.size)), str(iterations)]
            job = lab.start_job(words, shape.workers, 0)
            job.finish(60 + 10 * iterations * shape.bound)
            seconds, busiest_bytes = map(float, job.workers[0].output.split())
            bound = 8 * busiest_bytes / shape.rates[0]
            met = bound / seconds >= least
            cells = f"{bound:.3f} s", f"{seconds:.3f} s ({bound / seconds:.1%})"
            target = f"{least:.0%}: {verdict(met)}"
            print_row(shape.workers, shape.rate, shape.size, pattern, *cells, target)
            yield met


def mpi_tunings(op: str) -> dict[str, dict[str, str]]:
    """Nonblocking calls, as in the pair, have no ring to choose."""
    tunings: dict[str, dict[str, str]] = {"own choice": {}}
    if op in MPI_ALGORITHMS:
        name, algorithm = MPI_ALGORITHMS[op]
        key = f"coll_tuned_{name}_algorithm"
        tunings[algorithm] = {"coll_tuned_use_dynamic_rules": "1", key: algorithm}
        if algorithm == "pipeline":
            tunings[algorithm][f"{key}_segmentsize"] = "32768"
    return tunings | {f"{title}, eager": each | mpi.EAGER for title, each in tunings.items()}


def sweeps_through(sizes: Sequence[int]) -> list[list[int]]:
    sweeps: list[list[int]] = []
    for size in sizes:
        if not sweeps or size != FACTOR * sweeps[-1][-1]:
            sweeps.append([])
        sweeps[-1].append(size)
    return sweeps


@dataclass
class Sweeper:
    """Times one collective at several sizes, with a job for each sweep."""

    lab: Lab
    op: str
    flags: list[str]
    timeout: float

    def words(self, sweep: Sequence[int], comm: str) -> list[str]:
        ends = [
            "--min-bytes",
            str(sweep[0]),
            "--max-bytes",
            str(sweep[-1]),
            "--factor",
            str(FACTOR),
        ]
        return [
            links.bench_program(),
            "--json",
            "--op",
            self.op,
            "--comm",
            comm,
            *ends,
            *self.flags,
        ]

    def run(self, words: list[str], shape: Shape, tuning: dict[str, str] | None) -> Node:
        if tuning is None:
            job = self.lab.start_job(words, shape.workers, shape.servers, shape.procs)
            job.finish(self.timeout)
            return job.workers[0]
        mpirun = self.lab.start_mpi(words, shape.workers, shape.procs, tuning)
        finish([mpirun], self.timeout)
        return mpirun

    def time(
        self, comm: str, shape: Shape, sizes: Sequence[int], tuning: dict[str, str] | None = None
    ) -> Times:
        times: Times = {}
        for sweep in sweeps_through(sizes):
            lines = self.run(self.words(sweep, comm), shape, tuning).output.splitlines()
            times |= zip(sweep, (json.loads(line)["median_s"] for line in lines), strict=True)
        return times

    def time_mpi(self, shape: Shape, sizes: Sequence[int]) -> tuple[Times, dict[int, str]]:
        """The best time at each size, and the tuning that gave it."""
        tunings = mpi_tunings(self.op)
        tuned = [size for size in sizes if size <= LARGEST_TUNED] or [LARGEST_TUNED]
        times = {title: self.time("mpi", shape, tuned, each) for title, each in tunings.items()}
        best = {size: min((times[title][size], title) for title in times)[1] for size in tuned}
        winner, larger = best[tuned[-1]], [size for size in sizes if size not in tuned]
        times[winner] |= self.time("mpi", shape, larger, tunings[winner])
        best |= dict.fromkeys(larger, winner)
        return {size: times[best[size]][size] for size in sizes}, best


def size_name(size: int) -> str:
    return f"{size / 2**20:g} MiB" if size >= 2**20 else f"{size / 2**10:g} KiB"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 0.01 else 1}f} ms"


def print_sizes(op: str, times: dict[str, Times], tunings: dict[int, str]) -> Iterator[bool]:
    for size, gloo in times["Gloo"].items():
        open_mpi = times["Open MPI"][size]
        better = min(gloo, open_mpi)
        ours = [each[size] for name, each in times.items() if name.startswith("gradsum")]
        cells = [f"{milliseconds(each)} ({better / each:.2f}x)" for each in ours]
        met = [each <= ALLOWANCE * better for each in ours]
        flagged = [cell if fine else f"**{cell}**" for cell, fine in zip(cells, met, strict=True)]
        theirs = milliseconds(gloo), f"{milliseconds(open_mpi)} ({tunings[size]})"
        print_row(op, size_name(size), *flagged, *theirs, verdict(all(met)))
        yield all(met)


def draw(results: dict[str, dict[str, Times]], rate: float, path: Path) -> None:
    from deploy.cli.compare import plots
    from matplotlib.figure import Figure

    colours = {"Gloo": plots.COLOURS["gloo"], "Open MPI": plots.COLOURS["mpi"]}
    columns = min(len(results) + 1, 4)
    rows = len(results) // columns + 1
    figure = Figure(
        figsize=(max(7, 3.1 * columns), 0.5 + 2.7 * rows), dpi=110, layout="constrained"
    )
    figure.suptitle(f"Speed over the better library's, on emulated links of {rate / 1e6:g} Mbit/s")
    panels = figure.subplots(rows, columns, squeeze=False).flatten()
    for axes, (op, times) in zip(panels, results.items(), strict=False):
        sizes = list(times["Gloo"])
        better = [min(times[name][size] for name in colours) for size in sizes]
        blues = iter([plots.WITHOUT_SPARES, plots.COLOURS["gradsum"]])
        for name, each in times.items():
            speeds = [best / each[size] for best, size in zip(better, sizes, strict=True)]
            style = {"Gloo": "^--", "Open MPI": "s--"}.get(name, "o-")
            colour = colours.get(name) or next(blues, None)
            axes.plot(sizes, speeds, style, color=colour, label=name, markersize=4)
        plots.tidy(axes, "y")
        axes.set_title(op, size=10, weight="bold", loc="left")
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.set_xticks(sizes[::-2], map(size_name, sizes[::-2]))
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    for axes in panels[len(results) :]:
        axes.axis("off")
    panels[len(results)].legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    figure.savefig(path)


def measure_sizes(
    shapes: Sequence[Shape], sizes: Sequence[int], given: argparse.Namespace
) -> Iterator[bool]:
    names = {f"gradsum {shape}": shape for shape in shapes}
    print_head("Collective", "Size", *names, "Gloo", "Open MPI", f"Within {ALLOWANCE - 1:.0%}")
    largest = replace(max(shapes, key=lambda shape: shape.servers), size=str(sizes[-1]))
    bare = replace(largest, servers=0)
    # The median of three leaves a cold first iteration out, as a warm-up would.
    flags = ["--warmup", "0", "--iters", str(given.iters), "--min-time", str(given.min_ms / 1e3)]
    timeout = 120 + 30 * given.iters * largest.procs * bare.bound + len(sizes) * given.min_ms / 100
    results: dict[str, dict[str, Times]] = {}
    with largest.lab() as lab:
        for op in given.ops:
            sweeper = Sweeper(lab, op, flags, timeout)
            times = {name: sweeper.time("gradsum", shape, sizes) for name, shape in names.items()}
            times["Gloo"] = sweeper.time("gloo", bare, sizes)
            times["Open MPI"], tunings = sweeper.time_mpi(bare, sizes)
            results[op] = times
            yield from print_sizes(op, times, tunings)
    draw(results, largest.rates[0], given.plot)
    print(f"\nRatios are speed over that of the better library. The plot is {given.plot}.")


def parse_arguments() -> argparse.Namespace:
    example = "collectives.py --only sizes --ops allgather --sizes 256K 1M --shapes 4+0"
    parser = links.new_parser(__doc__, ["bound", "sizes", "sends"], example)
    add = parser.add_argument
    add("--ops", nargs="+", choices=OPS, default=OPS, metavar="OP", help=f"of {', '.join(OPS)}")
    add("--shapes", nargs="+", type=links.SHAPE, help="(default 4+0 4+4, and for bound 4+4x2)")
    add("--sizes", nargs="+", type=links.SIZE, help="instead of each part's own")
    add("--rate", type=links.RATE, default="400mbit", help="(default 400mbit)")
    add("--iters", type=links.COUNT, default=3, help="the fewest timed iterations (default 3)")
    add(
        "--min-ms",
        type=links.COUNT,
        default=400,
        help="the least to spend on a size (default 400)",
    )
    add("--plot", type=Path, default=Path("collectives.png"), help="(default collectives.png)")
    given = parser.parse_args()
    workers = {(shape.workers, shape.procs) for shape in map(links.shape_named, given.shapes or [])}
    if "sizes" not in given.only:
        return given
    if len(workers) > 1:
        parser.error("for sizes, the --shapes may differ only in their spares")
    if not importlib.util.find_spec("matplotlib"):
        parser.error(f"sizes draws a plot, but {sys.executable} lacks matplotlib")
    if not given.plot.parent.is_dir():
        parser.error(f"there is no folder {given.plot.parent} for --plot")
    return given


def main() -> int:
    given = parse_arguments()

    def shapes(*usual: str) -> list[Shape]:
        return [replace(links.shape_named(name), rate=given.rate) for name in given.shapes or usual]

    large = [
        replace(shape, size=size)
        for shape in shapes("4+0", "4+4", "4+4x2")
        for size in given.sizes or ["64M"]
    ]
    sizes = sorted(set(map(bytes_of, given.sizes or []))) or SIZES
    parts = {
        "bound": measure_bound(large, given.ops, given.iters),
        "sizes": measure_sizes(shapes("4+0", "4+4"), sizes, given),
        "sends": measure_sends(replace(large[0], servers=0, procs=1), given.iters),
    }
    return links.run_parts(links.TITLE, [parts[name] for name in given.only])


if __name__ == "__main__":
    sys.exit(main())
