"""Trains in netlab while spare servers are lost and others join."""

import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from launch.launchers import wait_until
from rigs.lab import Job, Lab, finish

TIMEOUT = 3
UPHEAVALS = ("SIGKILL", "SIGSTOP", "cut link", "join", "join")
ENDLESS = ("--steps", 10**9, "--warmup-steps", 2, "--schedule", "constant")


def steps_done(output: Path) -> int:
    metrics = output / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def cause_upheavals(lab: Lab, job: Job) -> Iterator[None]:
    """Causes the next of UPHEAVALS each time. Newcomers take the hosts that still have a link."""
    killed, stopped, cut = job.servers[:3]
    killed.process.send_signal(signal.SIGKILL)
    yield
    stopped.process.send_signal(signal.SIGSTOP)
    yield
    lab.netlab("cut", cut.host)
    yield
    for lost in killed, stopped:
        lab.start("a newcomer", lost.host, ["gradsum-server"], job.variables)
        yield


def train_through_upheavals(
    lab: Lab, command: Sequence[object], output: Path, workers: int, servers: int, gap: int
) -> list[int]:
    """Stops `gap` steps after the last pause. Returns the steps done before each upheaval."""
    words = [str(word) for word in command]
    job = lab.start_job(words, workers, servers, variables={"GRADSUM_TIMEOUT": TIMEOUT})
    upheavals, starts = cause_upheavals(lab, job), []

    def let_steps_pass() -> None:
        goal = steps_done(output) + gap
        wait_until(lambda: steps_done(output) >= goal)

    for _ in UPHEAVALS:
        let_steps_pass()
        starts.append(steps_done(output))
        next(upheavals)
        wait_until(lambda: job.workers[0].errors.count("paused for") >= len(starts))
    let_steps_pass()
    job.workers[0].process.terminate()
    finish([job.scheduler], timeout=60)
    return starts
