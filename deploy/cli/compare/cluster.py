"""The machines of a comparison, real or emulated, and how commands reach them."""

import contextlib
import os
import secrets
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from . import Failure, mpi
from .emulation import Network, why_unavailable

SSH = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=10"]
JOB_PREFIXES = ("DMLC_", "BYTEPS_", "GRADSUM_", "PS_")
THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")

FACTS = {
    "name": "hostname",
    "kernel": "uname -sr",
    "boot_id": "cat /proc/sys/kernel/random/boot_id",
    "cores": "nproc",
    "cpu": "sed -n 's/^model name[^:]*: //p' /proc/cpuinfo",
    "gpu": "nvidia-smi --query-gpu=name --format=csv,noheader",
    "tcp_congestion": "{ ip route | sed -n 's/.*congctl //p'; "
    "cat /proc/sys/net/ipv4/tcp_congestion_control; }",
}


@dataclass(frozen=True)
class Shape:
    workers: int
    servers: int
    procs: int
    uneven: bool = False  # some emulated links have been slowed down

    @property
    def processes(self) -> int:
        return self.workers * self.procs

    def __str__(self) -> str:
        procs = f"x{self.procs}" if self.procs > 1 else ""
        return f"{self.workers}+{self.servers}{procs}" + " uneven" * self.uneven


@dataclass(frozen=True)
class Rates:
    """The bits a second of each machine's link."""

    workers: list[float]
    servers: list[float]

    def made_uneven(self) -> "Rates":
        """The last worker falls to 3/4, half of the spare machines to 1/2, and the rest to 1/4."""
        half = len(self.servers) / 2
        servers = [rate / (2 if i < half else 4) for i, rate in enumerate(self.servers)]
        return Rates([*self.workers[:-1], self.workers[-1] * 3 / 4], servers)


@dataclass
class Cluster:
    workers: list[str]
    servers: list[str]
    ssh: list[str]
    scheduler_address: str | None = None
    network: Network | None = None
    rates: Rates | None = None  # if they are known
    variables: dict[str, str] = field(default_factory=dict)  # for every run
    folder: Path = Path()  # for host files; set by opened(), as is the next
    scratch: str = ""  # a folder that each worker has

    def shell(self, host: str, line: str, feed: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                [*self.ssh, host, line], input=feed, capture_output=True, timeout=120
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Failure(f"cannot reach {host}: {error}") from None
        if done.returncode != 0:
            raise Failure(f"on {host}: {done.stderr.decode(errors='replace').strip() or line}")
        return done.stdout

    def on_each(self, hosts: Sequence[str], line: str, feed: bytes = b"") -> list[bytes]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda host: self.shell(host, line, feed), hosts))

    def describe(self) -> list[dict[str, str]]:
        line = "; ".join(f'echo "$({each} 2>/dev/null | head -n 1)"' for each in FACTS.values())
        hosts = self.workers + self.servers
        return [
            dict(zip(FACTS, answer.decode().splitlines()[-len(FACTS) :], strict=True), host=host)
            for host, answer in zip(hosts, self.on_each(hosts, line), strict=True)
        ]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        prefix = f"gradsum-compare-{os.getpid()}-"
        self.scratch = f"/tmp/{prefix}{secrets.token_hex(8)}"
        with tempfile.TemporaryDirectory(prefix=prefix) as folder:
            self.folder = Path(folder)
            for name, hosts in (("workers", self.workers), ("servers", self.servers)):
                (self.folder / name).write_text("".join(host + "\n" for host in hosts))
            try:
                self.on_each(self.workers, f"mkdir -p -m 700 {self.scratch}")
                yield
            finally:
                with ThreadPoolExecutor(8) as pool:  # a host that is gone keeps no other waiting
                    for host in self.workers:
                        pool.submit(self.shell, host, f"rm -rf {self.scratch}")

    def gradsum_run_on(self, number: int) -> list[str]:
        """For one process on one host. They are numbered from the workers on."""
        path = self.folder / f"host-{number}"
        path.write_text((self.workers + self.servers)[number] + "\n")
        return [*self._gradsum_run(path), "--procs", "1", "--"]

    def _gradsum_run(self, workers: Path) -> list[str]:
        return ["gradsum", "run", "--ssh", shlex.join(self.ssh), "--worker-hostfile", str(workers)]

    def gradsum_run(self, workers: int, servers: int, procs: int | None) -> list[str]:
        words = [*self._gradsum_run(self.folder / "workers"), "--workers", str(workers)]
        words += ["--server-hostfile", str(self.folder / "servers"), "--servers", str(servers)]
        words += ["--procs", str(procs)] if procs else []
        words += ["--scheduler-address", self.scheduler_address] if self.scheduler_address else []
        threads = [name for name in THREADS if name in self.variables or name in os.environ]
        return [*words, *(["--env", *threads] if threads else []), "--"]

    def mpirun(self, shape: Shape, tuning: str) -> tuple[list[str], dict[str, str]]:
        """The words, and the variables that they need. The user's own OMPI_MCA_* prevail."""
        ours = mpi.variables(self.ssh, self.network is not None, mpi.TUNINGS[tuning])
        variables = {name: value for name, value in ours.items() if name not in os.environ}
        variables["DMLC_PS_ROOT_URI"] = self.scheduler_address or self.workers[0].split("@")[-1]
        words = self.network.beside(self.network.hosts - 1) if self.network else []
        words += mpi.mpirun(self.workers[: shape.workers], shape.procs, self.folder)
        for name in os.environ | self.variables | variables:
            if name.startswith(JOB_PREFIXES) or name in ("PATH", "LD_LIBRARY_PATH", *THREADS):
                words += ["-x", name]
        return words, variables


def read_hosts(path: Path) -> list[tuple[str, int]]:
    """Each host's login, and its slots or 0."""
    words = ["gradsum", "hosts", "--", str(path)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    if done.returncode != 0:
        raise Failure(done.stderr.strip().removeprefix("gradsum: "))
    hosts = []
    for login, *rest in map(str.split, done.stdout.splitlines()):
        keys = dict(each.split("=") for each in rest)
        if keys.get("port", "22") != "22":
            raise Failure(
                f"{path} gives {login} a port, which Open MPI needs too; put it in --ssh or in "
                "ssh's configuration"
            )
        hosts.append((login, int(keys.get("slots", 0))))
    return hosts


@contextlib.contextmanager
def emulated(shape: Shape, rates: Rates) -> Iterator[Cluster]:
    """One more host than the shape's is for mpirun."""
    if reason := why_unavailable():
        raise Failure(
            f"cannot emulate a cluster: {reason}. Run it as root on Linux with iproute2, or name "
            "real machines with --worker-hostfile"
        )
    count = shape.workers + shape.servers
    with Network(count + 1, rates.workers + rates.servers) as network:
        hosts = [network.address(host) for host in range(count)]
        workers, servers = hosts[: shape.workers], hosts[shape.workers :]
        cluster = Cluster(workers, servers, network.command("rsh"), network=network, rates=rates)
        # Or a smaller job's machines would be larger ones.
        if not any(name in os.environ for name in THREADS):
            cores = len(os.sched_getaffinity(0))
            cluster.variables[THREADS[0]] = str(max(1, cores // shape.processes))
        yield cluster
