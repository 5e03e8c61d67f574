#!/usr/bin/env python3
"""Times BERT's training step on one device, beside PyTorch on the same batches.

A step is the forward and backward pass with dropout, clipping and AdamW, until its loss is on the
host. "full" batches have sequences of the whole length. In "ragged" ones lengths are uniform from a
quarter of it, and both sides pack them.

On a GPU this fails below 1.1 times eager PyTorch, and with --compile if BERT-large is below 1.15
times torch.compile. Both are judged with gradsum-bert's defaults.

On the CPU both sides get the same one core and take turns step by step, and PyTorch gets whichever
operations a trial finds fastest. There it fails below 1.3 times for tiny and mini, and below 1 for
the larger models.

model-throughput is taken from PATH, or else from the build in GRADSUM_BUILD or build/.
"""

import argparse
import ctypes
import dataclasses
import itertools
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch reads this once, and then uses huge pages
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.bert_pytorch import TUNED, USUAL, Step, Tuning, train
from model.cases import Batch, Shape, random_batch, write_case
from rigs.programs import BUILD


class Plan(NamedTuple):
    tokens: int
    steps: int
    target: float


SIZES = {"tiny": (2, 128), "mini": (4, 256), "base": (12, 768), "large": (24, 1024)}
PLANS = {
    "cuda": dict.fromkeys(SIZES, Plan(16384, 15, 1.1)),
    "cpu": {
        "tiny": Plan(1024, 21, 1.3),
        "mini": Plan(1024, 21, 1.3),
        "base": Plan(512, 3, 1.0),
        "large": Plan(512, 3, 1.0),
    },
}
DEFAULTS = {
    "cuda": {"models": ["base", "large"], "lengths": [128, 512]},
    "cpu": {"models": ["tiny", "mini", "base"], "lengths": [128]},
}
LARGE_OVER_COMPILED = 1.15
VARIANTS = {"graphs": ["--cuda-graphs"], "graphs_and_fused_gelu": ["--cuda-graphs", "--fused-gelu"]}
WARM_UP = {"cuda": 5, "cpu": 2}
MOST_TRIAL_STEPS = 7
DEADLINE = ["timeout", "3600"]


def make_batches(shape: Shape, tokens: int, length: int, layout: str, steps: int) -> list[Batch]:
    draw = random.Random(0)
    shortest = length if layout == "full" else length // 4
    count = max(tokens // length, 1)
    return [
        random_batch(
            [length] + [draw.randint(shortest, length) for _ in range(count - 1)],
            shape.vocab_size,
            seed,
        )
        for seed in range(steps)
    ]


def take_one_core() -> None:
    """For this process and its children. Also stops glibc from giving freed tensors back to the
    system, which would cost PyTorch a page fault for every page of every step."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def in_turns(runs: list[Iterator[Step]]) -> list[list[Step]]:
    """One step of each run, then the next of each, so that drift in speed hits all alike."""
    return [list(steps) for steps in zip(*zip(*runs, strict=True), strict=True)]


def speed_ratio(steps: list[Step], others: list[Step]) -> float:
    return statistics.median(b.seconds / a.seconds for a, b in zip(steps, others, strict=True))


def trial_shape(shape: Shape) -> Shape:
    """A small model itself. For a large one, a single layer with a head in proportion."""
    if shape.num_hidden_layers <= 4:
        return shape
    words = max(shape.vocab_size // shape.num_hidden_layers, 2)
    return dataclasses.replace(shape, num_hidden_layers=1, vocab_size=words)


def tune(shape: Shape, batches: list[Batch]) -> Tuning:
    """Gives up a departure only if that is clearly faster, so that noise does not flatter us."""
    best, warm_up = TUNED, WARM_UP["cpu"]
    for field in dataclasses.fields(Tuning):
        changed = dataclasses.replace(best, **{field.name: False})
        old, new = in_turns([train(shape, batches, "cpu", tuning) for tuning in (best, changed)])
        best = changed if speed_ratio(new[warm_up:], old[warm_up:]) > 1.02 else best
    return best


def read_report(process: Popen[bytes]) -> Any:
    assert process.stdout
    line = process.stdout.readline()
    return json.loads(line or sys.exit(f"model-throughput ended with status {process.wait()}"))


class Ours:
    """model-throughput, a step at a time."""

    def __init__(self, shape: Shape, batches: list[Batch], device: str, *options: str) -> None:
        self.shape, self.batches = shape, batches
        self.options = ["--device", device, "--paced", *options]
        self.backend = ""
        self.flop_rates: list[float] = []

    def train(self) -> Iterator[Step]:
        program = shutil.which("model-throughput") or str(BUILD / "tests/model/model-throughput")
        with tempfile.NamedTemporaryFile() as case:
            write_case(Path(case.name), self.shape, self.batches)
            command = [program, "--case", case.name, *self.options]
            with Popen([*DEADLINE, *command], stdin=PIPE, stdout=PIPE, bufsize=0) as process:
                assert process.stdin
                self.backend = read_report(process)["backend"]
                for _ in self.batches:
                    process.stdin.write(b"\n")
                    report = read_report(process)
                    self.flop_rates.append(report["flops"] / report["seconds"])
                    yield Step(report["seconds"], report["loss"])


def train_variant(shape: Shape, batches: list[Batch], options: list[str]) -> Iterator[Step]:
    """The times are from a third round, by which a long run would have its graphs too."""
    if "--fused-gelu" in options:
        shape = dataclasses.replace(shape, hidden_act="gelu_new")
    steps = list(Ours(shape, 3 * batches, "cuda", *options).train())
    for first, third in zip(steps, steps[-len(batches) :], strict=False):
        yield Step(third.seconds, first.loss)


def measure(options: argparse.Namespace, size: str, length: int, layout: str) -> dict[str, Any]:
    device, (layers, hidden) = options.device, SIZES[size]
    shape = Shape(options.vocab_size, hidden, layers, hidden // 64, 4 * hidden)
    plan, warm_up = PLANS[device][size], WARM_UP[device]
    tokens, count = options.tokens or plan.tokens, warm_up + (options.steps or plan.steps)
    batches = make_batches(shape, tokens, length, layout, count)
    tuning = USUAL
    if device == "cpu" and not options.untuned:
        small, trials = trial_shape(shape), min(count, MOST_TRIAL_STEPS)
        tuning = tune(small, make_batches(small, tokens, length, layout, trials))

    ours = Ours(shape, batches, device)
    runs = {"gradsum": ours.train()}
    if options.variants:
        runs |= {name: train_variant(shape, batches, words) for name, words in VARIANTS.items()}
    peer_device = options.pytorch_device or device
    runs["eager"] = train(shape, batches, peer_device, tuning)
    if options.compile:
        runs["compiled"] = train(shape, batches, peer_device, USUAL, compiled=True)
    # A GPU may not hold two models at once.
    results = in_turns([*runs.values()]) if device == "cpu" else map(list, runs.values())
    timed = {name: steps[warm_up:] for name, steps in zip(runs, results, strict=True)}
    torch.cuda.empty_cache()

    sequences = len(batches[0].tokens)
    row = {"model": size, "length": length, "layout": layout, "batch": sequences}
    row |= {"backend": ours.backend, "pytorch": torch.__version__}
    row["tuning"] = [name for name, used in dataclasses.asdict(tuning).items() if used]
    row["model_flops_per_s"] = statistics.median(ours.flop_rates[warm_up:])
    for name, steps in timed.items():
        row[name] = sequences / statistics.median(step.seconds for step in steps)
        row[f"{name}_loss"] = steps[-1].loss
        row[f"{name}_ratio"] = speed_ratio(timed["gradsum"], steps)
    return row


def describe(row: dict[str, Any]) -> str:
    line = "{model:5} {batch:4} x {length:3} {layout:6}: {gradsum:7.1f} sequences/s".format(**row)
    line += f" ({row['model_flops_per_s'] / 1e12:.3g} model TFLOP/s)"
    for name in ("eager", "compiled"):
        if name in row:
            line += f"; {row[f'{name}_ratio']:.2f} x {name} ({row[name]:.1f})"
    for name in VARIANTS:
        if name in row:
            line += f"; {1 / row[f'{name}_ratio']:.2f} x as fast with {name.replace('_', ' ')}"
    return line + (f"; eager with {', '.join(row['tuning'])}" if row["tuning"] else "")


def judge(rows: list[dict[str, Any]], device: str) -> None:
    for row in rows:
        target = PLANS[device][row["model"]].target
        if row["eager_ratio"] < target:
            sys.exit(f"{row['model']} misses its target of {target} times eager PyTorch")
    ratios = [
        row["compiled_ratio"] for row in rows if row["model"] == "large" and "compiled" in row
    ]
    if ratios and device == "cuda":
        said = f"large is at least {min(ratios):.3f} times torch.compile"
        if min(ratios) < LARGE_OVER_COMPILED:
            sys.exit(f"{said}, and misses its target of {LARGE_OVER_COMPILED}")
        print(f"{said}, and meets its target of {LARGE_OVER_COMPILED}")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=SIZES)
    parser.add_argument("--lengths", nargs="+", type=int)
    layouts = ["full", "ragged"]
    parser.add_argument("--layouts", nargs="+", choices=layouts, default=layouts)
    parser.add_argument("--tokens", type=int, help="in a full batch")
    parser.add_argument("--vocab-size", type=int, default=30522)
    parser.add_argument("--steps", type=int, help="timed, after a few more")
    parser.add_argument(
        "--untuned", action="store_true", help="on the CPU, keep PyTorch's usual operations"
    )
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument(
        "--variants",
        action="store_true",
        help="on a GPU, also time --cuda-graphs, and that with --fused-gelu",
    )
    parser.add_argument("--pytorch-device", choices=["cpu"], help="to rehearse on simulated GPUs")
    parser.add_argument("--no-targets", action="store_true", help="do not fail for being slow")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    return parser.parse_args()


def main() -> None:
    options = parse()
    if options.device == "cpu":
        take_one_core()
    rows: list[dict[str, Any]] = []
    for case in itertools.product(options.models, options.lengths, options.layouts):
        rows.append(measure(options, *case))
        if len(rows) == 1:
            print(f"{rows[0]['backend']}, beside PyTorch {torch.__version__}")
        print(describe(rows[-1]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
    # The first weights differ, but a side that skipped work would not learn like the other.
    for row, name in itertools.product(rows, ["gradsum", "compiled", *VARIANTS]):
        if name in row and not abs(row[f"{name}_loss"] / row["eager_loss"] - 1) < 0.1:
            sys.exit(f"{name} and eager PyTorch ended with losses more than 10% apart")
    if not options.no_targets:
        judge(rows, options.device)


if __name__ == "__main__":
    main()
