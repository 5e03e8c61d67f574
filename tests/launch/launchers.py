"""Starts launchers, and finds whatever they leave behind by a mark in its environment."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PATIENCE = 300 if "TSAN_OPTIONS" in os.environ else 60

# Each line is one write, so that processes do not interleave.
PRINT_ENVIRONMENT = [
    sys.executable,
    "-c",
    "import json, os; os.write(1, json.dumps({k: v for k, v in os.environ.items() if any(part in k"
    " for part in 'RANK SIZE DMLC MASTER _KEY VISIBLE FORCE UNBUFFERED'.split())}"
    " | {'cpus': sorted(os.sched_getaffinity(0))}).encode() + b'\\n')",
]


def wait_until(condition: Callable[[], object], seconds: float = PATIENCE) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Launcher(subprocess.Popen[str]):
    """A command in a session of its own, on a machine whose GPUs are only those of the double."""

    def __init__(self, words: list[str], variables: dict[str, object]) -> None:
        self.mark = uuid.uuid4().hex
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.endswith("VISIBLE_DEVICES") and not name.startswith("MASTER_")
        }
        ours = {
            "GRADSUM_TEST_MARK": self.mark,
            "LD_LIBRARY_PATH": Path(os.environ["GRADSUM_BUILD"], "tests", "launch"),
        }
        super().__init__(
            words,
            env=inherited | {name: str(value) for name, value in (ours | variables).items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def processes(self) -> dict[int, str]:
        """The names of the living processes that came from this one, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def wait_for(self, name: str, count: int) -> None:
        wait_until(lambda: list(self.processes().values()).count(name) == count)

    def finish(self) -> subprocess.CompletedProcess[str]:
        output, errors = self.communicate(timeout=PATIENCE)
        wait_until(lambda: not self.processes())
        return subprocess.CompletedProcess(self.args, self.returncode, output, errors)


@contextlib.contextmanager
def started(*words: str, **variables: object) -> Iterator[Launcher]:
    with Launcher(list(words), variables) as launcher:
        try:
            yield launcher
        finally:
            for pid in launcher.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def run(*words: str, **variables: Any) -> subprocess.CompletedProcess[str]:
    with started(*words, **variables) as launcher:
        return launcher.finish()


def environments(*words: str, **variables: Any) -> list[dict[str, Any]]:
    """What each process that the launcher starts can see, in the order of their ranks."""
    done = run(*words, *PRINT_ENVIRONMENT, **variables)
    assert done.returncode == 0, done.stderr
    seen = [json.loads(line) for line in done.stdout.splitlines()]
    return sorted(seen, key=lambda each: int(each.get("RANK", each["LOCAL_RANK"])))
