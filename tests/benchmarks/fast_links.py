#!/usr/bin/env python3
"""Measures all but the wire, for 32+32 machines that have 8 GPUs and 8 NICs of 400 Gbit/s each. It
exits 1 if it misses a target.

lane_gb_per_s             what one core's lane drives through the verbs transport, into GPU staging
copying_lane_gb_per_s     the same for a host tensor, whose results the core must copy
server_gb_per_s           what one core's engine sums, with the same transport
server_share_of_kernel    that rate over the bare sum kernel's
simulated_share_of_bound  an allreduce in the simulator, where threads have those measured rates

The NIC is a double that moves no payload, and the sizes are those that the scheduler chooses. A
machine's NICs do not depend on each other, so the simulator runs one of the eight. It leaves out
the GPUs, and any limit of the hosts' memory. It needs a build in $GRADSUM_BUILD or build/.
"""

import argparse
import collections
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import SIZE, bytes_of, print_head, print_row, verdict
from rigs.programs import put_on_path

MACHINES, RANKS, GIGABITS = 32, 8, 400
POLLING_NS = 200  # over RDMA a busy thread does not sleep
TARGETS = {"lane_gb_per_s": 50, "server_share_of_kernel": 0.8, "simulated_share_of_bound": 0.95}


def output_of(*words: object) -> str:
    return subprocess.check_output(list(map(str, words)), text=True, timeout=900)


def run_part(part: str) -> dict[str, float]:
    """The median of each thing that it prints."""
    values = collections.defaultdict(list)
    for name, value in map(str.split, output_of("fast-links", part).splitlines()):
        values[name].append(float(value))
    return {name: statistics.median(each) for name, each in values.items()}


def measure(tensor_bytes: int) -> dict[str, float]:
    sizes, lane, engine = map(run_part, ("sizes", "lane", "engine"))
    options = sizes | {
        "machines": MACHINES,
        "bytes": tensor_bytes / RANKS,
        "gigabits": GIGABITS,
        "wake-ns": POLLING_NS,
        "chunk-ns": 1e9 * lane["chunk"] / lane["rate"],
        "sum-rate": engine["rate"],
    }
    simulated = output_of("simulator", *(f"--{name}={x:.0f}" for name, x in options.items()))
    [percent] = re.findall(r"([\d.]+)% of the bound", simulated)
    return {
        "lane_gb_per_s": lane["rate"] / 1e9,
        "copying_lane_gb_per_s": run_part("copying-lane")["rate"] / 1e9,
        "server_gb_per_s": engine["rate"] / 1e9,
        "server_share_of_kernel": engine["rate"] / engine["kernel"],
        "simulated_share_of_bound": float(percent) / 100,
        "ns_per_chunk": options["chunk-ns"],
        "chunk_kib": lane["chunk"] / 2**10,
        "window_mib_per_nic": sizes["window"] / 2**20,
        "lanes_per_nic": sizes["lanes"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    parser.add_argument("--size", type=SIZE, default="1280M", help="(default 1280M, as BERT-large)")
    given = parser.parse_args()
    put_on_path()
    figures = measure(bytes_of(given.size))
    met = {name: figures[name] >= least for name, least in TARGETS.items()}
    if given.json:
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}))
    else:
        print_head("Figure", "Value", "Target")
        for name, value in figures.items():
            target = f"{TARGETS[name]}: {verdict(met[name])}" if name in met else ""
            print_row(name, f"{value:.3f}", target)
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
