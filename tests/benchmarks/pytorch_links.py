#!/usr/bin/env python3
"""Times one PyTorch script under Gloo and under gradsum, with 4 workers on netlab's emulated links.
It prints Markdown, and exits 1 if it misses a target.

allreduce   64 MiB of fp32, at 400 Mbit/s
group       the same in a second process group, as a share of the bound
bert        a DDP step of BERT-mini (45 MB of gradients) on the CPU, at 200 Mbit/s
fsdp        an FSDP2 step of 12 linear layers (12 MiB of weights) on the CPU, at 200 Mbit/s

It needs root, a Python with torch and transformers, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import Shape, median_of, print_head, print_row, verdict
from rigs.lab import Lab, NetlabError, finish, why_unavailable
from rigs.programs import put_on_path

WORKERS = 4
RATES = {"allreduce": "400mbit", "bert": "200mbit", "fsdp": "200mbit"}
TASKS = [*RATES, "group"]
# The least speed-up over Gloo, by task and spare servers.
TARGETS = {
    ("allreduce", 4): 1.42,
    ("allreduce", 0): 1 / 1.03,
    ("bert", 4): 1.3,
    ("bert", 0): 1 / 1.03,
    ("fsdp", 4): 1.03,
    ("fsdp", 0): 1,
}


def time_task(lab: Lab, backend: str, task: str, servers: int, iterations: int) -> float:
    """The ranks get torchrun's variables, so rank 0 hosts the scheduler."""
    script = Path(__file__).with_name("pytorch_rank.py")
    words = [sys.executable, str(script), backend, task, str(iterations)]
    common = {
        "WORLD_SIZE": WORKERS,
        "MASTER_ADDR": lab.address(0),
        "MASTER_PORT": 29500,
        "OMP_NUM_THREADS": 1,
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    if servers:
        common |= {"DMLC_NUM_WORKER": WORKERS, "DMLC_NUM_SERVER": servers}
        common |= {"DMLC_PS_ROOT_URI": lab.address(0), "DMLC_PS_ROOT_PORT": 9000}
    nodes = [lab.start(f"rank {i}", i, words, common | {"RANK": i}) for i in range(WORKERS)]
    for host in range(WORKERS, WORKERS + servers):
        nodes.append(lab.start(f"the server on host{host}", host, ["gradsum-server"], common))
    finish(nodes, timeout=300 + 30 * iterations)
    return median_of(nodes[0])


def compare(task: str, iterations: int) -> bool:
    all_met = True
    with Lab(2 * WORKERS, RATES[task]) as lab:
        gloo = time_task(lab, "gloo", task, 0, iterations)
        for servers in WORKERS, 0:
            ours, target = (
                time_task(lab, "gradsum", task, servers, iterations),
                TARGETS[task, servers],
            )
            met = gloo / ours >= target
            cells = f"{gloo:.3f} s", f"{ours:.3f} s", f"{gloo / ours:.2f}×"
            print_row(
                task, f"{WORKERS}+{servers}", RATES[task], *cells, f"{target:.2f}×: {verdict(met)}"
            )
            all_met &= met
    return all_met


def time_second_group(iterations: int) -> bool:
    shape = Shape(WORKERS, WORKERS, rate=RATES["allreduce"], size="64M")
    with shape.lab() as lab:
        seconds = time_task(lab, "gradsum", "group", shape.servers, iterations)
    share = shape.bound / seconds
    met = share >= shape.target
    print_head("Task", "Workers + spare", "Link", "Bound", "gradsum", "Of the bound", "Target")
    cells = f"{shape.bound:.3f} s", f"{seconds:.3f} s", f"{share:.1%}"
    print_row("group", shape, shape.rate, *cells, f"{shape.target:.0%}: {verdict(met)}")
    return met


def run(tasks: list[str], iterations: int) -> bool:
    compared = [task for task in tasks if task in RATES]
    if compared:
        print_head("Task", "Workers + spare", "Link", "Gloo", "gradsum", "Speed-up", "Target")
    verdicts = [compare(task, iterations) for task in compared]
    if "group" in tasks:
        verdicts.append(time_second_group(iterations))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--iters", type=int, default=5, help="timed iterations (default 5)")
    arguments = parser.parse_args()
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if reason := why_unavailable():
        sys.exit(f"pytorch_links.py: {reason}")
    print("Emulated links on one machine; median times.")
    try:
        return 0 if run(arguments.only, arguments.iters) else 1
    except NetlabError as error:
        sys.exit(f"pytorch_links.py: a job failed\n{error}")


if __name__ == "__main__":
    sys.exit(main())
