#!/usr/bin/env python3
"""Times one PyTorch script under Gloo and under gradsum, with 4 workers on netlab's emulated links.
It prints Markdown, and exits 1 if it misses a target.

allreduce   64 MiB of fp32, at 400 Mbit/s
bert        a DDP step of BERT-mini (45 MB of gradients) on the CPU, at 200 Mbit/s

It needs root, a Python with torch and transformers, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import median_of, print_head, print_row, verdict
from rigs.lab import Lab, NetlabError, finish, why_unavailable
from rigs.programs import put_on_path

WORKERS = 4
RATES = {"allreduce": "400mbit", "bert": "200mbit"}
# The least speed-up over Gloo, by task and spare servers.
TARGETS = {
    ("allreduce", 4): 1.42,
    ("allreduce", 0): 1 / 1.03,
    ("bert", 4): 1.3,
    ("bert", 0): 1 / 1.03,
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


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--iters", type=int, default=5, help="timed iterations (default 5)")
    arguments = parser.parse_args()
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if reason := why_unavailable():
        sys.exit(f"pytorch_links.py: {reason}")
    print("Emulated links on one machine; median times.")
    print_head("Task", "Workers + spare", "Link", "Gloo", "gradsum", "Speed-up", "Target")
    try:
        verdicts = [compare(task, arguments.iters) for task in arguments.only]
    except NetlabError as error:
        sys.exit(f"pytorch_links.py: a job failed\n{error}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
