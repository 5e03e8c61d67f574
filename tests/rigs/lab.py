"""Whole jobs in netlab: each node on a host of its own, and nothing left behind.

with Lab(hosts=7, rate="400mbit") as lab:
    job = lab.start_job(["gradsum-bench", "--json"], workers=4, servers=2)
    job.finish(timeout=60)
    print(job.workers[0].output)

Lab(hosts=4, rate=[400e6, 400e6, 100e6]) gives each of the first hosts its own bits a second, and
leaves the rest unshaped, such as the scheduler's.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2]))

from deploy.cli.compare import mpi as mpi
from deploy.cli.compare.emulation import NetlabError as NetlabError
from deploy.cli.compare.emulation import Network
from deploy.cli.compare.emulation import why_unavailable as why_unavailable
from deploy.cli.compare.methods import bound_seconds as bound_seconds
from deploy.cli.compare.options import at_least as at_least

SCHEDULER_PORT = 9000
SECRET = "lets further servers join"
SSHD = Path("/usr/sbin/sshd")

Variables = Mapping[str, object]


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
    variables: Variables  # that every node has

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


def wait_until(condition: Callable[[], object], *needed: Node, seconds: float = 300) -> None:
    """It gives up, with their logs, if one of the `needed` nodes fails."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline or any(wait_for(needed, 0)):
            finish(needed, timeout=0)
            raise NetlabError(f"waited {seconds:g} s in vain")
        time.sleep(0.2)


class Lab(Network):
    """A network whose processes have logs."""

    def __enter__(self) -> "Lab":
        super().__enter__()
        self._nodes: list[Node] = []
        self._logs = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.cleanup.callback(self._end_nodes)
        return self

    def start(self, name: str, host: int, words: Sequence[str], variables: Variables) -> Node:
        return self._spawn(name, host, self.command("exec", host, *words), variables)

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
            "GRADSUM_SECRET": SECRET,
            **(variables or {}),
        }
        return Job(
            variables=common,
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

    def start_mpi(
        self, words: Sequence[str], workers: int, procs: int, tuning: Mapping[str, str]
    ) -> Node:
        """Open MPI on the first hosts, with MCA parameters such as one of mpi.TUNINGS."""
        last = self.hosts - 1
        mpirun = mpi.mpirun([self.address(host) for host in range(workers)], procs, self._logs)
        variables = mpi.variables(self.command("rsh"), emulated=True, tuning=tuning)
        return self._spawn("mpirun", last, [*self.beside(last), *mpirun, *words], variables)

    def start_sshd(self) -> list[str]:
        """Starts OpenSSH's server on every host, with a new key as its own and as the only one that
        it admits. Returns the ssh command that logs in from beside any host."""
        key, known = self._logs / "key", self._logs / "known_hosts"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        known.write_text("* " + key.with_suffix(".pub").read_text())
        Path("/run/sshd").mkdir(exist_ok=True)
        server = [str(SSHD), "-D", "-e", "-f", "/dev/null", "-h", str(key)]
        server += [f"-oAuthorizedKeysFile={key}.pub", "-oAuthenticationMethods=publickey"]
        server += ["-oStrictModes=no", "-oPidFile=none"]
        server += [f"-oSetEnv=HOME={self._logs}"]  # or logins would run this user's .bashrc
        nodes = [self.start("sshd", host, server, {}) for host in range(self.hosts)]
        wait_until(lambda: all("listening" in node.errors for node in nodes), *nodes)
        client = ["ssh", "-F", "/dev/null", "-i", str(key), f"-oUserKnownHostsFile={known}"]
        return [*client, "-oBatchMode=yes", "-oKexAlgorithms=curve25519-sha256"]

    def _spawn(self, name: str, host: int, words: Sequence[str], variables: Variables) -> Node:
        log = self._logs / str(len(self._nodes))
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            process = subprocess.Popen(
                words,
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self._nodes.append(Node(name, host, process, log))
        return self._nodes[-1]

    def _end_nodes(self) -> None:
        for node in self._nodes:
            node.process.kill()
        wait_for(self._nodes, timeout=30)
