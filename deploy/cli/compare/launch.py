"""Runs a program over one method on a cluster, and reads its log."""

import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from . import Failure, Record, mpi, say
from .cluster import Cluster, Shape
from .methods import Method

MOST_WARNINGS = 3


def last_words(cause: str, lines: list[str]) -> str:
    """Of the ssh or srun that could not start a node."""
    label, is_so, _ = cause.partition("could not be started")
    said = [line.removeprefix(label) for line in lines if is_so and line.startswith(label)]
    return f" It said: {said[-1].strip()}" if said else ""


def first_cause(log: str) -> str:
    """The doctor's first problem, our programs' error, or else the first line that says anything.
    A warning looks like an error, but every node repeats the job's verdict, after any warnings."""
    lines = [line for line in log.splitlines() if re.search(r"\w", line)]
    if problem := re.search(r"\bPROBLEM +\S+: (.+)", log):
        return problem[1]
    said = Counter(re.findall(r"gradsum[\w -]*: (?:error: )?(?!warning)(.+)", log))
    if not said:
        return lines[0] if lines else "it failed without a message"
    most = max(said.values())
    cause: str = [each for each, count in said.items() if count == most][-1 if most > 1 else 0]
    return cause + last_words(cause, lines)


def warnings_in(log: str) -> list[str]:
    """The library's lines, of which a job that goes well has none unless more were asked for."""
    return [*dict.fromkeys(re.findall(r"\bgradsum: (.+)", log))]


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
class Launcher:
    cluster: Cluster
    logs: Path
    timeout: float
    mpi_tuning: str = "ring"

    def start(self, method: Method, shape: Shape) -> tuple[list[str], dict[str, str]]:
        if method.comm != "mpi":
            return self.cluster.gradsum_run(shape.workers, shape.servers, shape.procs), {}
        if not shutil.which("mpirun"):
            raise Failure("mpirun is not on PATH; install Open MPI on every worker and here")
        return self.cluster.mpirun(shape, self.mpi_tuning)

    def run(
        self, method: Method, shape: Shape, program: list[str], label: str = ""
    ) -> tuple[Record, str]:
        """What any run records, and its output."""
        words, variables = self.start(method, shape)
        words += program
        variables |= self.cluster.variables | method.variables()
        tuning = self.mpi_tuning.split() if method.comm == "mpi" else []
        name = [*label.split(), *str(shape).split(), *method.words(), *tuning]
        output = execute(words, variables, self.logs / ("-".join(name) + ".log"), self.timeout)
        is_verbose = "BYTEPS_LOG_LEVEL" in os.environ or "PS_VERBOSE" in os.environ
        return {
            **asdict(method),
            **asdict(shape),
            "command": shlex.join(words),
            "variables": variables,
            "warnings": [] if is_verbose else warnings_in(output)[:MOST_WARNINGS],
        }, output

    def tune_mpi(self, run: Callable[[], Record], key: str) -> Record:
        """Returns the run whose seconds under `key` are least, and keeps its tuning for later
        runs. Only the first must work."""
        runs: dict[str, Record] = {}
        for self.mpi_tuning in mpi.TUNINGS:
            try:
                runs[self.mpi_tuning] = run()
            except Failure as failure:
                if not runs:
                    raise
                say(f"Open MPI fails with {self.mpi_tuning}: {failure}")
        seconds = {tuning: each[key] for tuning, each in runs.items()}
        self.mpi_tuning = min(seconds, key=seconds.__getitem__)
        return runs[self.mpi_tuning] | {f"tunings_{key}": seconds}
