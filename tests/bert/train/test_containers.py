"""The trainer's threads and memory follow its container's limits, which these tests make up."""

import os
import re
from pathlib import Path

import pytest

from bert.driver import attempt, job, refusal, succeed, train_command

NAMESPACE = ("unshare", "--map-root-user", "--mount")
OWN_CONTAINER = ("unshare", "--cgroup")
TOO_LARGE = ("--global-batch", 4096, "--micro-batch", 2048, "--seq-len", 512)


@pytest.fixture(autouse=True)
def needs_namespaces():
    if attempt(*NAMESPACE, "--cgroup", "true").returncode != 0:
        pytest.skip("made-up limits need mount and cgroup namespaces, which are refused here")
    if "0::" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("the made-up limits are those of cgroup v2, which this system lacks")


def limited(cores="max", mebibytes=4096):
    script = f"""mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup || exit 9
        echo {cores if cores == "max" else int(cores * 1000)} 1000 >cpu.max
        echo {mebibytes << 20} >memory.max
        cd -; exec env -u OPENBLAS_NUM_THREADS "$@" """
    return [*NAMESPACE, "sh", "-c", script, "sh"]


@pytest.mark.parametrize(
    ("cores", "launcher", "threads"),
    [
        (0.5, [], 1),
        (2, [], 2),
        (2, job(2, 0), 1),
        (2, ["taskset", "--cpu-list", min(os.sched_getaffinity(0))], 1),
    ],
)
def test_threads_follow_the_quota(tmp_path, corpus, cores, launcher, threads):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs two cores")
    log = succeed(*limited(cores), *launcher, *train_command(corpus, tmp_path)).stderr
    assert f"the CPU ({threads} thread" in log


@pytest.mark.parametrize(
    ("launcher", "share"),
    [
        pytest.param([], 400, id="alone"),
        pytest.param(job(2, 0), 200, id="one-container"),
        pytest.param([*job(2, 0), *OWN_CONTAINER], 400, id="two-containers"),
        pytest.param([*job(1, 0, procs=2), *OWN_CONTAINER], 200, id="tasks-of-one-machine"),
    ],
)
def test_ranks_divide_only_the_memory_that_they_share(tmp_path, corpus, launcher, share):
    command = train_command(corpus, tmp_path, *TOO_LARGE)
    message = refusal(*limited(mebibytes=400), *launcher, *command)
    assert int(re.search(r"(\d+) MiB is available", message)[1]) == share * 7 // 8


def test_the_usual_micro_batch_shrinks_to_fit(tmp_path, corpus):
    def micro_batch(mebibytes):
        command = train_command(corpus, tmp_path / str(mebibytes), "--global-batch", 32)
        log = succeed(*limited(mebibytes=mebibytes), *command).stderr
        return int(re.search(r"micro-batches of (\d+)", log)[1])

    assert micro_batch(20) < micro_batch(4096) == 32
