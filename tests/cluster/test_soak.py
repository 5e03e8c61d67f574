"""Ten minutes of servers that come and go leave nothing behind in the nodes that stay."""

import contextlib
import os
import re
import select
import time
from pathlib import Path

import pytest

from cluster.jobs import Running
from launch.launchers import wait_until
from rigs.lab import SECRET

SECONDS = int(os.environ.get("GRADSUM_TEST_SOAK_SECONDS", 600))
LEEWAY_KIB = 256


def descriptors(pids):
    return {name: len(os.listdir(f"/proc/{pid}/fd")) for name, pid in pids.items()}


def memory(pid):
    """The KiB that a process has written to, whether or not it shares them."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status)))


def save_logs(job, folder):
    """A node would stop at a full pipe."""
    for name, node in job.nodes.items():
        with (folder / f"{name}.log").open("ab") as log:
            while select.select([node.stderr], [], [], 0)[0]:
                assert log.write(os.read(node.stderr.fileno(), 65536)), f"{name} has ended"


def churn_and_settle(running, seed):
    """This round's servers end with it."""
    job, lasting = running.job, running.job.cleanup
    with contextlib.ExitStack() as job.cleanup:
        running.churn(seed, changes=40, longest_wait=0.6)
    job.cleanup = lasting
    time.sleep(3)


@pytest.mark.slow
def test_memory_and_descriptors_stay_flat_under_churn(new_job, tmp_path):
    # A small window, so that every ring has been written all over by the time it is measured.
    job = new_job(2, 0, 2, GRADSUM_WINDOW_BYTES="256K", GRADSUM_TIMEOUT=60, GRADSUM_SECRET=SECRET)
    running = Running(job, tmp_path, "paced")
    job.start("lasting server", "server")
    running.pause()
    time.sleep(3)
    pids = {f"rank {rank}": pid for rank, pid in running.ranks.items()}
    pids |= {name: job.nodes[name].pid for name in ("scheduler", "lasting server")}
    at_first = descriptors(pids)

    samples = {name: [] for name in pids}
    deadline, rounds = time.monotonic() + SECONDS, 0
    while time.monotonic() < deadline or rounds < 4:
        churn_and_settle(running, seed=(rounds := rounds + 1))
        save_logs(job, tmp_path)
        wait_until(lambda: descriptors(pids) == at_first)
        for name, pid in pids.items():
            samples[name].append(memory(pid))

    sums = int(re.search(r"checked (\d+) sums", running.finish()["worker 0"].stdout)[1])
    epochs = (tmp_path / "scheduler.log").read_text().count("going on with")
    print(f"\n{rounds} rounds, {epochs} changes of servers, {sums} sums checked by each rank")
    for name, kib in samples.items():
        print(f"{name}: {at_first[name]} descriptors; KiB after each round: {kib}")
    assert epochs > 10 * rounds and sums > 10 * rounds

    # Allocators take the first quarter to find their size.
    for name, kib in samples.items():
        quarter = rounds // 4
        assert max(kib[-quarter:]) <= max(kib[quarter : 2 * quarter]) + LEEWAY_KIB, name
