"""However a run is stopped, it keeps its last whole step, and resumes to the same bits."""

import contextlib
import fcntl
import functools
import json
import os
import random
import shutil
import time
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

import pytest

from bert.train.trials import OPTIONS, OVER_MPI, SMALL, Run
from bert.upheavals import steps_done
from launch.clusters.sightings import checkpoints
from launch.launchers import wait_until


def type_ctrl_c(run):
    os.write(run.terminal, b"\x03")


def close_pipes_and_hang_up(run):
    run.close_terminal()
    os.killpg(run.process.pid, SIGHUP)


def stop_server_then_job(run):
    """The job outlives its server."""
    os.kill(run.find("gradsum-server"), SIGTERM)
    run.reach(steps_done(run.output) + 3)
    run.process.terminate()


def to_launcher(number):
    return lambda run: run.process.send_signal(number)


def to_group(number):
    return lambda run: os.killpg(run.process.pid, number)


def to_rank(rank, number):
    return lambda run: os.kill(run.rank(rank), number)


def to_daemon(name, number, variable=""):
    return lambda run: os.kill(run.find(name, variable), number)


# The layout, what happens, and the exit status. A negative one is death by that signal.
STOPS = {
    "ctrl-c-alone": ("alone", type_ctrl_c, -SIGINT),
    "ctrl-c": ("run", type_ctrl_c, -SIGINT),
    "sigint-to-group": ("run", to_group(SIGINT), -SIGINT),
    "terminal-closed": ("run", Run.close_terminal, 129),
    "sighup-to-group": ("run", to_group(SIGHUP), 129),
    "sighup-and-sigpipe": ("worker", close_pipes_and_hang_up, 129),
    "sigterm-to-launcher": ("run", to_launcher(SIGTERM), 143),
    "sigterm-to-group": ("run", to_group(SIGTERM), 143),
    "sigterm-to-rank": ("machines", to_rank(3, SIGTERM), 143),
    "sigterm-to-worker": ("daemons", to_daemon("gradsum-worker", SIGTERM, "DMLC_WORKER_ID=1"), 143),
    "sigterm-to-scheduler": ("daemons", to_daemon("gradsum-scheduler", SIGTERM), 143),
    "sigterm-to-server": ("run", stop_server_then_job, 143),
    "sigusr1-alone": ("alone", to_launcher(SIGUSR1), 128 + SIGUSR1),
    "rank-1-lost": ("run", to_rank(1, SIGKILL), 137),
    "rank-0-lost": ("machines", to_rank(0, SIGKILL), 137),
}


def stop_at_random(case, act, rng):
    with case.started(on_terminal=act in (type_ctrl_c, Run.close_terminal)) as run:
        run.reach(rng.randint(1, 12))
        time.sleep(rng.uniform(0, 0.03))
        act(run)
        return run.finish(), run.log


def stop_and_resume(trial, kind, seed):
    layout, act, status = STOPS[kind]
    options = list(OPTIONS)[seed % len(OPTIONS)]
    case = trial(layout, options, f"{seed}-{options}")
    found, log = stop_at_random(case, act, random.Random(f"{kind} {seed}"))
    assert found == status, (options, log)
    case.assert_resumes_exactly(lost_rank_0=kind == "rank-0-lost")
    shutil.rmtree(case.folder)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(STOPS, start=2)))
def test_a_stopped_run_resumes_to_the_same_bits(trial, kind, seed):
    stop_and_resume(trial, kind, seed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", STOPS)
def test_a_run_stopped_at_twenty_moments_resumes_to_the_same_bits(trial, kind):
    for seed in range(20):
        stop_and_resume(trial, kind, seed)


def test_an_overlapped_update_whose_sums_never_all_arrive_is_undone(trial, netlab):
    """On a slow link, the model is part of the way through an update for most of the time."""
    case, lab = trial("alone", "overlap"), netlab(hosts=3, rate="20mbit")
    more = ("--model-config", case.folder / "deep.json")
    more[1].write_text(json.dumps(SMALL | {"num_hidden_layers": 16}))
    workers = lab.start_job([str(word) for word in case.command(*more)], 2, 0).workers
    wait_until(lambda: steps_done(case.output) >= 3)
    time.sleep(0.15)
    workers[1].process.kill()
    assert workers[0].process.wait(timeout=60) == 1
    case.layout = "run"
    case.assert_resumes_exactly(*more)


@contextlib.contextmanager
def in_a_very_long_step(case, **how):
    """Step 5 would take many minutes. Without `--long-global-batch`, it does not."""
    case.options += ["--long-seq-len", 64, "--long-steps", 10**9 - 4]
    with case.started("--long-global-batch", 2**20, **how) as run:
        run.reach(3)
        wait_until(functools.partial(has_computed_for, run, cpu_ticks(run), 100))
        yield run


def cpu_ticks(run):
    stat = Path(f"/proc/{run.find('gradsum-bert')}/stat").read_text()
    return int(stat.rpartition(")")[2].split()[11])


def has_computed_for(run, since, ticks):
    return cpu_ticks(run) >= since + ticks


def stop_in_a_very_long_step(trial, kind, seed):
    layout, act, status = STOPS[kind]
    rng = random.Random(f"{kind} {seed}")
    case = trial(layout, rng.choice([each for each in OPTIONS if each != "second-phase"]))
    with in_a_very_long_step(case, on_terminal=act in (type_ctrl_c, Run.close_terminal)) as run:
        time.sleep(rng.uniform(0, 0.3))
        act(run)
        assert run.finish() == status, (case.options, run.log)
    assert checkpoints(case.output) == [4]
    case.assert_resumes_exactly()


@pytest.mark.threads
def test_a_stop_does_not_wait_for_a_very_long_step(trial):
    stop_in_a_very_long_step(trial, "sigterm-to-worker", 20)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_very_long_step_is_given_up_at_twenty_moments(trial, seed):
    kinds = [kind for kind in STOPS if kind != "sigterm-to-server"]
    stop_in_a_very_long_step(trial, kinds[seed % len(kinds)], seed)


# MPI's launchers follow each of these with SIGKILL, within a second.
MPI_STOPS = {
    "mpirun-ctrl-c": ("mpirun", type_ctrl_c),
    "mpirun-sigterm": ("mpirun", to_launcher(SIGTERM)),
    "mpirun-rank-0-lost": ("mpirun", to_rank(0, SIGKILL)),
    "mpich-ctrl-c": ("mpich", type_ctrl_c),
    "mpich-terminal-closed": ("mpich", Run.close_terminal),
    "mpich-rank-0-lost": ("mpich", to_rank(0, SIGKILL)),
    "mpich-rank-1-lost": ("mpich-worker", to_rank(1, SIGKILL)),
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mpirun-sigterm", "overlap-mpi"),
        ("mpich-terminal-closed", "plain"),
        ("mpich-rank-1-lost", "overlap"),
    ],
)
def test_a_save_outlasts_the_sigkill_of_an_mpi_launcher(trial, kind, options):
    """The test has the turn to save until the launcher has killed all that it started."""
    layout, act = MPI_STOPS[kind]
    case = trial(layout, options)
    with case.started(on_terminal=act is Run.close_terminal) as run:
        run.reach(3)
        with (case.output / "checkpoint.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            act(run)
            if layout == "mpirun":  # MPICH may wait for the output to end
                run.process.wait(timeout=20)
                time.sleep(2)  # Open MPI's library ends a process a second after mpirun
            wait_until(lambda: all(name != "gradsum-parent" for _, name, _ in run.members()))
        assert run.finish() != 0
    case.assert_resumes_exactly()


@pytest.mark.slow
@pytest.mark.parametrize("kind", MPI_STOPS)
def test_a_run_under_mpi_stopped_at_twenty_moments_resumes_to_the_same_bits(trial, kind):
    layout, act = MPI_STOPS[kind]
    choices = [*OVER_MPI, *OPTIONS] if layout == "mpirun" else list(OPTIONS)
    for seed in range(20):
        case = trial(layout, choices[seed % len(choices)], str(seed))
        stop_at_random(case, act, random.Random(f"{kind} {seed}"))
        case.assert_resumes_exactly(lost_rank_0="rank-0" in kind)


@pytest.mark.parametrize("layout", ["alone", pytest.param("run", marks=pytest.mark.threads)])
def test_a_trainer_whose_output_nobody_reads_still_stops_and_saves(trial, layout):
    """As under `2>&1 | less`. Each held-out measurement prints a line."""
    case = trial(layout, "held-out")
    with case.started("--held-out-samples", 2) as run:
        wait_until(lambda: steps_done(case.output) > 0)
        writer = run.rank(0) if layout == "run" else run.process.pid
        with open(f"/proc/{writer}/fd/2", "wb", buffering=0) as pipe:
            os.set_blocking(pipe.fileno(), False)
            while pipe.write(b"."):
                pass
        run.process.terminate()
        assert run.process.wait(timeout=60) == 143
    case.assert_resumes_exactly("--held-out-samples", 2)


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_rank_that_is_frozen(trial):
    case = trial("run", "overlap")
    with case.started() as run:
        run.reach(3)
        frozen = run.rank(0)
        os.kill(frozen, SIGSTOP)
        os.kill(run.rank(1), SIGTERM)
        wait_until(lambda: checkpoints(case.output), seconds=25)
        os.kill(frozen, SIGCONT)
        assert run.finish() == 143, run.log
    case.assert_resumes_exactly()


@pytest.mark.parametrize("layout", ["alone", pytest.param("run", marks=pytest.mark.slow)])
def test_a_second_ctrl_c_leaves_at_once(trial, layout):
    case = trial(layout)
    with in_a_very_long_step(case, on_terminal=True) as run:
        type_ctrl_c(run)
        wait_until(functools.partial(has_computed_for, run, cpu_ticks(run), 3))
        type_ctrl_c(run)
        assert run.finish() in (-SIGINT, 137), run.log
    assert checkpoints(case.output) == []


def test_signals_that_were_ignored_at_the_start_stay_ignored(trial):
    case = trial("alone")
    with case.started(before=("env", "--ignore-signal=HUP,INT")) as run:
        run.reach(1)
        close_pipes_and_hang_up(run)
        run.process.send_signal(SIGINT)
        run.reach(steps_done(case.output) + 5)
        run.process.terminate()
        assert run.finish() == 143
