"""Shares follow the links. Those are slow, and their rates far apart, so that a busy machine
changes no outcome."""

import json
import re

import pytest

from rigs.lab import finish, wait_until

MBIT = 1e6


class Repeating:
    """A job that repeats one checked collective, on hosts with these Mbit/s."""

    def __init__(self, netlab, workers, servers, rates, *flags, **variables):
        self.lab = netlab(hosts=len(rates) + 1, rate=[MBIT * rate for rate in rates])
        words = ["gradsum-bench", "--json", "--each", "--min-time", "600", *flags]
        self.job = self.lab.start_job(words, workers, servers, variables=variables)
        self.go_on()

    def iterations(self):
        results = [json.loads(line) for line in self.job.workers[0].output.split("\n")[:-1]]
        assert all(result["verified"] for result in results)
        return len(results)

    def until(self, condition):
        wait_until(condition, *self.job.nodes, seconds=90)

    def go_on(self, count=2):
        wanted = self.iterations() + count
        self.until(lambda: self.iterations() >= wanted)

    def status(self, *flags):
        words = ["gradsum", "status", *flags]
        status = self.lab.start("status", self.job.scheduler.host, words, self.job.variables)
        finish([status], timeout=60)
        return status.output

    def nodes(self):
        """By host."""
        nodes = json.loads(self.status("--json"))["nodes"]
        return {int(node["host"].removeprefix("host")): node for node in nodes}


def test_a_slow_server_gets_less_and_a_hopeless_one_nothing(netlab):
    rates = [80, 80, 80, 20, 0.8]
    running = Repeating(netlab, 3, 2, rates, "--bytes", "1M")
    nodes = running.nodes()
    for host, rate in enumerate(rates[:4]):
        assert nodes[host]["link_bytes_per_s"] * 8 / MBIT == pytest.approx(rate, rel=0.5)
    assert nodes[3]["share"] == pytest.approx(1 / 9.25, rel=0.6)
    assert nodes[4]["share"] == 0
    assert [host for host, node in nodes.items() if node["limits"]] == [3]
    for text in (running.status(), running.job.scheduler.errors):
        assert re.search(r"\(host host3\) limits the job, .* \(host host4\) gets no share", text)


def test_shares_follow_a_link_that_falls_and_recovers(netlab):
    running = Repeating(netlab, 3, 2, [80] * 5, "--bytes", "2M")
    for rate, has_followed in ((8, lambda share: share < 0.1), (80, lambda share: share > 0.2)):
        running.lab.set_rates([rate * MBIT], 4)
        running.until(lambda check=has_followed: check(running.nodes()[4]["share"]))
        running.go_on()
    assert re.search(r"\(host host4\) now carries .* new shares", running.job.scheduler.errors)


def test_a_server_that_joins_is_measured_before_it_gets_a_share(netlab):
    running = Repeating(netlab, 3, 0, [80, 80, 80, 80, 80], "--bytes", "1M")
    running.lab.set_rates([0.8 * MBIT], 4)
    running.lab.start("a server", 4, ["gradsum-server"], running.job.variables)
    running.until(lambda: "has joined" in running.job.scheduler.errors)
    assert running.nodes()[4]["share"] == 0
    running.lab.start("a server", 3, ["gradsum-server"], running.job.variables)
    running.until(lambda: running.job.scheduler.errors.count("has joined") == 2)
    assert running.nodes()[3]["share"] > 0.1
    running.go_on()


def test_a_lone_machine_avoids_its_slow_server(netlab):
    nodes = Repeating(netlab, 1, 2, [80, 80, 4], "--bytes", "1M").nodes()
    assert (nodes[1]["share"], nodes[2]["share"]) == (1, 0)


def test_shares_follow_the_links_while_a_machine_is_idle(netlab):
    lab = netlab(hosts=6, rate="80mbit")
    job = lab.start_job(["scenario", "all-but-one"], 4, 1)
    wait_until(lambda: "running" in job.workers[0].output, *job.nodes)
    lab.set_rates([8 * MBIT], 4)
    wait_until(lambda: "(host host4) now carries" in job.scheduler.errors, *job.nodes, seconds=90)
