"""An elastic training job on loopback, whose machines a test kills, stops and replaces."""

import contextlib
import json
import os
import signal
from pathlib import Path

from bert.driver import job as launcher
from bert.driver import read_metrics, succeed, train_command
from bert.train.trials import SMALL
from bert.upheavals import ENDLESS
from cluster.jobs import make_job
from launch.clusters.sightings import checkpoints
from launch.launchers import wait_until
from rigs.lab import SECRET


def last_step(output):
    with contextlib.suppress(FileNotFoundError, IndexError):
        return json.loads((output / "metrics.jsonl").read_text().split("\n")[-2])["step"]
    return 0


def on_one_core(number):
    """The bits of a result depend on the number of threads, which follows a rank's cores."""
    cores = sorted(os.sched_getaffinity(0))
    return "taskset", "-c", cores[number % len(cores)]


class Training:
    """Machines are known by the order of their starts. Each has a log, and may have a folder."""

    def __init__(self, cleanup, folder, corpus, workers, *options, shared=True, **variables):
        defaults = {"GRADSUM_SECRET": SECRET, "GRADSUM_MIN_WORKERS": 2, "GRADSUM_TIMEOUT": 600}
        self.job = make_job(cleanup, workers, **defaults | variables, OPENBLAS_NUM_THREADS=1)
        self.folder, self.corpus, self.is_shared = folder, corpus, shared
        (folder / "config.json").write_text(json.dumps(SMALL | {"num_hidden_layers": 2}))
        self.options = ("--model-config", folder / "config.json", *ENDLESS, *options)
        self.machines, self.members = [], []
        self.job.start_scheduler()
        self.job.start_servers()
        for _ in range(workers):
            self.start()

    def output(self, machine=None):
        machine = self.members[0] if machine is None else machine
        return self.folder / ("out" if self.is_shared else f"out-{machine}")

    def log(self, machine):
        path = self.folder / f"log-{machine}"
        return path.read_text() if path.exists() else ""

    def start(self, *more):
        machine = len(self.machines)
        words = train_command(self.corpus, self.output(machine), *self.options, *more)
        words = [*on_one_core(machine), *words]
        logged = ("sh", "-c", 'exec "$@" >>"$0" 2>&1', self.folder / f"log-{machine}", *words)
        place = {"DMLC_WORKER_ID": machine % self.job.workers, "NCCL_HOSTID": machine}
        self.machines.append(self.job.start(str(machine), "worker", *map(str, logged), **place))
        self.members.append(machine)
        return machine

    def wait_until(self, condition):
        def holds():
            for machine in self.members:
                assert self.machines[machine].poll() is None, self.log(machine)
            return condition()

        wait_until(holds)

    def replace(self):
        machine = self.start()
        self.wait_until(lambda: "joined as rank" in self.log(machine))

    def goes_on(self):
        """Waits for more steps than can have been under way."""
        self.wait_until(lambda: last_step(self.output()) > 0)
        goal = last_step(self.output()) + 4
        self.wait_until(lambda: last_step(self.output()) >= goal)

    def ranks(self, machine):
        processes = self.machines[machine].processes()
        return [pid for pid, name in processes.items() if name == "gradsum-bert"]

    def lose(self, machine, sent=signal.SIGKILL):
        """Signals one of the machine's ranks."""
        self.members.remove(machine)
        pid = self.ranks(machine)[-1]
        os.kill(pid, sent)
        return pid

    def stop(self):
        """SIGTERM for every machine, before any can act on it. Returns the step that is saved."""
        ranks = [pid for machine in self.members for pid in self.ranks(machine)]
        for sent in signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT:
            for pid in ranks:
                os.kill(pid, sent)
        for machine in self.members:
            assert self.machines[machine].finish().returncode == 143, self.log(machine)
        assert checkpoints(self.output())[-1] == last_step(self.output())
        assert not list(self.output().glob("checkpoint.*"))
        return last_step(self.output())

    def undisturbed(self, steps, workers=1) -> Path:
        calm = self.folder / "calm"
        options = (*self.options, "--stop-after", steps, "--checkpoint-every", 0)
        succeed(*launcher(workers, 0), *on_one_core(0), *train_command(self.corpus, calm, *options))
        return calm

    def assert_exact(self, workers=1):
        """For a batch of one sequence, to which the other ranks add only zeros."""
        steps = self.stop()
        calm, names = self.undisturbed(steps, workers), ("step", "loss", "held_out_loss")
        found, expected = (
            [[line.get(name) for name in names] for line in read_metrics(output)]
            for output in (self.output(), calm)
        )
        assert found == expected[0 if self.is_shared else -len(found) :]
        for name in "model.safetensors", "second-moments.safetensors":
            path = f"checkpoint-{steps}/{name}"
            assert (self.output() / path).read_bytes() == (calm / path).read_bytes()
