"""GRADSUM_WORKER_SHARE=nccl, against the doubles."""

import json
import re
from collections import Counter

import pytest

from gpu.jobs import Layout
from rigs.lab import wait_until

pytestmark = pytest.mark.usefixtures("gpu_doubles")

# Small tensors have several partitions, and are too large to do without NCCL.
SHARED = {
    "GRADSUM_WORKER_SHARE": "nccl",
    "BYTEPS_PARTITION_BYTES": "16K",
    "GRADSUM_CHUNK_BYTES": "1K",
    "GRADSUM_WINDOW_BYTES": "16K",
    "BYTEPS_SCHEDULING_CREDIT": 2,
    "GRADSUM_STALL_TIMEOUT": 60,
}
SIZE = 1 << 20
BENCH = ("gradsum-bench", "--device", "cuda", "--bytes", str(SIZE), "--json", "--warmup=0")


def bytes_by_call(folder):
    """Over all ranks."""
    totals = Counter()
    for trace in folder.glob("*.trace"):
        for name, size in re.findall(r"(\S+) (\d+)\n", trace.read_text()):
            totals[name] += int(size)
    return totals


@pytest.mark.parametrize(
    "layout", [Layout(3, 2, servers=1), Layout(3, 1), Layout(3, 1, servers=2)], ids=str
)
def test_every_type_is_summed_whatever_order_ranks_start_in(layout):
    layout.succeed("gpu-scenario", "shared", **SHARED)


@pytest.mark.parametrize("scenario", ["crossed", "opposed", "chains"])
@pytest.mark.parametrize("layout", [Layout(3, 1, servers=1), Layout(2, 2)], ids=str)
def test_no_wait_wedges_a_gpu_with_one_short_queue(layout, scenario):
    layout.succeed("gpu-scenario", scenario, GPU_DOUBLE_ONE_QUEUE=16, **SHARED)


@pytest.mark.parametrize("named", [(), ("--named",)], ids=["allreduce", "named"])
def test_without_spares_the_job_is_nccl(tmp_path, named):
    Layout(2, 2).succeed(
        *BENCH, *named, "--iters=2", GRADSUM_WORKER_SHARE="nccl", GPU_DOUBLE_TRACE=tmp_path
    )
    moved = bytes_by_call(tmp_path)
    assert moved["ncclAllReduce"] == 4 * 2 * SIZE
    assert moved["ncclReduceScatter"] == moved["ncclAllGather"] == 0


def test_nccl_takes_over_from_a_killed_server_and_hands_back_to_a_new_one(netlab, tmp_path):
    lab = netlab(hosts=6, rate="80mbit")
    variables = {"GRADSUM_WORKER_SHARE": "nccl", "GPU_DOUBLE_TRACE": tmp_path}
    words = [
        "sh",
        "-c",
        'NCCL_HOSTID=$DMLC_WORKER_ID exec "$@"',
        "sh",
        *BENCH,
        "--each",
        "--min-time=600",
    ]
    job = lab.start_job(words, 3, 1, variables=variables)

    def latest_part_of_nccl():
        calls = re.findall(
            r"ncclAllReduce (\d+)\n",
            "".join(trace.read_text() for trace in sorted(tmp_path.glob("*.trace"))[:1]),
        )
        return int(calls[-1]) / SIZE if calls else 0

    def results():
        return [json.loads(line) for line in job.workers[0].output.split("\n")[:-1]]

    def go_on_until(condition):
        wait_until(condition, *job.workers, seconds=90)
        done = len(results())
        wait_until(lambda: len(results()) > done + 1, *job.workers, seconds=90)

    go_on_until(lambda: 0.3 < latest_part_of_nccl() < 0.95)
    job.servers[0].process.kill()
    go_on_until(lambda: latest_part_of_nccl() == 1)
    lab.start("a server", 5, ["gradsum-server"], job.variables)
    go_on_until(lambda: 0.3 < latest_part_of_nccl() < 0.95)
    assert all(result["verified"] for result in results())


@pytest.mark.parametrize("layout", [Layout(2, 1), Layout(2, 2)], ids=str)
def test_no_stream_goes_on_with_a_wrong_sum_when_a_rank_dies(tmp_path, layout):
    for log in layout.last_words(tmp_path, "gpu-scenario", "death", **SHARED):
        assert f"worker {layout.ranks - 1} " in log and "was lost" in log


def test_machine_that_aborts_nccl_first_gives_the_others_no_wrong_sum():
    script = '[ $RANK != 1 ] || export GPU_DOUBLE_STICKS_IN_CALL=2; exec "$@"'
    result = Layout(2, 1).attempt("gpu-scenario", "early-abort", script=script, **SHARED)
    assert result.returncode == 1, result.stderr
    assert "aborted: the news came early" in result.stderr


def test_ranks_that_disagree_find_out():
    script = '[ $RANK != 1 ] || set -- "$@" --op broadcast; exec "$@"'
    result = Layout(2, 1).attempt(*BENCH, script=script, **SHARED)
    assert result.returncode == 1
    assert "broadcast" in result.stderr and "allreduce" in result.stderr


def test_nodes_that_choose_different_modes_are_refused():
    script = '[ $RANK != 1 ] || export GRADSUM_WORKER_SHARE=cpu; exec "$@"'
    result = Layout(2, 1).attempt(*BENCH, script=script, **SHARED)
    assert re.search(
        "WORKER_SHARE=(cpu, but another node has nccl|nccl, but another node has cpu)",
        result.stderr,
    )
