"""A cluster on this machine: a network namespace for each host, with a link of a given rate."""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

NETLAB = Path(__file__).resolve().with_name("netlab")


class NetlabError(Exception):
    pass


@functools.cache
def why_unavailable() -> str | None:
    """Why no network can be made here, or None if one can."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    try:
        with Network(hosts=1, rate="1gbit"):
            return None
    except NetlabError as error:
        return str(error)


class Network:
    """A context manager, which leaves no process on its hosts. Several can exist side by side.

    `rate` is every link's, as netlab takes it. Or it is a list of the first hosts' bits a second,
    and the other hosts' links are unshaped."""

    def __init__(self, hosts: int, rate: str | Sequence[float] = "none") -> None:
        self.hosts = hosts
        self.rate = rate
        self.name = f"gradsum{os.getpid()}x{secrets.token_hex(3)}"
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Network":
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.netlab, "down")
            self.netlab("up", self.hosts, self.rate if isinstance(self.rate, str) else "none")
            if not isinstance(self.rate, str):
                self.set_rates(self.rate)
            cleanup.callback(self._kill_processes)
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def command(self, *words: object) -> list[str]:
        """The words that run one of netlab's verbs on this network."""
        return ["env", f"NETLAB={self.name}", str(NETLAB), *map(str, words)]

    def netlab(self, *words: object) -> str:
        """Runs a verb, such as ("cut", 3), and returns its output."""
        done = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            raise NetlabError(f"netlab {words[0]} failed: {done.stderr.strip()}")
        return done.stdout.strip()

    def set_rates(self, bits_per_second: Sequence[float], first_host: int = 0) -> None:
        for host, rate in enumerate(bits_per_second, first_host):
            self.netlab("rate", host, f"{rate / 1e3:.3f}kbit")

    def address(self, host: int) -> str:
        return self.netlab("addr", host)

    def beside(self, host: int) -> list[str]:
        """The words before a launcher that needs a host's link, yet must enter the other hosts."""
        return ["nsenter", f"--net=/run/netns/{self.name}-{host}"]

    def pids(self) -> list[int]:
        """The processes on all hosts."""
        commands = [["ip", "netns", "pids", f"{self.name}-{host}"] for host in range(self.hosts)]
        return [int(pid) for each in commands for pid in subprocess.check_output(each).split()]

    def _kill_processes(self) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
