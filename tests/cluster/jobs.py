"""Jobs on loopback whose every node is started as a BytePS user would start it."""

import contextlib
import os
import random
import re
import select
import signal
import socket
import subprocess
import time
from dataclasses import dataclass, field

from launch.launchers import PATIENCE, Launcher, started

HOST = r"\(host [^)]+\)"


@dataclass
class Job:
    workers: int
    servers: int
    variables: dict[str, object]
    cleanup: contextlib.ExitStack
    nodes: dict[str, Launcher] = field(default_factory=dict)

    def start(self, name, role, *words, **variables):
        variables = self.variables | {"DMLC_ROLE": role} | variables
        self.nodes[name] = self.cleanup.enter_context(started("bpslaunch", *words, **variables))
        return self.nodes[name]

    def start_scheduler(self, **variables):
        return self.start("scheduler", "scheduler", **variables)

    def start_servers(self, **variables):
        for i in range(self.servers):
            self.start(f"server {i}", "server", **variables)

    def start_worker(self, machine, *words, **variables):
        variables = {"DMLC_WORKER_ID": machine} | variables
        return self.start(f"worker {machine}", "worker", "scenario", *words, **variables)

    def start_all(self, *words):
        self.start_scheduler()
        self.start_servers()
        for machine in range(self.workers):
            self.start_worker(machine, *words)
        return self

    def running_ranks(self):
        """The process id of each rank of the scenario "endless", once all have summed."""
        pids = {}
        procs = int(self.variables["BYTEPS_LOCAL_SIZE"])
        for machine in range(self.workers):
            text = read_until(self.nodes[f"worker {machine}"].stdout, "running as", procs)
            pids |= {int(r): int(p) for r, p in re.findall(r"rank (\d+) is running as (\d+)", text)}
        return pids

    def finish(self, but=()):
        """How each node ended. None may leave a process behind."""
        return {name: node.finish() for name, node in self.nodes.items() if name not in but}

    def succeeds(self):
        ends = self.finish()
        assert all(end.returncode == 0 for end in ends.values()), logs(ends)
        size = self.workers * int(self.variables["BYTEPS_LOCAL_SIZE"])
        output = "".join(end.stdout for end in ends.values())
        ranks = re.findall(rf"rank (\d+) of {size}, .*: ok", output)
        assert sorted(map(int, ranks)) == list(range(size))
        return ends

    def fails_with(self, *patterns, but=()):
        ends = self.finish(but)
        for end in ends.values():
            assert end.returncode == 1, logs(ends)
            assert all(re.search(pattern, end.stderr) for pattern in patterns), logs(ends)


class Running:
    """A job whose ranks check every kind of operation, over and over, until finish()."""

    def __init__(self, job, tmp_path, scenario="until"):
        self.job, self.stop = job, tmp_path / "stop"
        self.ranks = job.start_all(scenario, str(self.stop)).running_ranks()

    def signal(self, name, sent):
        server = self.job.nodes.pop(name)
        server.send_signal(sent)
        return server

    def pause(self):
        """Worker 0's words about its next pause."""
        return read_until(self.job.nodes["worker 0"].stderr, "paused for")

    def churn(self, seed, changes, longest_wait=0.1):
        """Servers come and go, often before the last change is over, and in the end all go."""
        dice = random.Random(seed)
        for change in range(changes):
            servers = [name for name in self.job.nodes if name.startswith("server")]
            if dice.random() * 4 > len(servers):
                self.job.start(f"server {change + 100}", "server")
            else:
                self.signal(dice.choice(servers), dice.choice([signal.SIGKILL, signal.SIGTERM]))
            time.sleep(dice.random() * longest_wait)
        for name in [name for name in self.job.nodes if name.startswith("server")]:
            self.signal(name, signal.SIGKILL)

    def finish(self):
        self.stop.touch()
        return self.job.succeeds()


def logs(ends):
    return "\n".join(f"{name} ({end.returncode}): {end.stderr}" for name, end in ends.items())


def read_until(stream, words, times=1):
    text = ""
    while text.count(words) < times or not text.endswith("\n"):
        assert select.select([stream], [], [], PATIENCE)[0], f"no {words!r} in {text!r}"
        more = os.read(stream.fileno(), 65536).decode()
        assert more, f"no {words!r} in {text!r}"
        text += more
    return text


def block_path(lab, one, other):
    """Packets from one host to the other go to a link address that nobody has."""
    neighbour = [lab.address(other), "lladdr", "02:00:00:00:00:01", "dev", "eth0"]
    subprocess.run(["ip", "-n", f"{lab.name}-{one}", "neigh", "replace", *neighbour], check=True)


def open_path(lab, one, other):
    neighbour = [lab.address(other), "dev", "eth0"]
    subprocess.run(["ip", "-n", f"{lab.name}-{one}", "neigh", "del", *neighbour], check=True)


def reserve_port(cleanup):
    """A port that the kernel gives to nobody else, but that a listener can still take."""
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def make_job(cleanup, workers, servers=0, procs=1, **variables):
    common = {
        "DMLC_NUM_WORKER": workers,
        "DMLC_NUM_SERVER": servers,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": reserve_port(cleanup),
        "BYTEPS_LOCAL_SIZE": procs,
        "BYTEPS_FORCE_DISTRIBUTED": int(workers == 1 and servers > 0),
    }
    return Job(workers, servers, common | variables, cleanup)
