#!/usr/bin/env python3
"""Trains BERT-mini on 4 workers while one is killed every minute and replaced, and between those
minutes undisturbed. It prints what the kills cost as Markdown, and exits 1 if it misses a target.

With --torchft, the same is done to Transformers' BERT under torchft on Gloo. Both run on the
loopback of a network namespace of their own.

It needs root, and a build in $GRADSUM_BUILD or build/.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.links import print_head, print_row, run_parts, verdict
from bert.driver import made_up_text, prepare, train_command
from bert.upheavals import ENDLESS
from rigs.lab import SECRET

WORKERS, BATCH, LENGTH, VOCABULARY = 4, 32, 128, 200
RECIPE = (*ENDLESS, "--model", "mini", "--seq-len", LENGTH, "--global-batch", BATCH)
STEPS_AROUND_A_KILL = 4
MORE_KILLS = 6
JOINED = "joined as"
ALLOWANCE, LEAST_SHARE, PATIENCE = 1, 0.95, 180
ISOLATED = ("unshare", "--net", "--uts", "sh", "-c")
PROLOGUE = 'ip link set lo up && hostname localhost && exec "$@" --isolated'


@dataclass
class Training:
    """A job that adds a line of JSON to `progress` for every `sequences` that it has trained on."""

    name: str
    daemons: list[Sequence[object]]
    worker: Sequence[object]
    variables: dict[str, object]
    progress: Path
    sequences: int
    cleanup: contextlib.ExitStack
    workers: list[subprocess.Popen[bytes]] = field(default_factory=list)
    lines: list[float] = field(default_factory=list)  # when each was seen
    steps: list[float] = field(default_factory=list)  # likewise, for the first line of each step
    last_step: int = 0
    bytes_read: int = 0

    @property
    def log(self) -> Path:
        return self.progress.parent.with_suffix(".log")

    def start(self, words: Sequence[object]) -> subprocess.Popen[bytes]:
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [str(word) for word in words],
                env=os.environ | {name: str(value) for name, value in self.variables.items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.cleanup.callback(kill, process)
        return process

    def read_progress(self) -> None:
        with contextlib.suppress(FileNotFoundError), self.progress.open("rb") as file:
            file.seek(self.bytes_read)
            for line in file.read().split(b"\n")[:-1]:
                self.bytes_read += len(line) + 1
                self.lines.append(time.monotonic())
                if (step := json.loads(line)["step"]) > self.last_step:
                    self.last_step = step
                    self.steps.append(self.lines[-1])

    def watch_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or any(w.poll() is not None for w in self.workers):
                sys.exit(f"elastic.py: {self.name} has failed\n{self.log.read_text()[-4000:]}")
            time.sleep(0.005)
            self.read_progress()

    def watch_steps(self, count: int) -> None:
        goal = len(self.steps) + count
        self.watch_until(lambda: len(self.steps) >= goal)

    def watch_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.watch_until(lambda: time.monotonic() >= end)

    def kill_and_replace(self, place: int, pace: float) -> float:
        """At a random point of a step. Returns what the next steps took beyond the usual."""
        joins = self.log.read_text().count(JOINED)
        self.watch_for(random.random() * pace)
        kill(self.workers.pop(place))
        killed_at = time.monotonic()
        self.watch_steps(STEPS_AROUND_A_KILL)
        self.workers.append(self.start(self.worker))
        seconds = self.steps[-1] - self.steps[-1 - STEPS_AROUND_A_KILL]
        while self.log.read_text().count(JOINED) == joins:
            if time.monotonic() > killed_at + PATIENCE:
                sys.exit(f"elastic.py: {self.name}'s replacement has not joined")
            self.watch_steps(1)
        return seconds - STEPS_AROUND_A_KILL * pace


@dataclass
class Tally:
    seconds: float = 0
    sequences: int = 0
    steps: int = 0

    @contextlib.contextmanager
    def minute(self, run: Training, seconds: float) -> Iterator[None]:
        """From the end of a step to the end of another."""
        run.watch_steps(1)
        start, lines, steps = run.steps[-1], len(run.lines), len(run.steps)
        yield
        run.watch_until(lambda: run.steps[-1] >= start + seconds)
        self.seconds += run.steps[-1] - start
        self.sequences += (len(run.lines) - lines) * run.sequences
        self.steps += len(run.steps) - steps


def kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def gradsum(folder: Path, cleanup: contextlib.ExitStack) -> Training:
    (folder / "text.txt").write_text(made_up_text(seed=1, documents=2000))
    prepare(folder / "text.txt", folder / "corpus", "--vocab-size", VOCABULARY)
    variables: dict[str, object] = {
        "DMLC_NUM_WORKER": WORKERS,
        "DMLC_NUM_SERVER": 0,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": 9000,
        "BYTEPS_LOCAL_SIZE": 1,
        "GRADSUM_MIN_WORKERS": 2,
        "GRADSUM_SECRET": SECRET,
    }
    worker = ["gradsum-worker", *train_command(folder / "corpus", folder / "gradsum", *RECIPE)]
    progress = folder / "gradsum/metrics.jsonl"
    return Training("gradsum", [["gradsum-scheduler"]], worker, variables, progress, BATCH, cleanup)


def torchft(folder: Path, cleanup: contextlib.ExitStack, python: Path) -> Training:
    """The lighthouse has the settings of torchft's README."""
    (folder / "torchft").mkdir()
    progress, share = folder / "torchft/progress.jsonl", BATCH // WORKERS
    lighthouse = [python.with_name("torchft_lighthouse"), "--bind", "127.0.0.1:29510"]
    settings = ("--min_replicas", 2, "--quorum_tick_ms", 100, "--join_timeout_ms", 10000)
    script = Path(__file__).with_name("elastic_torchft.py")
    threads = max(1, len(os.sched_getaffinity(0)) // WORKERS)
    variables = {"TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510", "OMP_NUM_THREADS": threads}
    worker = [python, script, progress, share, LENGTH, VOCABULARY]
    daemons: list[Sequence[object]] = [[*lighthouse, *settings]]
    return Training("torchft on Gloo", daemons, worker, variables, progress, share, cleanup)


def measure(run: Training, rounds: int, seconds: float) -> bool:
    """The oldest worker is killed, which is gradsum's rank 0. Its further kills take turns."""
    for words in run.daemons:
        run.start(words)
    run.workers = [run.start(run.worker) for _ in range(WORKERS)]
    run.watch_steps(20)
    calm, shaken, costs = Tally(), Tally(), []
    for _ in range(rounds):
        with calm.minute(run, seconds):
            pass
        pace = calm.seconds / calm.steps
        with shaken.minute(run, seconds):
            costs.append(run.kill_and_replace(0, pace))
    is_ours = run.name == "gradsum"
    for turn in range(MORE_KILLS if is_ours else 0):
        costs.append(run.kill_and_replace(turn % WORKERS, pace))
        run.watch_steps(STEPS_AROUND_A_KILL)
    rate = calm.sequences / calm.seconds
    share = shaken.sequences / shaken.seconds / rate
    is_steady = share <= 1 / LEAST_SHARE  # kills gain nothing, so other load has changed
    met = is_steady and max(costs) < ALLOWANCE + pace and share >= LEAST_SHARE
    cost = f"{statistics.median(costs):.2f} s, at most {max(costs):.2f} s, of {len(costs)}"
    targets = (verdict(met) if is_ours else "") if is_steady else "**the host was busy**"
    print_row(run.name, f"{pace:.2f} s", f"{rate:.1f}", cost, f"{share:.1%}", targets)
    return met or not is_ours


def compare(folder: Path, options: argparse.Namespace) -> Iterator[bool]:
    print_head("", "Step", "Sequences/s", "A kill's cost", "Throughput with kills", "Targets")
    with contextlib.ExitStack() as cleanup:
        yield measure(gradsum(folder, cleanup), options.rounds, options.seconds)
    if options.torchft:
        with contextlib.ExitStack() as cleanup:
            run = torchft(folder, cleanup, options.torchft.absolute())
            yield measure(run, options.rounds, options.seconds)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--torchft", type=Path, help="a Python that has torchft and Transformers")
    parser.add_argument("--rounds", type=int, default=2, help="minutes of each kind (default 2)")
    parser.add_argument("--seconds", type=float, default=60, help="between kills (default 60)")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.isolated:
        os.execvp(ISOLATED[0], [*ISOLATED, PROLOGUE, "sh", sys.executable, *sys.argv])
    title = f"{WORKERS} workers on one machine, and a kill every {options.seconds:g} s."
    with tempfile.TemporaryDirectory() as folder:
        return run_parts(title, [compare(Path(folder), options)])


if __name__ == "__main__":
    sys.exit(main())
