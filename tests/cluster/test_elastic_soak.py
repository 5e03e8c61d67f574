"""Twenty minutes of random faults leave nothing behind in the worker that stays.

GRADSUM_TEST_SOAK_SECONDS sets the length (at least 240), and GRADSUM_TEST_SOAK_SEED the faults.
Each node's output goes to a file in the test's folder, and the faults go to `faults.log`.
"""

import collections
import contextlib
import os
import random
import re
import signal
import time
from statistics import median

import pytest

from cluster.test_soak import LEEWAY_KIB, descriptors, memory
from launch.launchers import started, wait_until
from rigs.lab import SECRET

SECONDS = int(os.environ.get("GRADSUM_TEST_SOAK_SECONDS", 1200))
SEED = int(os.environ.get("GRADSUM_TEST_SOAK_SEED", 1))
MACHINES, PROCS, ROUNDS = 4, 2, 20
LASTING = MACHINES - 1


class Node:
    def __init__(self, job, log, role, *words, **variables):
        self.log, self.cleanup = log, job.cleanup.enter_context(contextlib.ExitStack())
        log.touch()
        line = ["sh", "-c", 'exec "$@" >>"$0" 2>&1', str(log), "bpslaunch", *words]
        self.process = self.cleanup.enter_context(
            started(*line, **job.variables, DMLC_ROLE=role, **variables)
        )

    def ranks(self):
        """The job's size and the process id, as each rank last gave them."""
        found = re.findall(r"of (\d+) is \w+ as (\d+)", self.log.read_text())
        return {int(pid): int(size) for size, pid in found}

    def ends_with(self, *statuses):
        with self.cleanup:
            assert self.process.finish().returncode in statuses, self.log

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.ends_with(-signal.SIGKILL)


class Soak:
    def __init__(self, job, folder):
        self.job, self.folder, self.dice = job, folder, random.Random(SEED)
        self.starts, self.faults = 0, collections.Counter()
        self.scheduler = self.start("scheduler")
        self.servers, self.workers = [], {}
        self.add_server()
        self.fill()
        self.lasting = self.workers[LASTING]

    def start(self, role, *words, **variables):
        self.starts += 1
        return Node(self.job, self.folder / f"{self.starts}-{role}.log", role, *words, **variables)

    def settle(self):
        """Waits until all the workers that should be alive have regrouped."""

        def has_settled():
            for node in [self.scheduler, *self.servers, *self.workers.values()]:
                assert node.process.poll() is None, node.log
            sizes = [size for node in self.workers.values() for size in node.ranks().values()]
            return sizes == [len(self.workers) * PROCS] * len(self.workers) * PROCS

        wait_until(has_settled)

    def fill(self):
        while len(self.workers) < MACHINES:
            self.add_worker()
        self.settle()

    def take_worker(self):
        return self.workers.pop(self.dice.choice(sorted(self.workers.keys() - {LASTING})))

    def signal_rank(self, worker, sent):
        pid = sorted(worker.ranks())[self.dice.randrange(PROCS)]
        os.kill(pid, sent)
        return pid

    def add_worker(self):
        machine = min(set(range(MACHINES)) - self.workers.keys())
        words = ["elastic-scenario", str(self.folder / "stop")]
        self.workers[machine] = self.start("worker", *words, DMLC_WORKER_ID=machine)

    def kill_machine(self):
        self.take_worker().kill()

    def kill_rank(self):
        self.signal_rank(worker := self.take_worker(), signal.SIGKILL)
        worker.ends_with(128 + signal.SIGKILL)

    def tell_to_leave(self):
        self.signal_rank(worker := self.take_worker(), signal.SIGUSR1)
        worker.ends_with(0)

    def stop_for_long(self):
        pid = self.signal_rank(worker := self.take_worker(), signal.SIGSTOP)
        self.settle()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        worker.ends_with(1)

    def stop_briefly(self):
        pid = self.signal_rank(self.workers[self.dice.choice(sorted(self.workers))], signal.SIGSTOP)
        time.sleep(self.dice.random())
        os.kill(pid, signal.SIGCONT)

    def add_server(self):
        self.servers.append(self.start("server"))

    def kill_server(self):
        self.servers.pop(self.dice.randrange(len(self.servers))).kill()

    def restart_scheduler(self):
        self.scheduler.kill()
        self.scheduler = self.start("scheduler")

    def choices(self, has_settled):
        """A rank's process id is known only once it has joined. A silent half would end the job."""
        workers, servers = len(self.workers), len(self.servers)
        weights = {
            self.add_worker: 3 * (MACHINES - workers),
            self.kill_machine: 2 * (workers > 1),
            self.kill_rank: has_settled and workers > 1,
            self.tell_to_leave: has_settled and workers > 1,
            self.stop_for_long: 0.4 * (has_settled and workers > 2),
            self.stop_briefly: 0.6 * has_settled,
            self.add_server: servers < 2,
            self.kill_server: servers > 0,
            self.restart_scheduler: 1,
        }
        return list(weights), list(weights.values())

    def inflict(self, fault):
        with (self.folder / "faults.log").open("a") as log:
            print(time.strftime("%X"), fault.__name__, f"after {self.starts} starts", file=log)
        self.faults[fault.__name__] += 1
        fault()

    def strike(self):
        """One fault, and often more before the job is over it."""
        self.inflict(*self.dice.choices(*self.choices(has_settled=True)))
        while self.dice.random() < 0.3:
            time.sleep(self.dice.random() * 0.2)
            self.inflict(*self.dice.choices(*self.choices(has_settled=False)))
        self.settle()
        time.sleep(self.dice.uniform(0.5, 4))

    def restore(self):
        """To the shape in which the lasting worker is measured."""
        while self.servers:
            self.kill_server()
        self.fill()

    def finish(self):
        (self.folder / "stop").touch()
        for node in [self.scheduler, *self.workers.values()]:
            node.ends_with(0)
        text = "".join(node.log.read_text() for node in self.workers.values())
        steps = re.findall(r"done at step (\d+)", text)
        assert steps == steps[:1] * MACHINES * PROCS
        return int(steps[0])


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat_under_random_faults(new_job, tmp_path):
    # A small window, so that every ring has been written all over by the time it is measured.
    variables = {"GRADSUM_WINDOW_BYTES": "256K", "GRADSUM_TEST_PAUSE_MS": 100}
    variables |= {"GRADSUM_MIN_WORKERS": 2, "GRADSUM_TIMEOUT": 8, "GRADSUM_SECRET": SECRET}
    # The scheduler remembers a lost node for this long, which must be within the first quarter.
    variables["GRADSUM_JOIN_TIMEOUT"] = 60
    soak = Soak(new_job(MACHINES, 1, PROCS, **variables), tmp_path)

    # Each worker in turn takes over as the scheduler, until the lasting one has it for good.
    soak.inflict(soak.restart_scheduler)
    for machine in range(LASTING):
        soak.workers.pop(machine).kill()
        soak.fill()
    soak.restore()
    time.sleep(3)
    pids = {f"process {i}": pid for i, pid in enumerate(sorted(soak.lasting.ranks()))}

    # A connection to another rank may be made only once there is something to send there.
    most_descriptors = {name: count + MACHINES * PROCS for name, count in descriptors(pids).items()}

    counts, samples = {name: [] for name in pids}, {name: [] for name in pids}
    start = time.monotonic()
    for rounds in range(1, ROUNDS + 1):
        soak.strike()
        while time.monotonic() < start + SECONDS * rounds / ROUNDS:
            soak.strike()
        soak.restore()
        time.sleep(1)
        wait_until(lambda: all(n < most_descriptors[name] for name, n in descriptors(pids).items()))
        for name, count in descriptors(pids).items():
            counts[name].append(count)
            samples[name].append(memory(pids[name]))

    seconds, steps = time.monotonic() - start, soak.finish()
    changes = soak.lasting.log.read_text().count("going on with")
    print(f"\nseed {SEED}: {seconds:.0f} s, {steps} steps, {changes} changes of nodes")
    print(f"{soak.faults.total()} faults: {dict(soak.faults)}")
    for name, kib in samples.items():
        print(f"{name} after each round: descriptors {counts[name]}; KiB {kib}")
    assert steps > changes > ROUNDS

    # Allocators take the first quarter to find their size. A sample may catch a passing peak.
    for name, kib in samples.items():
        quarter = ROUNDS // 4
        assert median(kib[-quarter:]) <= median(kib[quarter : 2 * quarter]) + LEEWAY_KIB, name
