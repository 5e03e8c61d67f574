#!/usr/bin/env python3
"""Times the real trainer at 4+4 on netlab's emulated links of 400 Mbit/s: the plain loop, and
--overlap in FIFO and in priority order. It prints Markdown, and exits 1 unless priority is fastest.

The model has 12 layers of width 256 and a small vocabulary, so its layers outweigh its embeddings.
Choose --global-batch so that computing takes about as long as the link does.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import print_head, print_row, run_parts
from bert.driver import column, made_up_text, prepare
from rigs.lab import Lab

WORKERS = SERVERS = 4
WARM_UP = 2
MODEL = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
LOOPS = {
    "Plain": [],
    "Overlap, FIFO": ["--overlap", "--order", "fifo"],
    "Overlap, priority": ["--overlap"],
}


def time_steps(lab: Lab, folder: Path, batch: int, steps: int, options: list[str]) -> list[float]:
    """The last step is left out: with --overlap it also waits for its own sums."""
    words = ["gradsum-bert", "train", "--data", folder / "corpus", "--output", folder / "model"]
    words += ["--model-config", folder, "--overwrite", "--device", "cpu", "--clip-norm", 0]
    words += ["--seq-len", 64, "--global-batch", batch, "--steps", WARM_UP + steps + 1, *options]
    lab.start_job([str(word) for word in words], WORKERS, SERVERS).finish(timeout=60 + 30 * steps)
    return [batch / rate for rate in column(folder / "model", "sequences_per_s")[WARM_UP:-1]]


def measure(batch: int, steps: int, rounds: int) -> Iterator[bool]:
    seconds: dict[str, list[float]] = {name: [] for name in LOOPS}
    with tempfile.TemporaryDirectory() as scratch, Lab(WORKERS + SERVERS + 1, "400mbit") as lab:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(MODEL))
        (folder / "text.txt").write_text(made_up_text(seed=1, documents=2000))
        prepare(folder / "text.txt", folder / "corpus", "--vocab-size", 200)
        for name in [*LOOPS] * rounds:
            seconds[name] += time_steps(lab, folder, batch, steps, LOOPS[name])
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print_head("Loop", "Step", "Speed-up")
    for name, median in medians.items():
        print_row(name, f"{median:.3f} s", f"{medians['Plain'] / median:.2f}×")
    yield medians["Overlap, priority"] == min(medians.values())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--global-batch", type=int, default=16, help="(default 16)")
    parser.add_argument("--steps", type=int, default=6, help="timed in each round (default 6)")
    parser.add_argument("--rounds", type=int, default=2, help="(default 2)")
    arguments = parser.parse_args()
    part = measure(arguments.global_batch, arguments.steps, arguments.rounds)
    return run_parts("Emulated links on one machine; median times.", [part])


if __name__ == "__main__":
    sys.exit(main())
