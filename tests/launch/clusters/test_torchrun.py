"""Jobs under PyTorch's torchrun, with no ranks set by hand."""

import json
import os
import re
import signal
import sys

import pytest

from launch.clusters.sightings import BENCH, BYTEPS_CALLS, TORCH_BACKEND, TWO_BY_TWO, bench_shape
from rigs.lab import finish, wait_for, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
C10D = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=host0"]

# Sums until the file that it is given exists.
TORCH_UNTIL = """
import os, sys, torch, torch.distributed as dist, gradsum.torch
dist.init_process_group("gradsum")
print("running as", os.getpid(), flush=True)
while True:
    dist.all_reduce(torch.ones(1 << 18))
    dist.all_reduce(stop := torch.tensor([os.path.exists(sys.argv[1])]))
    if stop:
        break
"""


@pytest.fixture
def lab(netlab, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return netlab(hosts=3)


def output_of(lab, *words, **variables):
    """Neither agent is told its machine's index."""
    agents = [lab.start("torchrun", host, [*TORCHRUN, *C10D, *words], variables) for host in (0, 1)]
    finish(agents, timeout=400)
    return "".join(agent.output for agent in agents)


@pytest.mark.slow
def test_python_is_one_job(lab):
    assert sorted(output_of(lab, sys.executable, "-c", TORCH_BACKEND).splitlines()) == TWO_BY_TWO


def test_a_restart_that_only_one_host_counts_gives_one_job(lab, tmp_path):
    """The other host's agent sees a node waiting, which is no failure of its own."""
    script = """echo "count $GROUP_RANK $TORCHELASTIC_RESTART_COUNT"
        if mkdir "$0/$RANK" 2>/dev/null; then [ "$GROUP_RANK" = 0 ] || exit 1; exec sleep 300; fi
        exec "$@" """
    output = output_of(lab, "--max-restarts=1", "sh", "-c", script, str(tmp_path), *BENCH)
    assert set(re.findall("count (. .)", output)) == {"0 0", "1 0", "1 1"}
    assert bench_shape(output) == (4, 2)


@pytest.mark.parametrize(
    "program",
    ["c", *(pytest.param(each, marks=pytest.mark.slow) for each in ("backend", "byteps"))],
)
def test_the_scheduler_s_address_need_not_be_rank_0_s(lab, program):
    """c10d gives rank 0 to the host whose name sorts first."""
    job = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1}
    job |= {"DMLC_PS_ROOT_URI": "host1", "DMLC_PS_ROOT_PORT": 9000}
    server = lab.start("the server", 2, ["gradsum-server"], job)
    if program == "c":
        assert bench_shape(output_of(lab, *BENCH, **job, GRADSUM_HOST_SCHEDULER=1)) == (4, 2)
    else:
        script = TORCH_BACKEND if program == "backend" else BYTEPS_CALLS
        assert (
            sorted(output_of(lab, sys.executable, "-c", script, **job).splitlines()) == TWO_BY_TWO
        )
    finish([server], timeout=60)


@pytest.mark.parametrize("program", ["c", pytest.param("python", marks=pytest.mark.slow)])
def test_a_persistent_server_carries_bytes_after_a_restart(lab, tmp_path, program):
    job = {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 1, "PYTHONUNBUFFERED": 1}
    job |= {"DMLC_PS_ROOT_URI": "host0", "DMLC_PS_ROOT_PORT": 9000}
    server = lab.start("the server", 2, ["gradsum-server", "--persist"], job)
    words = [sys.executable, "-c", TORCH_UNTIL] if program == "python" else ["scenario", "until"]
    words = [*TORCHRUN, *C10D[1:], "--max-restarts=2", *words, str(tmp_path / "stop")]
    hosting = {"GRADSUM_HOST_SCHEDULER": 1} if program == "c" else {}
    agents = [lab.start("torchrun", host, words, job | hosting) for host in (0, 1)]

    def await_attempt(number):
        wait_until(lambda: all(a.output.count("running as") == number for a in agents), *agents)

    def received():
        return int(lab.netlab("bytes", 2).split()[1])

    await_attempt(1)
    os.kill(int(re.search(r"running as (\d+)", agents[0].output)[1]), signal.SIGKILL)
    await_attempt(2)
    before = received()
    wait_until(lambda: received() > before + (4 << 20), server, *agents, seconds=60)
    (tmp_path / "stop").touch()
    finish(agents, timeout=120)
    wait_until(lambda: "an attempt has finished" in server.errors, server)
    assert re.findall(r"an attempt has (\w+)", server.errors) == ["failed", "finished"]


@pytest.mark.parametrize(
    "words",
    [
        ["scenario", "until"],
        pytest.param([sys.executable, "-c", TORCH_UNTIL], marks=pytest.mark.slow),
    ],
    ids=["c", "python"],
)
def test_the_job_makes_a_secret_that_its_user_s_status_finds(lab, tmp_path, words):
    command = ["--master-addr=host0", *words, str(tmp_path / "stop")]
    agents = [
        lab.start("torchrun", i, [*TORCHRUN, f"--node-rank={i}", *command], {"PYTHONUNBUFFERED": 1})
        for i in (0, 1)
    ]
    wait_until(lambda: all("running as" in agent.output for agent in agents), *agents)
    status = lab.start("status", 0, ["gradsum", "status", "--json", "--interval", "0.1"], {})
    finish([status], timeout=60)
    assert len(json.loads(status.output)["nodes"]) == 2

    (card,) = tmp_path.glob("gradsum-*/*")
    port = re.search(rb"tcp://[^:]+:(\d+)", card.read_bytes())[1].decode()
    place = {"DMLC_NUM_WORKER": 2, "DMLC_PS_ROOT_URI": "host0", "DMLC_PS_ROOT_PORT": port}
    finish([lab.start("status", 0, ["gradsum", "status", "--interval", "0.1"], place)], timeout=60)
    stray = lab.start("a stray server", 2, ["gradsum-server"], place)
    assert wait_for([stray], timeout=60) == [1] and "the job has a secret" in stray.errors
    (tmp_path / "stop").touch()
    finish(agents, timeout=120)
