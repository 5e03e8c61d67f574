"""A passing fault is a pause: it ends nothing, and the ranks' checks of every result still hold."""

import contextlib
import os
import re
import signal
import subprocess
import time

import pytest

from cluster.jobs import HOST, Running, block_path, open_path, reserve_port
from launch.launchers import wait_until

TIMEOUT = 4


class Hosts:
    """A running job with each node on a host of its own: workers, servers, and the scheduler."""

    def __init__(self, netlab, tmp_path, workers, servers, scenario="until", spares=0, **variables):
        self.lab = netlab(hosts=workers + servers + 1 + spares, rate="100mbit")
        self.stop = tmp_path / "stop"
        variables = {"GRADSUM_TIMEOUT": TIMEOUT} | variables
        words = ["scenario", scenario, str(self.stop)]
        self.job = self.lab.start_job(words, workers, servers, variables=variables)
        self.until(lambda: all("running" in worker.output for worker in self.job.workers))

    def until(self, condition):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: condition() or any(n.process.poll() for n in self.job.nodes))
        assert condition(), [node.errors for node in self.job.nodes]

    def server_counts(self):
        return [int(n) for n in re.findall(r"going on with (\d+)", self.job.scheduler.errors)]

    def pauses(self):
        """On a busy machine, links that are not shaped change their rates at any time."""
        pauses = re.findall(r"paused for .*", self.job.workers[0].errors)
        return [pause for pause in pauses if "now carries" not in pause]

    def finish(self):
        self.stop.touch()
        self.job.finish(timeout=60)


@pytest.fixture
def hosts(netlab, tmp_path):
    return lambda *shape, **options: Hosts(netlab, tmp_path, *shape, **options)


def test_an_outage_just_short_of_the_timeout_ends_nothing(hosts):
    running = hosts(3, 1, "groups-until")

    def cut(host):
        running.lab.netlab("cut", host)
        time.sleep(TIMEOUT - 0.7)
        running.lab.netlab("heal", host)
        time.sleep(1.5)

    # While ranks make a group they wait only for the scheduler, and no data goes silent.
    wait_until(lambda: cut(1) or running.pauses())
    cut(running.job.scheduler.host)
    running.finish()
    assert "go silent" in running.pauses()[0]


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [16, 29])
def test_an_outage_is_outlived_with_the_default_timeout(hosts, seconds):
    running = hosts(3, 0, GRADSUM_TIMEOUT="")
    running.lab.netlab("cut", 1)
    time.sleep(seconds)
    running.lab.netlab("heal", 1)
    running.finish()


def test_resets_of_any_connection_end_nothing(hosts):
    running = hosts(2, 1, "groups-until", GRADSUM_TIMEOUT=600)
    for turn in range(12):
        killed = running.lab.netlab("exec", turn % 4, "ss", "-KtH", "state", "established")
        if not killed and turn == 0:
            pytest.skip("this kernel cannot destroy sockets (CONFIG_INET_DIAG_DESTROY)")
        time.sleep(0.05 * turn)
    running.finish()
    assert running.pauses() and not running.server_counts()


@pytest.mark.sanitize
@pytest.mark.threads
@pytest.mark.parametrize("peer", ["server", "scheduler"])
def test_a_reset_that_only_the_far_end_sees_ends_nothing(new_job, peer):
    job = new_job(2, 1, GRADSUM_TIMEOUT=600)
    port = reserve_port(job.cleanup)
    job.start_scheduler()
    job.start_servers(DMLC_PORT=port)
    for machine in range(2):
        job.start_worker(
            machine,
            "hang-up",
            str(port if peer == "server" else job.variables["DMLC_PS_ROOT_PORT"]),
        )
    log = job.succeeds()["scheduler"].stderr
    assert ("connecting anew" in log) == (peer == "server") and "going on with" not in log


def test_a_job_that_is_suspended_with_full_buffers_goes_on(new_job, tmp_path):
    """The kernel gives up on a connection that takes no data, and knows nothing of suspensions."""
    job = new_job(2, 0, GRADSUM_TIMEOUT=2, GRADSUM_WINDOW_BYTES="128M")
    job.start_scheduler()
    for machine in range(2):
        words = ["gradsum-bench", "--bytes", "128M", "--iters", "12"]
        job.start(f"worker {machine}", "worker", *words, DMLC_WORKER_ID=machine)

    def send_to_all(sent):
        for node in job.nodes.values():
            for pid in node.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, sent)

    def is_stuck():
        send_to_all(signal.SIGSTOP)
        time.sleep(0.1)
        pids = "|".join(str(pid) for node in job.nodes.values() for pid in node.processes())
        sockets = subprocess.run(["ss", "-tnpH"], capture_output=True, text=True, check=True).stdout
        if re.search(rf"^ESTAB +\d+ +\d{{5,}} .*pid=({pids}),", sockets, re.MULTILINE):
            return True
        send_to_all(signal.SIGCONT)
        return False

    wait_until(is_stuck)
    time.sleep(6)
    send_to_all(signal.SIGCONT)
    ends = job.finish()
    assert [end.returncode for end in ends.values()] == [0, 0, 0], ends
    assert "go silent; connecting anew" in ends["scheduler"].stderr


@pytest.mark.sanitize
@pytest.mark.threads
def test_a_stopped_server_is_taken_back_although_the_job_has_no_secret(new_job, tmp_path):
    running = Running(new_job(2, 2, GRADSUM_TIMEOUT=3), tmp_path)
    server = running.job.nodes["server 0"]
    server.send_signal(signal.SIGSTOP)
    assert "was lost: silent for 3 s" in running.pause()

    running.job.start("stranger", "server")
    assert "is beyond this job's" in running.job.nodes.pop("stranger").finish().stderr
    server.send_signal(signal.SIGCONT)
    assert re.search(rf"as server \d {HOST} is back", running.pause())
    assert "goes on without this server for now" in running.finish()["server 0"].stderr


def test_a_server_that_is_cut_off_for_long_is_taken_back(hosts):
    running = hosts(2, 1, GRADSUM_TIMEOUT=2, GRADSUM_SECRET="")
    running.lab.netlab("cut", 2)
    running.until(lambda: running.server_counts() == [0])
    time.sleep(2)  # until the server has given the scheduler's silence up too
    running.lab.netlab("heal", 2)
    running.until(lambda: running.server_counts() == [0, 1])
    running.finish()


def test_servers_that_one_worker_cannot_reach_cost_one_pause_and_come_back(hosts):
    running = hosts(2, 3, GRADSUM_TIMEOUT=2)
    for server in running.job.servers:
        block_path(running.lab, 1, server.host)
    running.until(running.pauses)
    time.sleep(3)  # they are being tried all the while
    [pause] = running.pauses()
    assert re.search(rf"worker 1 {HOST} cannot reach .* \(and 2 more servers\)", pause)
    assert running.server_counts() == [0]
    for server in running.job.servers:
        open_path(running.lab, 1, server.host)
    running.until(lambda: running.server_counts()[-1] == 3)
    running.finish()


def test_a_newcomer_that_a_worker_cannot_reach_costs_no_pause(hosts):
    running = hosts(2, 0, spares=1, GRADSUM_TIMEOUT=2)
    block_path(running.lab, 0, 3)
    newcomer = running.lab.start("a newcomer", 3, ["gradsum-server"], running.job.variables)
    running.until(lambda: "cannot reach" in newcomer.errors)
    assert not running.pauses()
    open_path(running.lab, 0, 3)
    running.until(lambda: running.server_counts() == [1])
    running.finish()


@pytest.mark.slow
def test_a_server_whose_path_carries_only_small_packets_is_dropped(hosts):
    """Connections to it can be made, so reconnecting alone would go on for ever."""
    running = hosts(2, 1, "groups-until", GRADSUM_TIMEOUT=2)
    running.lab.netlab("exec", 2, "ip", "link", "set", "eth0", "gso_max_segs", "1")
    port = ["-n", f"{running.lab.name}-switch", "link", "set", "port2"]
    subprocess.run(["ip", *port, "mtu", "600"], check=True)
    running.until(lambda: running.server_counts()[:1] == [0])
    running.finish()
