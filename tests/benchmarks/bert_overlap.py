#!/usr/bin/env python3
"""Times the real trainer at 4+4 on netlab's emulated links of 400 Mbit/s: the plain loop, and
--overlap in FIFO and in priority order. It prints Markdown, and exits 1 unless priority is fastest.

The model has 12 layers of width 256 and a small vocabulary, so its layers outweigh its embeddings.
Choose --global-batch so that computing takes about as long as the link does.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import print_head, print_row
from bert.driver import column, made_up_text, prepare
from rigs.lab import Lab, NetlabError, why_unavailable
from rigs.programs import put_on_path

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


def measure(folder: Path, batch: int, steps: int, rounds: int) -> dict[str, float]:
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "text.txt").write_text(made_up_text(seed=1, documents=2000))
    prepare(folder / "text.txt", folder / "corpus", "--vocab-size", 200)
    seconds: dict[str, list[float]] = {name: [] for name in LOOPS}
    with Lab(WORKERS + SERVERS + 1, "400mbit") as lab:
        for _ in range(rounds):
            for name, options in LOOPS.items():
                seconds[name] += time_steps(lab, folder, batch, steps, options)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--global-batch", type=int, default=32, help="(default 32)")
    parser.add_argument("--steps", type=int, default=6, help="timed in each round (default 6)")
    parser.add_argument("--rounds", type=int, default=2, help="(default 2)")
    arguments = parser.parse_args()
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if reason := why_unavailable():
        sys.exit(f"bert_overlap.py: {reason}")
    try:
        with tempfile.TemporaryDirectory() as folder:
            steps = measure(Path(folder), arguments.global_batch, arguments.steps, arguments.rounds)
    except NetlabError as error:
        sys.exit(f"bert_overlap.py: a job failed\n{error}")
    print("Emulated links on one machine; median times.")
    print_head("Loop", "Step", "Speed-up")
    for name, seconds in steps.items():
        print_row(name, f"{seconds:.3f} s", f"{steps['Plain'] / seconds:.2f}×")
    return 0 if steps["Overlap, priority"] == min(steps.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
