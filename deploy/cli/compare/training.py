"""One run of gradsum-bert train on a cluster, and what it measured."""

import json
import math
import os
import re
import shlex
import shutil
import statistics
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from . import Failure, mpi, say
from .cluster import Cluster, Shape
from .methods import Method

Record = dict[str, Any]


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
        words = [f"--{name}={value}" for name, value in given.items()]
        return ["gradsum-bert", "train", *words, "--overwrite", *self.options]


def first_cause(log: str) -> str:
    """Our programs' first error, or else the first line that says anything."""
    lines = [line for line in log.splitlines() if re.search(r"\w", line)]
    for line in lines:
        if found := re.search(r"gradsum[\w -]*: (?:error: )?(?!warning)(.+)", line):
            return found[1]
    return lines[0] if lines else "it failed without a message"


def execute(words: list[str], variables: dict[str, str], log: Path, timeout: float) -> str:
    """Returns the output. The launchers end their nodes when they get SIGTERM."""
    with log.open("w") as stream:
        process = subprocess.Popen(
            words,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
        )
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise Failure(f"it took over {timeout:g} s (--timeout); see {log}") from None
    finally:
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()
    output = log.read_text(errors="replace")
    if status != 0:
        raise Failure(f"{first_cause(output)} (see {log})")
    return output


@dataclass
class Runner:
    cluster: Cluster
    training: Training
    logs: Path
    timeout: float
    mpi_tuning: str = "ring"

    @property
    def output(self) -> str:
        return f"{self.cluster.scratch}/model"

    def launcher(self, method: Method, shape: Shape) -> tuple[list[str], dict[str, str]]:
        if method.comm != "mpi":
            return self.cluster.gradsum_run(shape.workers, shape.servers, shape.procs), {}
        if not shutil.which("mpirun"):
            raise Failure("mpirun is not on PATH; install Open MPI on every worker and here")
        return self.cluster.mpirun(shape, self.mpi_tuning)

    def run(self, method: Method, shape: Shape) -> Record:
        words, variables = self.launcher(method, shape)
        words += self.training.words(method, self.output)
        variables |= self.cluster.variables
        tuning = self.mpi_tuning.split() if method.comm == "mpi" else []
        log = self.logs / (
            "-".join([*str(shape).split(), method.comm, method.wire, *tuning]) + ".log"
        )
        output = execute(words, variables, log, self.timeout)
        device = re.search(r"million parameters, on (.*)", output)
        return {
            **asdict(method),
            **asdict(shape),
            "device": device[1] if device else self.training.device,
            **self.read_metrics(),
            "command": shlex.join(words),
            "variables": variables,
        }

    def tune_mpi(self, method: Method, shape: Shape) -> Record:
        """Returns the fastest tuning's run, and keeps that tuning for later runs. Only the
        first must work."""
        runs: dict[str, Record] = {}
        for self.mpi_tuning in mpi.TUNINGS:
            try:
                runs[self.mpi_tuning] = self.run(method, shape)
            except Failure as failure:
                if not runs:
                    raise
                say(f"Open MPI fails with {self.mpi_tuning}: {failure}")
        seconds = {tuning: run["step_s"] for tuning, run in runs.items()}
        self.mpi_tuning = min(seconds, key=seconds.__getitem__)
        return runs[self.mpi_tuning] | {"tunings_step_s": seconds}

    def read_metrics(self) -> Record:
        text = self.cluster.shell(self.cluster.workers[0], f"cat {self.output}/metrics.jsonl")
        steps = [json.loads(line) for line in text.splitlines() if line.startswith(b"{")]
        if len(steps) < self.training.warmup + self.training.steps:
            raise Failure(f"it was stopped after {len(steps)} steps")
        seconds = [self.training.global_batch / step["sequences_per_s"] for step in steps]
        timed = slice(self.training.warmup, None)
        median = statistics.median(seconds[timed])
        return {
            "step_s": median,
            "sequences_per_s": self.training.global_batch / median,
            "wait_share": statistics.median(step["wait_share"] for step in steps[timed]),
            "timed_steps_s": seconds[timed],
            "losses": [step["loss"] for step in steps],
        }

    def count_parameters(self) -> int:
        """Of the latest run's model, from the header of its safetensors file."""
        line = f"head -c 1048576 {self.output}/model.safetensors"
        start = self.cluster.shell(self.cluster.workers[0], line)
        header = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
        return sum(math.prod(each["shape"]) for each in header.values() if "shape" in each)
