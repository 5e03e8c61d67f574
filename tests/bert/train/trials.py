"""Runs that a test disturbs, and the check that they resume to the bits of an undisturbed one."""

import contextlib
import fcntl
import json
import os
import pty
import shutil
import subprocess
import termios
from pathlib import Path
from signal import SIGKILL

from bert.driver import job, read_metrics, succeed, train_command
from bert.train.mpi import MPIRUN
from bert.upheavals import ENDLESS, steps_done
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
