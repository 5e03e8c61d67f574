"""Whole jobs in netlab: each node on a host of its own, and nothing left behind.

with Lab(hosts=7, rate="400mbit") as lab:
    job = lab.start_job(["gradsum-bench", "--json"], workers=4, servers=2)
    job.finish(timeout=60)
    print(job.workers[0].output)
"""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

NETLAB = Path(__file__).resolve().with_name("netlab")
SCHEDULER_PORT = 9000

Variables = Mapping[str, object]


@functools.cache
def why_unavailable() -> str | None:
    """Why no lab can be made here, or None if one can."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    try:
        with Lab(hosts=1, rate="1gbit"):
            return None
    except NetlabError as error:
        return str(error)


class NetlabError(Exception):
    pass


@dataclass
class Node:
    """A command on a host. `process` is the command itself, not a wrapper."""

    name: str
    host: int
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def output(self) -> str:
        return self.log.with_suffix(".out").read_text(errors="replace")

    @property
    def errors(self) -> str:
        return self.log.with_suffix(".err").read_text(errors="replace")


@dataclass
class Job:
    workers: list[Node]
    servers: list[Node]
    scheduler: Node

    @property
    def nodes(self) -> list[Node]:
        return [*self.workers, *self.servers, self.scheduler]

    def wait(self, timeout: float) -> list[int | None]:
        """The exit status of each of `nodes`, or None for one that outlasts the timeout."""
        return wait_for(self.nodes, timeout)

    def finish(self, timeout: float) -> None:
        finish(self.nodes, timeout)


def wait_for(nodes: Sequence[Node], timeout: float) -> list[int | None]:
    deadline = time.monotonic() + timeout
    for node in nodes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            node.process.wait(max(0, deadline - time.monotonic()))
    return [node.process.poll() for node in nodes]


def finish(nodes: Sequence[Node], timeout: float) -> None:
    """Waits for the nodes. Unless all exit with 0, it raises an error that holds their logs."""
    statuses = wait_for(nodes, timeout)
    if any(status != 0 for status in statuses):
        raise NetlabError(
            "\n".join(
                f"{node.name}: {'still running' if status is None else f'status {status}'}\n"
                + node.errors
                for node, status in zip(nodes, statuses, strict=True)
            )
        )


class Lab:
    """A context manager. Its name is unique, so labs can exist side by side."""

    def __init__(self, hosts: int, rate: str = "none") -> None:
        self.hosts = hosts
        self.rate = rate
        self.name = f"gradsum{os.getpid()}x{secrets.token_hex(3)}"
        self._nodes: list[Node] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._logs = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            cleanup.callback(self.netlab, "down")
            self.netlab("up", self.hosts, self.rate)
            cleanup.callback(self._kill_processes)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def netlab(self, *words: object) -> str:
        """Runs one of netlab's verbs on this lab, such as ("cut", 3), and returns its output."""
        done = subprocess.run(
            [NETLAB, *map(str, words)],
            env=self._environment({}),
            capture_output=True,
            text=True,
            timeout=120,
        )
        if done.returncode != 0:
            raise NetlabError(f"netlab {words[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def address(self, host: int) -> str:
        return self.netlab("addr", host)

    def pids(self) -> list[int]:
        """The processes on all of this lab's hosts."""
        commands = [["ip", "netns", "pids", f"{self.name}-{host}"] for host in range(self.hosts)]
        return [int(pid) for each in commands for pid in subprocess.check_output(each).split()]

    def start(self, name: str, host: int, words: Sequence[str], variables: Variables) -> Node:
        return self._spawn(name, host, [str(NETLAB), "exec", str(host), *words], variables)

    def start_job(
        self,
        words: Sequence[str],
        workers: int,
        servers: int = 0,
        procs: int = 1,
        variables: Variables | None = None,
    ) -> Job:
        """The workers take the first hosts, then come the servers, and then the scheduler."""
        last = workers + servers
        if last >= self.hosts:
            raise NetlabError(f"this job needs {last + 1} hosts, but the lab has {self.hosts}")
        common = {
            "DMLC_NUM_WORKER": workers,
            "DMLC_NUM_SERVER": servers,
            "DMLC_PS_ROOT_URI": self.address(last),
            "DMLC_PS_ROOT_PORT": SCHEDULER_PORT,
            "BYTEPS_LOCAL_SIZE": procs,
            "BYTEPS_FORCE_DISTRIBUTED": int(workers == 1 and servers > 0),
            **(variables or {}),
        }
        return Job(
            scheduler=self.start("the scheduler", last, ["gradsum-scheduler"], common),
            servers=[
                self.start(f"the server on host{host}", host, ["gradsum-server"], common)
                for host in range(workers, last)
            ],
            workers=[
                self.start(
                    f"worker {i}", i, ["gradsum-worker", *words], {**common, "DMLC_WORKER_ID": i}
                )
                for i in range(workers)
            ],
        )

    def start_mpi_ring(self, words: Sequence[str], workers: int, procs: int = 1) -> Node:
        """Open MPI on the first hosts, held to its ring, which is its best on slow links."""
        parameters = {
            "plm_rsh_agent": f"{NETLAB} rsh",
            "plm_rsh_no_tree_spawn": "1",
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "mpi_yield_when_idle": "1",
            "coll_tuned_use_dynamic_rules": "1",
            "coll_tuned_allreduce_algorithm": "4",
        }
        slots = ",".join(f"{self.address(host)}:{procs}" for host in range(workers))
        # mpirun takes only the last host's network: it must see every host's /dev/shm to enter it.
        enter = ["nsenter", f"--net=/run/netns/{self.name}-{self.hosts - 1}"]
        mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", slots]
        variables = {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
        return self._spawn("mpirun", self.hosts - 1, [*enter, *mpirun, *words], variables)

    def _environment(self, variables: Variables) -> dict[str, str]:
        return os.environ | {"NETLAB": self.name} | {k: str(v) for k, v in variables.items()}

    def _spawn(self, name: str, host: int, words: Sequence[str], variables: Variables) -> Node:
        log = self._logs / str(len(self._nodes))
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            process = subprocess.Popen(
                words,
                env=self._environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self._nodes.append(Node(name, host, process, log))
        return self._nodes[-1]

    def _kill_processes(self) -> None:
        for node in self._nodes:
            node.process.kill()
        wait_for(self._nodes, timeout=30)
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
