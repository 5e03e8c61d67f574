#!/usr/bin/env python3
"""Times a training step of the Keras example's BERT under TensorFlow, on the CPU. It prints
Markdown, and exits 1 if it misses a target.

links   BERT-mini (45 MB of gradients) on 4 workers and netlab's emulated links of 200 Mbit/s, under
        MultiWorkerMirroredStrategy's ring and under gradsum
cost    BERT-base on one rank, with DistributedOptimizer and without

It needs the Python of `tests/rigs/python-env tensorflow`, a build in $GRADSUM_BUILD or build/, and
for the links root.
"""

import argparse
import json
import signal
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import median_of, print_head, print_row, verdict
from rigs.lab import Lab, NetlabError, finish, why_unavailable
from rigs.programs import put_on_path

WORKERS, RATE = 4, "200mbit"
TARGETS = {4: 1.35, 0: 1.0}  # the least speed-up over the ring, by spare servers
MOST_COST = 0.03
RANK = [sys.executable, str(Path(__file__).with_name("tensorflow_rank.py"))]
THREADS = {"TF_NUM_INTRAOP_THREADS": 1, "TF_NUM_INTEROP_THREADS": 4}


def time_ring(lab: Lab, iterations: int) -> float:
    cluster = {"worker": [f"{lab.address(i)}:2222" for i in range(WORKERS)]}
    nodes = []
    for i in range(WORKERS):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})
        variables = THREADS | {"TF_CONFIG": config, "no_proxy": "*", "grpc_proxy": ""}
        nodes.append(lab.start(f"rank {i}", i, [*RANK, "ring", str(iterations)], variables))
    finish(nodes, timeout=300 + 30 * iterations)
    return median_of(nodes[0])


def time_gradsum(lab: Lab, servers: int, iterations: int) -> float:
    job = lab.start_job([*RANK, "gradsum", str(iterations)], WORKERS, servers, variables=THREADS)
    job.finish(timeout=300 + 30 * iterations)
    return median_of(job.workers[0])


def compare_on_links(iterations: int) -> bool:
    print("Emulated links on one machine; median times.")
    print_head("Workers + spare", "Link", "TensorFlow's ring", "gradsum", "Speed-up", "Target")
    all_met = True
    with Lab(2 * WORKERS + 1, RATE) as lab:
        ring = time_ring(lab, iterations)
        for servers, target in TARGETS.items():
            ours = time_gradsum(lab, servers, iterations)
            all_met &= (met := ring / ours >= target)
            cells = f"{ring:.3f} s", f"{ours:.3f} s", f"{ring / ours:.2f}×"
            print_row(f"{WORKERS}+{servers}", RATE, *cells, f"{target:.2f}×: {verdict(met)}")
    return all_met


def measure_cost(iterations: int) -> bool:
    output = subprocess.check_output(
        [*RANK, "cost", str(iterations)], timeout=300 + 60 * iterations
    )
    times = json.loads(output)
    print_head("Plain step", "With gradsum", "Cost", "Its nodes alone", "Target")
    met: bool = times["cost"] < MOST_COST
    cells = f"{times['plain_s']:.3f} s", f"{times['wrapped_s']:.3f} s", f"{times['cost']:.1%}"
    print_row(*cells, f"{1000 * times['nodes_s']:.1f} ms", f"{MOST_COST:.0%}: {verdict(met)}")
    return met


def main() -> int:
    tasks = {"links": compare_on_links, "cost": measure_cost}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(tasks), default=list(tasks))
    parser.add_argument("--iters", type=int, default=11, help="timed steps (default 11)")
    arguments = parser.parse_args()
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if "links" in arguments.only and (reason := why_unavailable()):
        sys.exit(f"tensorflow_links.py: {reason}")
    try:
        verdicts = [tasks[task](arguments.iters) for task in arguments.only]
    except NetlabError as error:
        sys.exit(f"tensorflow_links.py: a job failed\n{error}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
