"""With GRADSUM_MIN_WORKERS the trainer outlives its machines, and trains the same model."""

import contextlib
import fcntl
import functools
import os
import random
import signal
import time

import pytest

from bert.driver import column, contents, job, read_weights, refusal, succeed, train_command
from bert.train.elastic import Training, last_step
from launch.clusters.sightings import checkpoints

ONE_SEQUENCE = ("--global-batch", 1)
ALWAYS_SAVING = ("--checkpoint-every", 1, "--keep-checkpoints", 1)


@pytest.fixture
def training(tmp_path, corpus):
    with contextlib.ExitStack() as cleanup:
        yield functools.partial(Training, cleanup, tmp_path, corpus)


def test_every_loss_is_that_of_an_undisturbed_run(training):
    run = training(5, "--global-batch", 7, "--learning-rate", 1e-4, servers=1)
    run.goes_on()
    run.lose(2)
    run.goes_on()
    run.replace()
    run.goes_on()
    os.killpg(run.job.nodes["scheduler"].pid, signal.SIGKILL)
    run.wait_until(lambda: "has taken over" in run.log(0))
    run.goes_on()
    run.lose(0)
    run.goes_on()
    calm = run.undisturbed(run.stop())
    assert column(run.output(), "step") == column(calm, "step")
    assert column(run.output(), "loss") == pytest.approx(column(calm, "loss"), rel=1e-6)


@pytest.mark.slow
def test_int8_stays_within_its_rounding_through_a_loss_and_a_join(training):
    run = training(3, "--wire", "int8", "--learning-rate", 1e-4, servers=1)
    run.goes_on()
    run.lose(0)
    run.replace()
    run.goes_on()
    calm = run.undisturbed(run.stop(), workers=3)
    assert column(run.output(), "loss") == pytest.approx(column(calm, "loss"), rel=1e-3)


@pytest.mark.sanitize
def test_replacements_that_outlive_all_first_machines_have_the_same_bits(training, held_out):
    measured = ("--held-out", held_out, "--held-out-every", 3, "--held-out-samples", 1)
    run = training(3, *ONE_SEQUENCE, "--overlap", "--wire", "bf16", *measured)
    for machine in range(3):
        run.goes_on()
        run.lose(machine)
        run.replace()
    run.goes_on()
    run.assert_exact(workers=2)


@pytest.mark.slow
@pytest.mark.parametrize("procs", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--overlap", "--optimizer", "lamb"),
        ("--overlap", "--long-seq-len", 48, "--long-steps", 10**9 - 50),
        ("--held-out-every", 1, *ALWAYS_SAVING),
    ],
    ids=str,
)
def test_losses_at_any_moment_change_no_bit(training, held_out, options, procs):
    """Each round ends with two machines that have the state. Newcomers die while they join."""
    measured = ("--held-out", held_out, "--held-out-samples", 1)
    run, dice = training(4, *ONE_SEQUENCE, *measured, *options, procs=procs), random.Random(0)
    run.goes_on()
    for _ in range(10):
        run.lose(dice.choice(run.members[:2]), dice.choice([signal.SIGKILL, signal.SIGTERM]))
        newcomer = run.start()
        run.wait_until(functools.partial(run.ranks, newcomer))
        time.sleep(dice.random() * 0.05)
        run.lose(dice.choice([run.members[0], newcomer]))
        run.replace()
        run.wait_until(lambda: all("as rank" in run.log(m) for m in run.members if m > 3))
        run.goes_on()
    run.assert_exact()


def test_machine_that_gets_sigterm_leaves_and_the_last_trains_alone(training):
    run = training(2, *ONE_SEQUENCE, "--overlap", procs=2, GRADSUM_MIN_WORKERS=1)
    run.goes_on()
    run.lose(0, signal.SIGTERM)
    assert run.machines[0].finish().returncode == 0, run.log(0)
    assert run.log(0).count("left the job after step") == 2
    run.goes_on()
    run.assert_exact()


def test_job_under_its_minimum_saves_and_goes_on_in_the_new_rank_0s_folder(training):
    run = training(2, *ONE_SEQUENCE, shared=False)
    run.goes_on()
    run.lose(0)
    run.wait_until(lambda: "saved" in run.log(1))
    assert checkpoints(run.output(1)) == [last_step(run.output(1))]
    run.replace()
    run.goes_on()
    run.assert_exact()
    assert not run.output(2).exists()


@pytest.mark.parametrize("first", [0, "new"])
def test_resume_finds_the_checkpoint_of_a_later_rank_0(training, corpus, first):
    run = training(2, shared=False, GRADSUM_MIN_WORKERS=1)
    run.goes_on()
    run.lose(0)
    run.goes_on()
    saved = run.stop()
    script = f'[ $DMLC_WORKER_ID = 1 ] && set -- "$@" --output {run.output(1)}; exec "$@"'
    words = train_command(corpus, run.output(first), *run.options, "--resume", "--stop-after", 1)
    succeed("env", "GRADSUM_MIN_WORKERS=1", *job(2, 0), "sh", "-c", script, "sh", *words)
    assert checkpoints(run.output(first)) == [saved, saved + 1]


def test_new_rank_0_leaves_another_runs_model_alone(training, corpus, tmp_path):
    succeed(*train_command(corpus, tmp_path / "out-1"))
    before = contents(tmp_path / "out-1")
    run = training(2, shared=False, GRADSUM_MIN_WORKERS=1)
    run.goes_on()
    run.lose(0)
    run.wait_until(lambda: last_step(run.output(1) / "rescued") > 0)
    assert contents(run.output(1)) == before


def test_rank_0_that_is_lost_while_it_saves_the_model_leaves_that_to_the_next(training, tmp_path):
    (tmp_path / "out-0").mkdir()
    os.mkfifo(tmp_path / "out-0/model.safetensors.partial")  # nobody reads it
    run = training(2, "--steps", 2, shared=False)
    run.wait_until(lambda: last_step(run.output(0)) == 2)
    run.lose(0)
    assert run.machines[1].finish().returncode == 0, run.log(1)
    assert "saved the model" in run.log(1) and read_weights(run.output(1))


def test_machine_that_hosts_the_scheduler_can_leave(training):
    run = training(3, *ONE_SEQUENCE)
    run.goes_on()
    os.killpg(run.job.nodes["scheduler"].pid, signal.SIGKILL)
    run.wait_until(lambda: "has taken over" in run.log(0))
    run.lose(0, signal.SIGTERM)
    assert run.machines[0].finish().returncode == 0, run.log(0)
    run.goes_on()
    run.assert_exact()


def test_replacement_with_other_options_fails_alone(training):
    run = training(3, *ONE_SEQUENCE)
    run.goes_on()
    run.lose(1)
    stranger = run.start("--seed", 5)
    run.members.remove(stranger)
    assert run.machines[stranger].finish().returncode == 1
    assert "has --seed 5, but rank 0 has --seed 0" in run.log(stranger)
    run.goes_on()
    run.assert_exact()


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ALWAYS_SAVING], ids=str)
@pytest.mark.parametrize("machine", [0, 1])
def test_frozen_rank_that_wakes_writes_nothing_beside_rank_0(training, machine, options):
    run = training(3, *ONE_SEQUENCE, *options, GRADSUM_TIMEOUT=5)
    run.goes_on()
    frozen = run.lose(machine, signal.SIGSTOP)
    run.goes_on()
    os.kill(frozen, signal.SIGCONT)
    assert run.machines[machine].finish().returncode == 1
    assert options or not checkpoints(run.output())
    run.goes_on()
    with contextlib.ExitStack() as stack, pytest.raises(BlockingIOError):
        stack.callback(os.close, folder := os.open(run.output(), os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    run.assert_exact()


@pytest.mark.slow
def test_signalled_machine_whose_step_cannot_end_saves_and_fails_alone(training):
    run = training(3, *ONE_SEQUENCE)
    run.goes_on()
    [slow] = run.ranks(1)
    os.kill(slow, signal.SIGSTOP)
    run.lose(2, signal.SIGTERM)
    assert run.machines[2].finish().returncode == 143
    assert checkpoints(run.output())
    os.kill(slow, signal.SIGCONT)
    run.goes_on()
    run.assert_exact()


def test_ctrl_c_on_the_launcher_saves_the_last_step(trial, monkeypatch):
    monkeypatch.setenv("GRADSUM_MIN_WORKERS", "1")
    attempt = trial("run", "overlap")
    with attempt.started(*ONE_SEQUENCE, on_terminal=True) as run:
        run.reach(3)
        os.write(run.terminal, b"\x03")
        assert run.finish() in (128 + signal.SIGINT, -signal.SIGINT), run.log
    attempt.assert_resumes_exactly(*ONE_SEQUENCE)


def test_baseline_cannot_be_elastic(corpus, tmp_path):
    words = train_command(corpus, tmp_path / "out", "--comm", "gloo")
    log = refusal("env", "GRADSUM_MIN_WORKERS=1", *job(2, 0), *words)
    assert "--comm gloo cannot go on without a lost worker" in log
    assert not (tmp_path / "out").exists()
