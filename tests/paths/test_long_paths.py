"""Jobs with 100 ms between two sites. Their speed is for benchmarks/paths.py to judge."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from launch.launchers import PATIENCE
from rigs.lab import wait_until
from rigs.sites import move_away

ROUND_TRIP = 0.1


def test_the_window_covers_the_far_site_although_every_worker_has_a_near_one(sitelab):
    lab = sitelab(hosts=5, rate="80mbit")
    move_away(lab, [2, 3], ROUND_TRIP)
    words = ["gradsum-bench", "--bytes", "256K", "--iters", "1", "--warmup", "0"]
    job = lab.start_job(words, 4, variables={"BYTEPS_LOG_LEVEL": "info"})
    job.finish(2 * PATIENCE)
    log = job.scheduler.errors
    megabytes, micros = re.search(r"sum (\S+) MB/s with a round trip of (\d+) us", log).groups()
    assert int(micros) >= ROUND_TRIP * 1e6
    assert int(re.search(r"window (\d+)", log)[1]) >= (float(megabytes) - 0.05) * 1e6 * ROUND_TRIP


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "news"), [("512K", "too long for this job's window"), ("16M", "has joined")]
)
def test_a_far_server_joins_only_a_job_whose_window_covers_it(sitelab, window, news):
    lab = sitelab(hosts=5, rate="80mbit")
    move_away(lab, [4], 4 * ROUND_TRIP)
    words = ["gradsum-bench", "--each", "--json", "--min-time", "600", "--bytes", "256K"]
    job = lab.start_job(words, 3, variables={"GRADSUM_WINDOW_BYTES": window})
    wait_until(lambda: job.workers[0].output, *job.nodes)
    lab.start("a server", 4, ["gradsum-server"], job.variables)
    wait_until(lambda: news in job.scheduler.errors, *job.nodes, seconds=90)
    assert ("has joined" in job.scheduler.errors) == (news == "has joined")


def far_connections(lab):
    """What the kernel says of those of host 0 that use BBR and have carried tensors."""
    lines = subprocess.check_output(["ss", "-N", f"{lab.name}-0", "-tinH"], text=True).splitlines()
    return [line for line in lines if " bbr:" in line and re.search(r"bytes_sent:\d{7}", line)]


@pytest.mark.slow
@pytest.mark.parametrize("encrypts", [0, 1])
def test_a_busy_far_connection_is_paced_and_never_pauses_to_time_its_path(sitelab, encrypts):
    if "bbr" not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text():
        pytest.skip("this kernel has no BBR")
    lab = sitelab(hosts=3, rate="80mbit")
    move_away(lab, [1], ROUND_TRIP)
    words = ["gradsum-bench", "--each", "--json", "--min-time", "600", "--bytes", "16M"]
    job = lab.start_job(words, 2, variables={"GRADSUM_ENCRYPT": encrypts})
    wait_until(lambda: job.workers[0].output, *job.nodes, seconds=90)
    seen, end = [], time.monotonic() + 14  # BBR would pause within ten seconds
    while time.monotonic() < end:
        seen += far_connections(lab)
        time.sleep(0.05)
    assert seen and all(re.search(r"pacing_rate \S+bps/\S+bps", line) for line in seen)
    assert not [line for line in seen if "cwnd_gain:1)" in line]
