"""One run of gradsum-bert train on a cluster, and what it measured."""

import itertools
import json
import math
import re
import statistics
from dataclasses import dataclass

from . import Failure, Record
from .cluster import Shape
from .launch import Launcher
from .methods import Method

HELD_OUT_POINTS = 10


@dataclass
class Training:
    """What every run has in common."""

    data: str
    model: str
    seq_len: int
    global_batch: int
    warmup: int
    steps: int
    seed: int
    device: str
    options: list[str]
    held_out: str | None = None

    def words(self, method: Method, output: str) -> list[str]:
        given = {
            "data": self.data,
            "model": self.model,
            "seq-len": self.seq_len,
            "global-batch": self.global_batch,
            "steps": self.warmup + self.steps,
            "seed": self.seed,
            "device": self.device,
            "comm": method.comm,
            "wire": method.wire,
            "checkpoint-every": 0,
            "output": output,
        }
        if method.sync_every:
            given["sync-every"] = method.sync_every
        if self.held_out:
            given["held-out"] = self.held_out
            given["held-out-every"] = math.ceil((self.warmup + self.steps) / HELD_OUT_POINTS)
        words = [f"--{name}={value}" for name, value in given.items()]
        return ["gradsum-bert", "train", *words, "--overwrite", *self.options]


@dataclass
class Trainer:
    launcher: Launcher
    training: Training

    @property
    def output(self) -> str:
        return f"{self.launcher.cluster.scratch}/model"

    def ask_first_worker(self, line: str) -> bytes:
        cluster = self.launcher.cluster
        return cluster.shell(cluster.workers[0], line)

    def run(self, method: Method, shape: Shape) -> Record:
        run, output = self.launcher.run(method, shape, self.training.words(method, self.output))
        device = re.search(r"million parameters, on (.*)", output)
        try:
            metrics = self.read_metrics(method)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise Failure(f"its metrics.jsonl lacks a loss or a rate: {error!r}") from None
        return run | {"device": device[1] if device else self.training.device} | metrics

    def read_metrics(self, method: Method) -> Record:
        text = self.ask_first_worker(f"cat {self.output}/metrics.jsonl")
        steps = [json.loads(line) for line in text.splitlines() if line.startswith(b"{")]
        if len(steps) < self.training.warmup + self.training.steps:
            raise Failure(f"it was stopped after {len(steps)} steps")
        seconds = [self.training.global_batch / step["sequences_per_s"] for step in steps]
        timed = slice(self.training.warmup, None)
        # Where ranks step alone, only some steps wait for a sum.
        typical = statistics.fmean if method.steps_alone else statistics.median
        step_s = typical(seconds[timed])
        return {
            "step_s": step_s,
            "sequences_per_s": self.training.global_batch / step_s,
            "wait_share": typical(step["wait_share"] for step in steps[timed]),
            "timed_steps_s": seconds[timed],
            "losses": [float(step["loss"]) for step in steps],
            "held_out": [
                {"step": step["step"], "s": elapsed, "mlm_loss": float(step["held_out_mlm_loss"])}
                for step, elapsed in zip(steps, itertools.accumulate(seconds), strict=True)
                if "held_out_mlm_loss" in step
            ],
        }

    def count_parameters(self) -> int:
        """Of the latest run's model, from the header of its safetensors file."""
        start = self.ask_first_worker(f"head -c 1048576 {self.output}/model.safetensors")
        header = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
        return sum(math.prod(each["shape"]) for each in header.values() if "shape" in each)
