#!/usr/bin/env python3
"""Measures allreduce on unequal, changing and many links in netlab. It prints Markdown, and exits 1
if it misses a target.

rows     a slow spare, slow spares, a fast spare and a slow worker, beside Gloo
random   seeded clusters whose links are up to 100 to 1 apart
change   how soon a job follows a link that falls and recovers; whether steady shares stay still
startup  from launch until a job of one tiny allreduce has exited, and what measuring adds to that
scale    16+16 and 32+32

It needs root and a build in $GRADSUM_BUILD or build/. Settings in the environment reach the jobs.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import links
from benchmarks.links import Shape, bench, print_head, print_row, time_sum, verdict
from rigs.lab import Job, Lab, NetlabError, finish, wait_until

ROWS = {
    "one spare at a quarter of the rate": Shape(4, 4, uneven=(1,) * 7 + (0.25,)),
    "all spares at a quarter": Shape(4, 4, uneven=(1,) * 4 + (0.25,) * 4),
    "the spare at four times the rate": Shape(4, 1, uneven=(1,) * 4 + (4,)),
    "one worker at half the rate": Shape(4, 0, uneven=(1, 1, 1, 0.5)),
}
SCALES = {Shape(16, 16, 1, "50mbit", "8M"): 0.94, Shape(32, 32, 1, "25mbit", "8M"): 0.90}
ROWS_TARGET = 0.95
TARGET = 0.90  # on random clusters, and after a change
WIDE_SEEDS = 20  # later seeds have workers of similar rates, so that the spares matter
SETTLING_LIMIT = 5
GROWTH_LIMIT = 1.25  # of the start-up time for each worker, from one job to the next larger
MEASURING_LIMIT = 1.0
TINY = ["gradsum-bench", "--bytes", "4", "--warmup", "0", "--iters", "1"]


def judged(shape: Shape, seconds: float, target: float) -> tuple[bool, list[str]]:
    """Whether the target is met, and the cells for the bound, the time and that."""
    met = shape.bound / seconds >= target
    measured = f"{seconds:.3f} s ({shape.bound / seconds:.1%})"
    return met, [f"{shape.bound:.3f} s", measured, f"{target:.0%}: {verdict(met)}"]


def measure_rows(shapes: dict[str, Shape], iterations: int) -> Iterator[bool]:
    print_head("Workers + spare", "Link", "Size", "Gloo", "Bound", "gradsum", "Target")
    for title, shape in shapes.items():
        with shape.lab() as lab:
            ours, gloo = (time_sum(lab, shape, mode, iterations) for mode in ("allreduce", "gloo"))
        met, cells = judged(shape, ours, ROWS_TARGET)
        print_row(f"{shape}, {title}", shape.rate, shape.size, f"{gloo:.3f} s", *cells)
        yield met


def random_shape(seed: int, seconds: float) -> Shape:
    """Its tensor's bound is `seconds`. Only random() is the same in every release of Python."""
    draw = random.Random(seed).random
    workers, servers = 3 + int(4 * draw()), int(7 * draw())
    spreads = [100 if seed <= WIDE_SEEDS else 1.3] * workers + [100] * servers
    shape = Shape(workers, servers, uneven=tuple(spread ** -draw() for spread in spreads))
    elements = math.ceil(links.bytes_of(shape.size) * seconds / shape.bound / 4)
    return replace(shape, size=str(4 * elements))


def megabits(rates: Sequence[float]) -> str:
    return " ".join(f"{rate / 1e6:.0f}" for rate in rates)


def measure_random(seeds: Sequence[int], seconds: float, iterations: int) -> Iterator[bool]:
    print_head("Seed", "Workers, Mbit/s", "Spares, Mbit/s", "Size", "Bound", "gradsum", "Target")
    for seed in seeds:
        shape = random_shape(seed, seconds)
        with shape.lab() as lab:
            met, cells = judged(shape, time_sum(lab, shape, "allreduce", iterations), TARGET)
        rates = megabits(shape.rates[: shape.workers]), megabits(shape.rates[shape.workers :])
        print_row(seed, *rates, f"{int(shape.size) / 2**20:.2f} MiB", *cells)
        yield met


@dataclass(frozen=True)
class Iteration:
    end: float  # as time.time() gives it
    seconds: float


def iterations_of(job: Job) -> list[Iteration]:
    """Those that have ended."""
    results = [json.loads(line) for line in job.workers[0].output.split("\n")[:-1]]
    if not all(each["verified"] for each in results):
        raise NetlabError("".join(worker.errors for worker in job.workers))
    return [Iteration(each["unix_ms"] / 1e3, each["median_s"]) for each in results]


def start_repeating(lab: Lab, shape: Shape) -> Job:
    """Returns after the first iteration. The job runs until the lab ends it."""
    words = bench(shape, 1, "--each", "--min-time", "3600")
    job = lab.start_job(words, shape.workers, shape.servers, 1, {"BYTEPS_LOG_LEVEL": "info"})
    wait_until(lambda: iterations_of(job), *job.nodes)
    return job


def watch(job: Job, seconds: float) -> list[Iteration]:
    """The iterations that end from now on, for that long and until there is one."""
    start = time.time()
    time.sleep(seconds)
    wait_until(lambda: iterations_of(job)[-1].end > start + seconds, *job.nodes)
    return [each for each in iterations_of(job) if each.end > start]


def shares_of(lab: Lab, job: Job) -> dict[str, float]:
    """By host name."""
    words = ["gradsum", "status", "--json", "--interval", "0.1"]
    status = lab.start("status", job.scheduler.host, words, job.variables)
    finish([status], timeout=60)
    return {node["host"]: node["share"] for node in json.loads(status.output)["nodes"]}


def changes_of(job: Job) -> int:
    return job.scheduler.errors.count("new shares")


def settling_time(iterations: Sequence[Iteration], since: float, limit: float) -> float:
    """Until the end of the last iteration that took longer than `limit`, unless none followed."""
    if iterations[-1].seconds > limit:
        return math.inf
    return max((each.end - since for each in iterations if each.seconds > limit), default=0)


def pace_of(shape: Shape, iterations: Sequence[Iteration]) -> str:
    return f"{shape.bound / statistics.median(each.seconds for each in iterations):.1%}"


def measure_following(even: Shape, seconds: float) -> Iterator[bool]:
    titles = [
        "At 90% of the bound for good",
        "Slower iterations",
        "At the end",
        "The server's share",
    ]
    print_head(f"{even}, {even.rate}, {even.size}", *titles, "Changes of shares", "Target")
    host = even.workers + even.servers - 1
    fallen = replace(even, uneven=(1,) * host + (0.1,))
    with even.lab() as lab:
        job = start_repeating(lab, even)
        watch(job, seconds / 5)
        for title, shape in (("A server's link falls to a tenth", fallen), ("It recovers", even)):
            before, since = changes_of(job), time.time()
            lab.set_rates(shape.rates[host:], host)
            seen, limit = watch(job, seconds), shape.bound / TARGET
            settled = settling_time(seen, since, limit)
            met = settled <= SETTLING_LIMIT
            print_row(
                title,
                f"after {settled:.1f} s" if math.isfinite(settled) else f"not in {seconds:g} s",
                f"{sum(each.seconds > limit for each in seen)} of {len(seen)}",
                pace_of(shape, seen[-5:]),
                f"{shares_of(lab, job)[f'host{host}']:.1%}",
                changes_of(job) - before,
                f"{SETTLING_LIMIT} s: {verdict(met)}",
            )
            yield met


def measure_steadiness(even: Shape, seconds: float) -> Iterator[bool]:
    print_head(f"{seconds:g} s of steady links", "Of the bound", "Changes of shares", "Target")
    for shape in (even, replace(even, uneven=(1, 1, 1, 0.8, 1, 0.5, 0.25, 0.1))):
        with shape.lab() as lab:
            job = start_repeating(lab, shape)
            before, shares = changes_of(job), shares_of(lab, job)
            seen = watch(job, seconds)
            changes = max(changes_of(job) - before, int(shares_of(lab, job) != shares))
        title = f"{shape}, {megabits(shape.rates)} Mbit/s"
        print_row(title, pace_of(shape, seen), changes, f"none: {verdict(changes == 0)}")
        yield changes == 0


def measure_change(shape: Shape, seconds: float) -> Iterator[bool]:
    yield from measure_following(shape, seconds / 2)
    yield from measure_steadiness(shape, seconds)


def median_time(work: Callable[[], None], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.monotonic()
        work()
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds)


def run_on_loopback(workers: int, servers: int = 0, *settings: str) -> None:
    shape = ["--workers", str(workers), "--servers", str(servers), "--procs", "1"]
    words = ["env", *settings, "gradsum", "run", *shape, "--"]
    done = subprocess.run([*words, *TINY], capture_output=True, text=True, timeout=600)
    if done.returncode != 0:
        raise NetlabError(done.stderr)


def time_start_up(shape: Shape, times: int) -> float:
    with shape.lab() as lab:
        start = partial(lab.start_job, TINY, shape.workers, shape.servers)
        return median_time(lambda: start().finish(timeout=600), times)


def measure_startup(counts: Sequence[int], times: int) -> Iterator[bool]:
    print_head("Workers", "On loopback", "In netlab, unshaped", "Target")
    previous: list[float] = []
    for count in sorted(counts):
        seconds = [
            median_time(partial(run_on_loopback, count), times),
            time_start_up(Shape(count, 0, rate="none"), times),
        ]
        each = [total / count for total in seconds]
        met = not previous or all(
            a <= GROWTH_LIMIT * b for a, b in zip(each, previous, strict=True)
        )
        target = f"a worker, {GROWTH_LIMIT}x the row above: {verdict(met)}" if previous else ""
        cells = [f"{total:.2f} s ({total / count * 1e3:.0f} ms a worker)" for total in seconds]
        print_row(count, *cells, target)
        previous = each
        yield met

    print_head("Workers + spare", "On 100mbit", "On one host, with a set window", "Added", "Target")
    shape = Shape(4, 4, rate="100mbit")
    whole = time_start_up(shape, times)
    bare = median_time(partial(run_on_loopback, 4, 4, "GRADSUM_WINDOW_BYTES=256K"), times)
    met = whole - bare <= MEASURING_LIMIT
    cells = [f"{total:.2f} s" for total in (whole, bare, whole - bare)]
    print_row(shape, *cells, f"{MEASURING_LIMIT:g} s: {verdict(met)}")
    yield met


def measure_scale(targets: dict[Shape, float], iterations: int) -> Iterator[bool]:
    print_head("Workers + spare", "Link", "Size", "Bound", "gradsum", "Target")
    for shape, target in targets.items():
        with shape.lab() as lab:
            met, cells = judged(shape, time_sum(lab, shape, "allreduce", iterations), target)
        print_row(shape, shape.rate, shape.size, *cells)
        yield met


def parse_arguments() -> argparse.Namespace:
    parts = ["rows", "random", "change", "startup", "scale"]
    parser = links.new_parser(__doc__, parts, "uneven.py --only random --seeds 3 17")
    add, count = parser.add_argument, links.COUNT
    add("--iters", type=count, default=3, help="timed iterations, or start-ups (default 3)")
    add("--rate", type=links.RATE, help="for rows, change and scale, instead of their own")
    add("--size", type=links.SIZE, help="likewise")
    add("--rows", nargs="+", type=int, choices=range(1, len(ROWS) + 1), help="only these")
    add("--seeds", nargs="+", type=int, default=range(1, 31), help="for random (default 1 to 30)")
    add("--bound-ms", type=count, default=1000, help="of an iteration in random (default 1000)")
    add(
        "--watch",
        type=count,
        default=30,
        metavar="S",
        help="steady links for so long (default 30), and each change for half of it",
    )
    add("--workers", nargs="+", type=count, default=[8, 16, 32, 64], help="for startup")
    add("--shapes", nargs="+", type=links.SHAPE, help="for scale (default 16+16 32+32)")
    return parser.parse_args()


def scale_targets(names: Sequence[str] | None) -> dict[Shape, float]:
    """Another shape gets the smaller one's links, size and target."""
    known, (first, *_) = {str(shape): shape for shape in SCALES}, SCALES
    others = {
        name: replace(links.shape_named(name), rate=first.rate, size=first.size)
        for name in names or []
    }
    shapes = [(others | known)[name] for name in names or known]
    return {shape: SCALES.get(shape, SCALES[first]) for shape in shapes}


def main() -> int:
    given = parse_arguments()

    def adjusted(shape: Shape) -> Shape:
        return replace(shape, rate=given.rate or shape.rate, size=given.size or shape.size)

    titles = [title for row, title in enumerate(ROWS, 1) if not given.rows or row in given.rows]
    scales = {adjusted(shape): target for shape, target in scale_targets(given.shapes).items()}
    parts = {
        "rows": measure_rows({title: adjusted(ROWS[title]) for title in titles}, given.iters),
        "random": measure_random(given.seeds, given.bound_ms / 1e3, given.iters),
        "change": measure_change(adjusted(Shape(4, 4, size="16M")), given.watch),
        "startup": measure_startup(given.workers, given.iters),
        "scale": measure_scale(scales, given.iters),
    }
    return links.run_parts(links.TITLE, [parts[name] for name in given.only])


if __name__ == "__main__":
    sys.exit(main())
