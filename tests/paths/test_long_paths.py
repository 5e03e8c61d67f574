"""Jobs with 100 ms between two sites. Their speed is for benchmarks/paths.py to judge."""

import re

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
