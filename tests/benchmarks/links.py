#!/usr/bin/env python3
"""Measures gradsum on netlab's emulated links, prints Markdown, and exits 1 if it misses a target.

speed    allreduce and named push_pull as a share of the bound, beside Open MPI's ring
formats  bf16, fp16 and int8 on the wire against Open MPI's ring, in fp32 and in 16 bits
priority how much of a 256 MiB tensor arrives while an urgent one is in flight
memory   a server's peak memory with 4 workers, for a small and a huge tensor
idle     the CPU time of a whole job that has nothing to do

It needs root and a build in $GRADSUM_BUILD or build/. Settings in the environment reach the jobs.
"""

import argparse
import json
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rigs.lab import Lab, NetlabError, Node, at_least, bound_seconds, finish, mpi, why_unavailable
from rigs.programs import put_on_path

TITLE = "Emulated links on one machine; fp32; median times, with their share of the bound."
NAMED_ALLOWANCE = 1.03
MEMORY_LIMIT_MIB = 64
IDLE_LIMIT = 0.01
IDLE_SECONDS = 10
RINGS = ("ring", "ring with eager sends")  # Open MPI's best on slow links
LEAST_GAINS = {"bf16": 2.7, "fp16": 2.7, "int8": 5.0}  # over a ring in fp32, at 4+4


@dataclass(frozen=True)
class Shape:
    workers: int
    servers: int
    procs: int = 1
    rate: str = "400mbit"
    size: str = "64M"
    uneven: tuple[float, ...] = ()  # each worker's and then each spare's link, in units of `rate`

    def __str__(self) -> str:
        return f"{self.workers}+{self.servers}" + (f"x{self.procs}" if self.procs > 1 else "")

    @property
    def rates(self) -> list[float]:
        """The bits a second of each machine; empty if the links are unshaped."""
        if self.rate == "none":
            return []
        rate = float(self.rate[:-4]) * {"k": 1e3, "m": 1e6, "g": 1e9}[self.rate[-4]]
        return [part * rate for part in self.uneven or [1] * (self.workers + self.servers)]

    def lab(self) -> Lab:
        """Its last host is for the scheduler, and has an unshaped link."""
        return Lab(self.workers + self.servers + 1, self.rates)

    @property
    def bound(self) -> float:
        workers, spares = self.rates[: self.workers], self.rates[self.workers :]
        return bound_seconds(workers, spares, bytes_of(self.size)) if workers else 0

    @property
    def target(self) -> float:
        """The share of the bound that allreduce must reach."""
        return 0.95 if self.workers <= 4 and self.procs == 1 else 0.92


SHAPES = [Shape(4, 4), Shape(4, 2), Shape(4, 0), Shape(4, 4, 2), Shape(8, 8, 1, "200mbit", "32M")]


def bytes_of(size: str) -> int:
    return int(size[:-1]) << 10 * ("KMG".index(size[-1]) + 1) if size[-1] in "KMG" else int(size)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def bench_program() -> str:
    return shutil.which("gradsum-bench") or "gradsum-bench"


def bench(shape: Shape, iterations: int, *flags: str) -> list[str]:
    return [bench_program(), "--json", "--bytes", shape.size, "--iters", str(iterations), *flags]


def median_of(node: Node) -> float:
    """A wrong sum has already failed the job, by gradsum-bench's exit status."""
    return float(json.loads(node.output.splitlines()[-1])["median_s"])


def time_mpi(
    lab: Lab, shape: Shape, words: list[str], timeout: float, tunings: Sequence[str] = RINGS
) -> float:
    """The best of the tunings."""
    times = []
    for tuning in tunings:
        mpirun = lab.start_mpi(
            [*words, "--comm", "mpi"], shape.workers, shape.procs, mpi.TUNINGS[tuning]
        )
        finish([mpirun], timeout)
        times.append(median_of(mpirun))
    return min(times)


def time_sum(lab: Lab, shape: Shape, mode: str, iterations: int, *flags: str) -> float:
    timeout = 60 + 10 * (iterations + 1) * shape.bound
    if mode == "mpi":
        return time_mpi(lab, shape, bench(shape, iterations, *flags), timeout)
    choice = {"named": ["--named"], "gloo": ["--comm", "gloo"]}.get(mode, [])
    words = bench(shape, iterations, *choice, *flags)
    job = lab.start_job(words, shape.workers, shape.servers * (mode != "gloo"), shape.procs)
    job.finish(timeout)
    return median_of(job.workers[0])


def measure_speed(shapes: list[Shape], modes: list[str], iterations: int) -> Iterator[bool]:
    titles = {"allreduce": "Allreduce", "named": "Named push_pull", "mpi": "Open MPI's ring"}
    print_head("Workers + spare", "Link", "Size", "Bound", *(titles[m] for m in modes), "Target")
    for shape in shapes:
        with shape.lab() as lab:
            seconds = {mode: time_sum(lab, shape, mode, iterations) for mode in modes}
        limit = shape.bound / shape.target
        met = seconds.get("allreduce", 0) <= limit
        met &= seconds.get("named", 0) <= seconds.get("allreduce", limit) * NAMED_ALLOWANCE
        cells = [f"{each:.3f} s ({shape.bound / each:.1%})" for each in seconds.values()]
        target = f"{shape.target:.0%}: {verdict(met)}" if set(modes) != {"mpi"} else "none"
        print_row(shape, shape.rate, shape.size, f"{shape.bound:.3f} s", *cells, target)
        yield met


def measure_formats(iterations: int) -> Iterator[bool]:
    shape = Shape(4, 4)
    print_head("4+4, 400 Mbit/s, 64 MiB", "Allreduce", "Named push_pull", "Target")
    with shape.lab() as lab:
        ring = time_sum(lab, shape, "mpi", iterations)
        print_row("Open MPI's ring, fp32", f"{ring:.3f} s", "", "")
        # Open MPI has no 16-bit floats. Half as many fp32 elements are the same bytes.
        halved = time_sum(lab, replace(shape, size="32M"), "mpi", iterations)
        print_row("The same, half the bytes", f"{halved:.3f} s ({ring / halved:.2f}x)", "", "")
        for wire, gain in LEAST_GAINS.items():
            modes = "allreduce", "named"
            seconds = [time_sum(lab, shape, mode, iterations, "--wire", wire) for mode in modes]
            met = ring / max(seconds) >= gain
            cells = [f"{each:.3f} s ({ring / each:.2f}x)" for each in seconds]
            print_row(wire, *cells, f"{gain}x: {verdict(met)}")
            yield met


def measure_priority() -> Iterator[bool]:
    print_head("Workers + spare", "Order of submitting", "Arrived meanwhile", "Target")
    shape = Shape(4, 4)
    for order in ("same", "opposite"):
        with shape.lab() as lab:
            words = ["scenario", "overtake", order]
            job = lab.start_job(words, 4, 4, variables={"BYTEPS_LOG_LEVEL": "info"})
            job.finish(timeout=120)
            output = "".join(worker.output for worker in job.workers)
            partition, count = re.findall(r"of (\d+), credit (\d+)", job.scheduler.errors)[0]
        # Each rank counts from its own submission, so the last one to submit counts least.
        passed = min(map(int, re.findall(r"passed (\d+)", output))) / 2**20
        credit = int(partition) * int(count) / 2**20
        target = f"one credit, {credit:.2f} MiB: {verdict(passed <= credit)}"
        print_row(shape, order, f"{passed:.2f} MiB", target)
        yield passed <= credit


def peak_mib(node: Node, timeout: float) -> float:
    """Follows the kernel's high-water mark until the process ends. That of wait4() would include
    the memory of this script, from before the exec."""
    deadline = time.monotonic() + timeout
    peak = 0.0
    while node.process.poll() is None and time.monotonic() < deadline:
        status = Path(f"/proc/{node.process.pid}/status").read_text()
        if found := re.search(r"^Name:\sgradsum-server$.*^VmHWM:\s+(\d+)", status, re.M | re.S):
            peak = int(found[1]) / 1024
        time.sleep(0.02)
    return peak


def measure_memory(sizes: list[str]) -> Iterator[bool]:
    print_head("Workers + spare", "Link", "Size", "A server's peak memory", "Target")
    for size in sizes:
        # Unshaped links give the largest window, and so the most memory.
        shape = Shape(4, 4, rate="none", size=size)
        with shape.lab() as lab:
            job = lab.start_job(bench(shape, 1), shape.workers, shape.servers)
            peak = peak_mib(job.servers[0], timeout=900)
            job.finish(timeout=60)
        met = 0 < peak < MEMORY_LIMIT_MIB
        target = f"under {MEMORY_LIMIT_MIB} MiB: {verdict(met)}"
        print_row(shape, "unshaped", size, f"{peak:.1f} MiB", target)
        yield met


def cpu_seconds(pids: list[int]) -> float:
    """Reads each process's CPU clock, whose id is what clock_getcpuclockid() would give."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def measure_idle() -> Iterator[bool]:
    print_head("Workers + spare", "CPU of the whole idle job", "Target")
    shape = Shape(4, 4)
    with shape.lab() as lab:
        job = lab.start_job(["idle-worker", str(IDLE_SECONDS + 5)], shape.workers, shape.servers)
        deadline = time.monotonic() + 60
        while not all(worker.output for worker in job.workers):
            if any(status is not None for status in job.wait(0.1)) or time.monotonic() > deadline:
                job.finish(timeout=0)
        pids = lab.pids()
        before = cpu_seconds(pids)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(pids) - before) / IDLE_SECONDS
        job.finish(timeout=60)
    met = share < IDLE_LIMIT
    print_row(shape, f"{share:.2%} of a core", f"under {IDLE_LIMIT:.0%}: {verdict(met)}")
    yield met


def matching(pattern: str, example: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"'{text}' should look like {example}")
        return text

    return check


SHAPE = matching(r"[1-9]\d*\+\d+(x[1-9]\d*)?", "4+2, or 4+4x2 for two processes a worker")
RATE = matching(r"[1-9]\d*(\.\d+)?[kmg]bit", "400mbit")
SIZE = matching(r"[1-9]\d*[KMG]?", "64M")
COUNT = at_least(1)


def shape_named(name: str) -> Shape:
    workers, servers, procs, *_ = map(int, [*re.split("[+x]", name), "1"])
    return Shape(workers, servers, procs)


def new_parser(description: str | None, parts: list[str], example: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog=f"example: {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    return parser


def parse_arguments() -> argparse.Namespace:
    parts = ["speed", "formats", "priority", "memory", "idle"]
    example = "links.py --only speed --shapes 4+2 4+4x2 --rates 1gbit --modes allreduce"
    parser = new_parser(__doc__, parts, example)
    modes = ["allreduce", "named", "mpi"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes, help="what to time")
    parser.add_argument("--shapes", nargs="+", type=SHAPE, help="WORKERS+SERVERS[xPROCESSES]")
    parser.add_argument("--rates", nargs="+", type=RATE, help="instead of each shape's own")
    parser.add_argument("--sizes", nargs="+", type=SIZE, help="likewise; also for memory")
    parser.add_argument("--iters", type=int, default=5, help="timed iterations (default 5)")
    return parser.parse_args()


def chosen_shapes(arguments: argparse.Namespace) -> list[Shape]:
    shapes = {str(shape): shape for shape in SHAPES}
    names = arguments.shapes or list(shapes)
    for name in set(names) - set(shapes):
        shapes[name] = shape_named(name)
    return [
        replace(shapes[name], rate=rate, size=size)
        for name in names
        for rate in arguments.rates or [shapes[name].rate]
        for size in arguments.sizes or [shapes[name].size]
    ]


def run_parts(title: str, parts: list[Iterator[bool]]) -> int:
    """Each part measures as it is iterated, and yields whether it met its targets."""
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    script = Path(sys.argv[0]).name
    if reason := why_unavailable():
        sys.exit(f"{script}: {reason}")
    print(title)
    try:
        verdicts = [met for part in parts for met in part]
    except NetlabError as error:
        sys.exit(f"{script}: a job failed\n{error}")
    except KeyboardInterrupt:
        return 130
    return 0 if all(verdicts) else 1


def main() -> int:
    arguments = parse_arguments()
    parts = {
        "speed": measure_speed(chosen_shapes(arguments), arguments.modes, arguments.iters),
        "formats": measure_formats(arguments.iters),
        "priority": measure_priority(),
        "memory": measure_memory(arguments.sizes or ["64M", "3G"]),
        "idle": measure_idle(),
    }
    return run_parts(TITLE, [parts[name] for name in arguments.only])


if __name__ == "__main__":
    sys.exit(main())
