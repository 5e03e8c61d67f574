import json
import subprocess
from pathlib import Path

import pytest

from rigs.lab import Lab, NetlabError


def test_a_job_runs_with_each_node_on_its_own_link(netlab):
    lab = netlab(hosts=4, rate="1gbit")
    job = lab.start_job(["gradsum-bench", "--bytes", "1M", "--json"], workers=2, servers=1, procs=2)
    job.finish(timeout=120)
    result = json.loads(job.workers[0].output)
    assert (result["ranks"], result["local_size"], result["verified"]) == (4, 2, True)
    sent, received = map(int, lab.netlab("bytes", job.servers[0].host).split())
    assert min(sent, received) > result["iters"] << 20


def test_each_host_can_have_its_own_rate_and_the_others_are_unshaped(netlab):
    lab = netlab(hosts=3, rate=[400e6, 2.5e6])
    rates = [
        lab.netlab("exec", host, "tc", "-j", "qdisc", "show", "dev", "eth0") for host in range(3)
    ]
    assert [json.loads(each)[0]["options"].get("rate") for each in rates] == [50e6, 312_500, None]


def test_a_lab_is_torn_down_after_a_failure(netlab):
    with pytest.raises(NetlabError, match="worker 0: still running"), Lab(hosts=2) as lab:
        job = lab.start_job(["sleep", "300"], workers=1)
        job.finish(timeout=0.5)
    assert None not in job.wait(timeout=0)
    assert lab.name not in subprocess.check_output(["ip", "netns", "list"], text=True)
    assert not list(Path("/dev/shm").glob(f"*{lab.name}*"))
