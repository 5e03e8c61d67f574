"""However a run is stopped, it keeps its last whole step, and resumes to the same bits."""

import contextlib
import fcntl
import functools
import json
import os
import pty
import random
import shutil
import subprocess
import termios
import time
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1

import pytest

from bert.driver import column, job, prepare, read_metrics, refusal, succeed, train_command
from bert.train.mpi import MPIRUN
from bert.upheavals import ENDLESS, steps_done
from cluster.jobs import reserve_port
from launch.clusters.sightings import checkpoints
from launch.launchers import wait_until

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
REPEATABLE = ("step", "loss", "gradient_norm", "skipped", "epoch", "held_out_loss")
STATE = ("model.safetensors", "first-moments.safetensors", "second-moments.safetensors")

# `gradsum run` shields its scheduler from SIGTERM. Every worker must exit with the same status.
DAEMONS = """export DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 DMLC_PS_ROOT_URI=127.0.0.1
    gradsum-scheduler & gradsum-server &
    DMLC_WORKER_ID=1 gradsum-worker "$@" & other=$!
    DMLC_WORKER_ID=0 gradsum-worker "$@"; first=$?
    wait $other; [ $? = $first ] || first=99; wait; exit $first"""

LAYOUTS = {
    "alone": [],
    "run": job(2, 1),
    "worker": ["env", "BYTEPS_LOCAL_SIZE=2", "gradsum-worker"],
    "machines": job(2, 0, procs=2),
    "daemons": ["sh", "-c", DAEMONS, "sh"],
    "mpirun": [*MPIRUN, "-n", "2"],
    "mpich": ["mpiexec.hydra", "-n", "2"],
    "mpich-worker": ["MASTER_ADDR=127.0.0.1", "mpiexec.hydra", "-n", "2", "gradsum-worker"],
}
OPTIONS = {
    "plain": (),
    "overlap": ("--overlap",),
    "held-out": ("--held-out", "HELD_OUT", "--held-out-every", 2),
    "overlap-accumulated": ("--overlap", "--micro-batch", 1, "--optimizer", "lamb"),
    "always-saving": ("--checkpoint-every", 1, "--keep-checkpoints", 1),
    "second-phase": ("--long-seq-len", 48, "--long-steps", 10**9 - 6, "--micro-batch", 2),
    "overlap-gloo": ("--overlap", "--comm", "gloo"),
    "overlap-int8": ("--overlap", "--wire", "int8"),
    "bf16": ("--wire", "bf16"),
}
OVER_MPI = {"overlap-mpi": ("--overlap", "--comm", "mpi")}


class Run:
    """A command in a session of its own, on a terminal or with pipes for its output."""

    def __init__(self, words, data, output, on_terminal):
        self.data, self.output = data, output
        self.terminal, far_end = pty.openpty() if on_terminal else os.pipe()
        os.set_blocking(self.terminal, False)
        self.process = subprocess.Popen(
            [str(word) for word in words],
            stdin=far_end if on_terminal else subprocess.DEVNULL,
            stdout=far_end,
            stderr=far_end,
            env=os.environ | {"TRIAL": str(output)},
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if on_terminal else None,
        )
        os.close(far_end)
        self.text = b""

    @property
    def log(self):
        with contextlib.suppress(OSError):
            while self.terminal is not None and (more := os.read(self.terminal, 65536)):
                self.text += more
        return self.text.decode()

    def members(self):
        """Launchers start groups and sessions of their own, but all hand on the environment."""
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                variables = (folder / "environ").read_bytes().split(b"\0")
                if f"TRIAL={self.output}".encode() in variables:
                    yield int(folder.name), (folder / "comm").read_text().strip(), variables

    def find(self, name, variable=""):
        return min(
            pid
            for pid, command, variables in self.members()
            if command == name[:15] and (not variable or variable.encode() in variables)
        )

    def rank(self, number):
        spellings = {f"{prefix}RANK={number}".encode() for prefix in ("", "PMI_", "PMIX_")}
        return min(
            pid
            for pid, command, variables in self.members()
            if command == "gradsum-bert" and spellings.intersection(variables)
        )

    def close_terminal(self):
        if self.terminal is not None:
            os.close(self.terminal)
        self.terminal = None

    def reach(self, step):
        def is_there():
            assert self.log is not None and self.process.poll() is None, self.log
            return steps_done(self.output) >= step

        wait_until(is_there)

    def finish(self):
        wait_until(lambda: self.log is not None and self.process.poll() is not None)
        wait_until(lambda: self.log is not None and not any(self.members()))
        return self.process.returncode


class Trial:
    """One recipe with a very small model, and a corpus of its own."""

    def __init__(self, folder, corpus, held_out, layout, options, port):
        folder.mkdir()
        self.folder, self.layout, self.port = folder, layout, port
        self.data = shutil.copytree(corpus, folder / "data")
        self.held_out = shutil.copytree(held_out, folder / "held-out")
        self.output = folder / "out"
        (folder / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 3}))
        self.options = [self.held_out if word == "HELD_OUT" else word for word in options]

    def command(self, *more, wrapper=()):
        model = ("--model-config", self.folder / "config.json")
        words = train_command(self.data, self.output, *model, *ENDLESS, *self.options, *more)
        place = [f"DMLC_PS_ROOT_PORT={self.port}"] if self.layout == "daemons" else []
        return ["env", "OPENBLAS_NUM_THREADS=1", *place, *LAYOUTS[self.layout], *wrapper, *words]

    @contextlib.contextmanager
    def started(self, *more, before=(), wrapper=(), on_terminal=False):
        words = [*before, *self.command(*more, wrapper=wrapper)]
        run = Run(words, self.data, self.output, on_terminal)
        try:
            yield run
        finally:
            for pid, _, _ in run.members():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, SIGKILL)
            run.process.wait()
            run.close_terminal()

    def outcome(self, output, step):
        lines = [[line.get(name) for name in REPEATABLE] for line in read_metrics(output)]
        folder = output / f"checkpoint-{step}"
        state = json.loads((folder / "state.json").read_text())
        del state["checksum"], state["epochs"]  # stored with 15 digits, and only ever shown
        return lines, state, [hash((folder / name).read_bytes()) for name in STATE]

    def assert_resumes_exactly(self, *more, wrapper=(), lost_rank_0=False):
        """A lost rank 0 may have reported a step whose sums had not yet reached the others."""
        saved = checkpoints(self.output)[-1]
        assert saved >= steps_done(self.output) - lost_rank_0
        step = saved + 2
        log = succeed(*self.command("--resume", "--stop-after", 2, *more, wrapper=wrapper)).stderr
        assert f"resuming from {self.output}/checkpoint-{saved}" in log
        calm = self.folder / "calm"
        succeed(
            *self.command("--output", calm, "--stop-after", step, "--checkpoint-every", 0, *more)
        )
        assert self.outcome(self.output, step) == self.outcome(calm, step)
        assert not list(self.output.glob("checkpoint.*"))


@pytest.fixture
def trial(tmp_path, corpus, held_out, build, tools, monkeypatch):
    def make(layout, options="plain", name="trial"):
        words = (OPTIONS | OVER_MPI)[options]
        for comm in {"gloo", "mpi"}.intersection(words):
            if not (build / f"worker/apps/baselines/modules/{comm}.so").exists():
                pytest.skip(f"the build has no {comm}.so; configure it with -D{comm}=enabled")
        if layout == "mpirun" and not shutil.which("mpirun"):
            pytest.skip("Open MPI's mpirun is not installed")
        if layout.startswith("mpich"):
            libraries = [str(each.parent) for each in tools("mpich").rglob("libslurm.so*")]
            monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(libraries))
            monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tools('mpich')}/usr/bin")
        return Trial(tmp_path / name, corpus, held_out, layout, words, reserve_port(cleanup))

    with contextlib.ExitStack() as cleanup:
        yield make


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
    "scheduler-lost": ("daemons", to_daemon("gradsum-scheduler", SIGKILL), 1),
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


def lose_rank_0_and_its_disk(case, other):
    """Returns the wrapper that gives rank 1 the folder `other`, and the step that it rescued."""
    apart = ("sh", "-c", f'[ $RANK = 0 ] || set -- "$@" --output {other}; exec "$@"', "sh")
    with case.started(wrapper=apart) as run:
        run.reach(3)
        os.kill(run.rank(0), SIGKILL)
        assert run.finish() == 137, run.log
    (saved,) = checkpoints(other / "rescued")
    return apart, saved


@pytest.mark.threads
@pytest.mark.sanitize
def test_a_survivor_with_a_disk_of_its_own_hands_its_checkpoint_to_the_next_rank_0(trial):
    case = trial("run", "overlap")
    other = case.folder / "other-disk"
    (other / "checkpoint-99999").mkdir(parents=True)
    apart, saved = lose_rank_0_and_its_disk(case, other)
    shutil.move(case.output, case.folder / "lost")
    assert f"checkpoint of step {saved}; give --resume" in refusal(*case.command(wrapper=apart))
    assert os.listdir(other) == ["checkpoint-99999"], "another run's files are left alone"
    shutil.copy(case.folder / "lost/metrics.jsonl", case.output)
    case.assert_resumes_exactly(wrapper=apart, lost_rank_0=True)


@pytest.mark.parametrize("is_ahead", [False, True])
def test_what_was_rescued_of_one_run_stays_out_of_the_next(trial, is_ahead):
    """The next run begins while the survivor's machine is away."""
    case = trial("run")
    other = case.folder / "other-disk"
    apart, saved = lose_rank_0_and_its_disk(case, other)
    later = saved + 1 if is_ahead else 1
    succeed(*case.command("--overwrite", "--learning-rate", 1e-4, "--stop-after", later))
    case.assert_resumes_exactly("--learning-rate", 1e-4, wrapper=apart)
    (aside,) = other.iterdir()
    assert aside.name.startswith("rescued-") and checkpoints(aside) == [saved]


def test_a_rank_that_wakes_late_saves_nothing_among_the_next_runs_files(trial):
    case = trial("run")
    with case.started() as run:
        run.reach(3)
        os.kill(sleeper := run.rank(1), SIGSTOP)
        os.kill(keeper := run.find("gradsum-keeper"), SIGSTOP)  # it would wake the rank
        os.kill(run.rank(0), SIGKILL)
        wait_until(lambda: sum(name == "gradsum-bert" for _, name, _ in run.members()) == 1)
        succeed(*case.command("--overwrite", "--seed", 1, "--stop-after", 1))
        os.kill(sleeper, SIGCONT)
        os.kill(keeper, SIGCONT)
        run.finish()
        assert "another run has taken" in run.log
    assert checkpoints(case.output) == [1]


@pytest.mark.parametrize(("layout", "fate"), [("run", "renamed"), ("alone", "deleted")])
def test_a_run_that_has_lost_its_folder_stays_out_of_its_successors(trial, layout, fate):
    case = trial(layout)
    name = case.output
    with case.started() as run:
        run.reach(3)
        os.rename(name, moved := case.folder / "moved")
        if fate == "deleted":
            shutil.rmtree(moved)
        succeed(*case.command("--seed", 1, "--stop-after", 1))
        run.process.terminate()
        assert run.finish() == (143 if fate == "renamed" else 1), run.log
    assert checkpoints(name) == [1]
    if fate == "renamed":
        case.output = moved
        case.assert_resumes_exactly()


@pytest.mark.parametrize("number", [SIGTERM, SIGKILL])
def test_a_run_whose_folder_is_deleted_makes_it_again(trial, number):
    case = trial("run")
    with case.started() as run:
        run.reach(3)
        shutil.rmtree(case.output)
        os.kill(run.rank(0), number)
        assert run.finish() == 128 + number, run.log
    assert len(checkpoints(case.output)) == 1


@pytest.mark.sanitize
def test_a_survivor_saves_the_tokenizer_that_only_rank_0_has_read(trial):
    """The model's tokenizer differs from the corpus's, but not on this text."""
    case, source = trial("run"), trial("alone", name="source")
    succeed(*source.command("--steps", 1))
    settings = source.output / "tokenizer_config.json"
    changed = json.loads(settings.read_text()) | {"tokenize_chinese_chars": False}
    settings.write_text(json.dumps(changed))
    with case.started("--init-from", source.output) as run:
        run.reach(2)
        os.kill(run.rank(0), SIGKILL)
        assert run.finish() == 137, run.log
    calm = case.folder / "calm"
    succeed(*source.command("--init-from", source.output, "--steps", 1, "--output", calm))
    saved = case.output / f"checkpoint-{checkpoints(case.output)[-1]}"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (saved / name).read_text() == (calm / name).read_text()


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def reverse_tokens(shard, _):
    data = shard.read_bytes()
    overwrite(shard, data[:64] + data[64:8000][::-1])


CHANGES = {
    "truncated": lambda shard, _: os.truncate(shard, 100),
    "copied-over": lambda shard, other: shutil.copyfile(other, shard),
    "same-size": lambda shard, other: overwrite(shard, other.read_bytes()),
    "tokens-alone": reverse_tokens,
    "replaced": lambda shard, other: os.rename(shutil.copy(other, shard.parent / "new"), shard),
    "deleted": lambda shard, _: shutil.rmtree(shard.parent),
}


def change_corpus_and_resume(case, corpus, held_out, change, rng):
    with case.started() as run:
        run.reach(rng.randint(1, 12))
        time.sleep(rng.uniform(0, 0.03))
        CHANGES[change](case.data / "shard-00000.bin", held_out / "shard-00000.bin")
        assert run.finish() == 1, run.log
        assert f"{case.data}/shard-00000.bin" in run.log
    shutil.copytree(corpus, case.data, dirs_exist_ok=True)
    case.assert_resumes_exactly()


@pytest.mark.sanitize
@pytest.mark.parametrize("change", CHANGES)
def test_a_corpus_that_changes_gives_an_error_and_a_checkpoint(trial, corpus, held_out, change):
    case = trial("run", "overlap") if change == "copied-over" else trial("alone")
    change_corpus_and_resume(case, corpus, held_out, change, random.Random(change))


@pytest.mark.slow
def test_a_corpus_changed_at_twenty_moments_loses_nothing(trial, corpus, held_out):
    for seed in range(20):
        case = trial("run", list(OPTIONS)[seed % len(OPTIONS)], str(seed))
        change = list(CHANGES)[seed % len(CHANGES)]
        change_corpus_and_resume(case, corpus, held_out, change, random.Random(seed))


def test_a_corpus_may_be_replaced_by_an_identical_one(trial, text):
    case = trial("alone")
    prepare(text, case.folder / "again", "--vocab-size", 160)
    with case.started() as run:
        run.reach(1)
        os.rename(case.folder / "again/shard-00000.bin", case.data / "shard-00000.bin")
        run.reach(steps_done(case.output) + 20)


def test_a_measurement_that_was_cut_short_is_made_on_resuming(trial, held_out):
    case = trial("alone", "held-out")
    with case.started() as run:
        run.reach(1)
        shutil.rmtree(case.held_out)
        assert run.finish() == 1
    assert checkpoints(case.output) == [steps_done(case.output) + 1]
    shutil.copytree(held_out, case.held_out)
    case.assert_resumes_exactly()


@pytest.mark.sanitize
def test_metrics_that_cannot_be_written_lose_no_training(trial):
    """The limit on a file's size leaves room for a checkpoint's files, but not for the metrics."""
    case = trial("alone")
    least = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    (case.folder / "config.json").write_text(json.dumps(SMALL | least))
    assert "File too large" in refusal("prlimit", "--fsize=40000", *case.command())
    assert checkpoints(case.output)[0] > 10
    case.assert_resumes_exactly()


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", 1000, "--checkpoint-every", 4),
        ("--steps", 3, "--overlap", "--resume"),
        ("--stop-after", 2),
    ],
)
def test_a_run_whose_updates_are_all_skipped_fails_early_and_saves_nothing(trial, options):
    case = trial("run")
    wild = SMALL | {"num_hidden_layers": 12, "initializer_range": 1, "hidden_size": 128}
    (case.folder / "config.json").write_text(json.dumps(wild))
    message = refusal(*case.command("--wire", "fp16", *options))
    steps = min(options[1], 10)
    assert message.count(f"steps 1 to {steps} were all skipped") >= 2
    assert "try --wire bf16" in message
    assert column(case.output, "skipped") == [True] * steps
    assert not list(case.output.rglob("*.safetensors"))


def flip_a_bit_in_memory(pid, pattern):
    """In every copy of the bytes `pattern` that the process has."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights, _, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in span.split("-"))
            if rights != "rw-p" or inode != "0" or end - start > 2**26:
                continue
            data, at = os.pread(memory.fileno(), end - start, start), -1
            while (at := data.find(pattern, at + 1)) >= 0:
                os.pwrite(memory.fileno(), bytes([pattern[0] ^ 1]), start + at)


def first_bytes_of(name, folder):
    data = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    start = 8 + size + json.loads(data[8 : 8 + size])[name]["data_offsets"][0]
    return data[start : start + 32]


@pytest.mark.parametrize("then", ["goes-on", "stops"])
def test_weights_that_drift_apart_are_named_by_every_rank_and_not_saved(trial, then):
    """Without the next-sentence task the pooler stays as it began, so its bytes can be found."""
    case, name = trial("run", "overlap"), "bert.pooler.dense.weight"
    case.options += ["--no-next-sentence"]
    succeed(*case.command("--steps", 1, "--output", case.folder / "first"))
    with case.started() as run:
        run.reach(1)
        os.kill(victim := run.rank(1), SIGSTOP)
        try:
            flip_a_bit_in_memory(victim, first_bytes_of(name, case.folder / "first"))
        except PermissionError:
            pytest.skip("this system lets no process write to another's memory")
        os.kill(victim, SIGCONT)
        if then == "stops":
            run.process.terminate()
        assert run.finish() == 1, run.log
        assert run.log.count(f"rank 1's \"{name}\" differs from rank 0's") >= 2
    steps = steps_done(case.output)
    assert then == "stops" or steps in (3, 30, 300) or steps % 1000 == 0
    assert not list(case.output.rglob("*.safetensors"))
