"""gradsum compare on machines that it does not make: their check, their GPUs and the bench.

The hosts are loopback addresses, and a script takes ssh's place."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from deploy.cli.compare import Failure, bench, fabric, launch, table
from deploy.cli.compare.cluster import Rates

from compare.comparisons import QUICK, compare, methods_of, written
from launch.launchers import run, started

SHORT = [*QUICK, "--wires", "exact", "--scaling", "--bench-bytes", "64K"]


def hosts(workers, spares=0, quirks=""):
    """The options for hosts from 127.0.0.1 on. `quirks` are cases of a shell's `case $host`."""
    addresses = [f"127.0.0.{number + 1}\n" for number in range(workers + spares)]
    Path("workers").write_text("".join(addresses[:workers]))
    Path("spares").write_text("".join(addresses[workers:]))
    Path("ssh").write_text(f'case $1 in {quirks} esac\nNCCL_HOSTID=$1 exec sh -c "$2"\n')
    ssh = shlex.join(["sh", str(Path("ssh").absolute())])
    return ["--worker-hostfile", "workers", "--server-hostfile", "spares", "--ssh", ssh]


def stopped_early(*words, **variables):
    done = run("gradsum", "compare", *words, **variables)
    assert done.returncode == 1 and not Path("comparison/results.json").exists()
    assert not list(Path("comparison/logs").glob("*exact*"))
    return done.stderr


def test_every_host_that_fails_its_check_is_named_with_the_cause():
    quirks = "*.2) ulimit -n 60;; *.3) echo No route to host >&2; exit 255;;"
    errors = stopped_early(*hosts(2, 2, quirks), "--data", "absent")
    assert "3 of 4 hosts failed the check:" in errors
    assert f"\n  127.0.0.1: {Path.cwd()}/absent holds no corpus" in errors
    assert "\n  127.0.0.2: open files are limited to 60" in errors
    assert re.search(
        r"\n  127.0.0.3: .* could not be started; .* It said: No route to host", errors
    )


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ([], "127.0.0.1 has 2"),
        pytest.param(["--procs", "2"], "each worker is to run 2 processes", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_lacks_a_gpu_is_named(options, wanted):
    words = hosts(2, quirks="*.2) export CUDA_VISIBLE_DEVICES=0;;")
    errors = stopped_early(*words, *options, GRADSUM_TEST_GPUS=2)
    assert f"127.0.0.2 has 1 GPUs, but {wanted}; check nvidia-smi" in errors


def in_lab(lab, workers):
    """The command for a lab's hosts, beside the last of which it runs."""
    addresses = [f"{lab.address(host)}\n" for host in range(lab.hosts - 1)]
    Path("workers").write_text("".join(addresses[:workers]))
    Path("spares").write_text("".join(addresses[workers:]))
    words = [*lab.beside(lab.hosts - 1), "gradsum", "compare", *SHORT, "--comms", "gradsum"]
    words += ["--worker-hostfile", "workers", "--server-hostfile", "spares"]
    return [*words, "--ssh", shlex.join(lab.command("rsh"))]


@pytest.mark.slow
@pytest.mark.parametrize(("far", "name"), [(2, "host2"), (3, "host3")], ids=["worker", "spare"])
def test_a_broken_path_stops_the_comparison_and_its_host_is_named(netlab, far, name):
    lab = netlab(hosts=5)
    subprocess.run(
        [*lab.beside(1), "ip", "route", "add", "blackhole", lab.address(far)], check=True
    )
    words = ["env", "GRADSUM_TIMEOUT=5", *in_lab(lab, 3)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert done.returncode == 1 and not Path("comparison/results.json").exists()
    assert re.search(f"the check of the links failed: .*{name}", done.stderr), done.stderr


@pytest.mark.slow
def test_a_slow_link_is_named_and_sets_the_bound(netlab):
    lab = netlab(hosts=4, rate="100mbit")
    lab.netlab("rate", 1, "20mbit")
    text, results = compare(*in_lab(lab, 3))
    assert f"{lab.address(1)} has a slow link" in text
    assert results["cluster"]["bits_per_s"]["workers"][1] == pytest.approx(20e6, rel=0.3)
    assert text.count("worker 1 (host host1) limits the job") == 1


def links(*lines):
    machines = [
        {"host": f"root@{name}", "name": name, "gpus": 8, "nominal_bits_per_s": 3200e9}
        for name in "abcde"
    ]
    fabric.read_links(machines, 3, "\n".join(f"[worker 0 on a] {line}" for line in lines))
    return machines


LINKS = [
    f"link     {node} uses RDMA, and the shares count on {rate} Gbit/s"
    for node, rate in [
        ("worker 0 (host a)", "1.2e+03"),
        ("worker 8 (host b)", 300),
        ("worker 16 (host c)", "1.2e+03"),
        ("server 0 (host e)", 390),
    ]
]


def test_links_are_matched_with_their_hosts_and_slow_ones_are_named():
    machines = links(*LINKS, "link     server 1 (host d) gets no share; the scheduler's log")
    found = {"hosts": machines, "slow": fabric.slow_hosts(machines[:3])}
    assert list(table.describe_fabric(found | {"advised_worker_share": "nccl"})) == [
        "gradsum uses RDMA, and measured the links at 300 Gbit/s to 1200 Gbit/s.",
        "root@b has a slow link, of 300 Gbit/s.",
        "root@d gets no share: its link is too slow, or is a worker's.",
        "gradsum doctor advises GRADSUM_WORKER_SHARE=nccl.",
    ]
    assert fabric.rates_of(found, 3) == Rates([3200e9] * 3, [0, 3200e9])


def test_a_job_that_loses_rdma_or_a_spare_machine_stops_the_comparison():
    cause = "the job uses TCP and not RDMA, as server 1 (host d) may lock only 64 KiB"
    with pytest.raises(Failure, match=r"\(host d\) may lock only 64 KiB. .* DMLC_ENABLE_RDMA=0"):
        links(f"gradsum: {cause}", *LINKS)
    with pytest.raises(Failure, match="root@d was left out of the job: server 1 is out of reach"):
        links("gradsum: server 1 is out of reach", *LINKS)


def test_a_failures_cause_is_the_verdict_and_no_warning_before_it():
    said = ["a link is slow", *["a name is misspelt"] * 2, *["worker 1 was lost"] * 2, "it exited"]
    assert launch.first_cause("".join(f"[w] gradsum: {each}\n" for each in said)) == said[3]


def test_the_bench_suits_the_links_and_nccls_network_is_read_from_its_log():
    sizes = [bench.choose_bytes(Rates([rate, 1e12], [])) for rate in (1e3, 1e9, 100e9)]
    assert sizes == [2**14, 2**24, 2**30]
    log = "a:7:9 [0] NCCL INFO Using network IB\n"
    assert bench.nccl_network(log * 2) == {"names": ["IB"], "gpudirect": False}
    log += "a:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA\n"
    assert bench.nccl_network(log)["gpudirect"] and not bench.nccl_network("")


@pytest.mark.slow
def test_gpus_are_found_and_nccl_is_compared_with_both_worker_shares(gpu_doubles, build):
    gpus = [f"LD_LIBRARY_PATH={build}/tests/launch", "GRADSUM_TEST_GPUS=2", "GPU_DOUBLE_DEVICES=2"]
    words = ["gradsum", "compare", *hosts(3, 1), *SHORT, "--global-batch", "6"]
    text, results = compare("env", *gpus, *words, "--wires", "exact", "bf16")
    ours = [("gradsum", share, servers) for share in ("cpu", "nccl") for servers in (0, 1)]
    expected = [("nccl", "cpu", 0), *ours]
    halves = [("nccl", "cpu", 0), ("gradsum", "cpu", 1), ("gradsum", "nccl", 1)]
    for runs, wanted in [(results["benches"], expected), (results["runs"], expected + halves)]:
        assert [(run["comm"], run["worker_share"], run["servers"]) for run in runs] == wanted
        shares = [run["variables"].get("GRADSUM_WORKER_SHARE", "cpu") for run in runs]
        assert shares == [share for _, share, _ in wanted]
        assert all(run["procs"] == 2 and not run["warnings"] for run in runs)
    assert all(run["device"].startswith("GPU") for run in results["runs"])
    assert text.count("| 3+1x2    | gradsum + NCCL |") == 3
    assert "Not run: Gloo (exact, bf16): it sums host memory" in text
    assert compare("gradsum", "compare", "--redraw")[0] == text


@pytest.mark.slow
def test_a_method_that_fails_on_gpus_costs_only_its_own_figures(gpu_doubles):
    words = [*hosts(2, quirks="*.2) export GPU_DOUBLE_DIES_IN_CALL=1;;"), *SHORT]
    words = ["gradsum", "compare", *words, "--device", "cuda", "--global-batch", "2"]
    words += ["--bench-bytes", "1M"]  # NCCL shares only what is larger than a chunk
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    text, results = written()
    assert done.returncode == 1 and "gradsum itself failed: in the bench, " in done.stderr
    assert [run["worker_share"] for run in results["benches"] + results["runs"]] == ["cpu"] * 2
    assert methods_of(results) == [("gradsum", "exact", 2, 0)]
    assert "Not run: NCCL (exact): in the bench, " in text
    assert "Not run: gradsum + NCCL (exact): " in text


@pytest.mark.slow
def test_at_a_time_limit_the_results_so_far_are_presented():
    stalls = "*.2) case $2 in *tether) [ ! -e comparison/results.json ] || exec sleep 600;; esac;;"
    words = [*hosts(2, quirks=stalls), *SHORT, "--comms", "gradsum"]
    with started("gradsum", "compare", *words) as job:
        job.wait_for("sleep", 1)
        os.kill(job.pid, signal.SIGTERM)
        assert job.finish().returncode == 128 + signal.SIGTERM
    text, results = written()
    assert len(results["benches"]) == 1 and not results["runs"] and "An allreduce of f32" in text
