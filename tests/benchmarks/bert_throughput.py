#!/usr/bin/env python3
"""Times BERT's training step on one device, beside PyTorch on the same batches.

A step is the forward and backward pass with dropout, clipping and AdamW, until its loss is on the
host. "full" batches have sequences of the whole length. In "ragged" ones lengths are uniform from a
quarter of it, and both sides pack them. On a GPU this fails below 1.1 times eager PyTorch.

model-throughput is taken from PATH, or else from the build in GRADSUM_BUILD or build/.
"""

import argparse
import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.bert_pytorch import Step, train
from model.cases import Batch, Shape, random_batch, write_case
from rigs.programs import BUILD

TARGET = 1.1
WARM_UP = 5
SIZES = {"tiny": (2, 128), "mini": (4, 256), "base": (12, 768), "large": (24, 1024)}


def make_batches(options: argparse.Namespace, length: int, layout: str) -> list[Batch]:
    draw = random.Random(0)
    shortest = length if layout == "full" else length // 4
    count = max(options.tokens // length, 1)
    return [
        random_batch(
            [length] + [draw.randint(shortest, length) for _ in range(count - 1)],
            options.vocab_size,
            seed,
        )
        for seed in range(WARM_UP + options.steps)
    ]


def run_ours(shape: Shape, batches: list[Batch], device: str) -> tuple[str, list[Step], float]:
    """The back end's name, its steps, and their median model FLOP/s."""
    program = shutil.which("model-throughput") or str(BUILD / "tests/model/model-throughput")
    with tempfile.TemporaryDirectory() as folder:
        write_case(Path(folder, "case"), shape, batches)
        command = [program, "--case", f"{folder}/case", "--device", device]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=3600).stdout
    header, *lines = map(json.loads, output.splitlines())
    flops = statistics.median(line["flops"] / line["seconds"] for line in lines[WARM_UP:])
    return header["backend"], [Step(line["seconds"], line["loss"]) for line in lines], flops


def measure(options: argparse.Namespace, size: str, length: int, layout: str) -> dict[str, Any]:
    layers, hidden = SIZES[size]
    shape = Shape(options.vocab_size, hidden, layers, hidden // 64, 4 * hidden)
    batches = make_batches(options, length, layout)
    sequences = len(batches[0].tokens)
    backend, ours, flops = run_ours(shape, batches, options.device)
    runs = {"gradsum": ours, "eager": train(shape, batches, options.device, compiled=False)}
    if options.compile:
        runs["compiled"] = train(shape, batches, options.device, compiled=True)
    torch.cuda.empty_cache()

    row = {"model": size, "length": length, "layout": layout, "batch": sequences}
    row |= {"backend": backend, "pytorch": torch.__version__, "model_flops_per_s": flops}
    for name, steps in runs.items():
        row[name] = sequences / statistics.median(step.seconds for step in steps[WARM_UP:])
        row[f"{name}_loss"] = steps[-1].loss
    return row


def describe(row: dict[str, Any]) -> str:
    line = "{model:5} {batch:4} x {length:3} {layout:6}: {gradsum:7.1f} sequences/s".format(**row)
    line += f" ({row['model_flops_per_s'] / 1e12:.3g} model TFLOP/s)"
    for name in ("eager", "compiled"):
        if name in row:
            line += f"; {row['gradsum'] / row[name]:.2f} x {name} ({row[name]:.1f})"
    return line


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=["base", "large"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 512])
    layouts = ["full", "ragged"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--tokens", type=int, default=16384, help="in a full batch")
    parser.add_argument("--vocab-size", type=int, default=30522)
    parser.add_argument("--steps", type=int, default=15, help=f"timed, after {WARM_UP} more")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile'd layers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    return parser.parse_args()


def main() -> None:
    options = parse()
    rows: list[dict[str, Any]] = []
    for case in itertools.product(options.models, options.lengths, options.layouts):
        rows.append(measure(options, *case))
        if len(rows) == 1:
            print(f"{rows[0]['backend']}, beside PyTorch {torch.__version__}")
        print(describe(rows[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
    # The first weights differ, but a side that skipped work would not learn like the other.
    if not all(abs(row["gradsum_loss"] / row["eager_loss"] - 1) < 0.1 for row in rows):
        sys.exit("gradsum and PyTorch ended with losses more than 10% apart")
    if options.device == "cuda" and any(row["gradsum"] < TARGET * row["eager"] for row in rows):
        sys.exit(f"the target of {TARGET} times eager PyTorch is not met")


if __name__ == "__main__":
    main()
