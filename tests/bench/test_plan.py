"""gradsum plan against closed forms. tests/benchmarks/replay.py holds it against measurements."""

import argparse
import json
import os
import re
import subprocess

import pytest
from deploy.cli.compare.methods import bound_seconds
from deploy.cli.compare.options import bits_per_second, rate_list

from launch import launchers

pytestmark = pytest.mark.sanitize

MIB = 2**20


def run(options):
    words = ["gradsum", "plan", *options.split()]
    return subprocess.run(words, capture_output=True, text=True, timeout=60)


def plan(options):
    done = run(f"{options} --json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("model", "parameters", "tensors"),
    [
        ("bert-base", 110_106_428, 206),  # Hugging Face's BertForPreTraining
        ("bert-large", 336_226_108, 398),
        ("transformer-xl", 285_205_322, 249),  # the checkpoint transfo-xl-wt103
        ("resnet-50", 25_557_032, 161),  # torchvision's
        ("vgg-16", 138_357_544, 32),
    ],
)
def test_models_have_the_real_ones_parameters(model, parameters, tensors):
    result = plan(f"--workers 2 --rate 1gbit --model {model}")
    assert (result["bytes"], result["tensors"]) == (4 * parameters, tensors)


@pytest.mark.parametrize(
    ("workers", "servers", "gain"),
    [(4, 0, 1), (4, 2, 1.25), (4, 4, 1.5), (4, 9, 1.5), (8, 8, 1.75), (2, 2, 1)],
)
def test_a_large_sum_gains_what_the_bound_allows(workers, servers, gain):
    result = plan(f"--workers {workers} --servers {servers} --rate 8gbit --bytes 16G")
    ring = 2 * (workers - 1) / workers * 16 * 2**30 / 1e9
    assert result["ring_s"] == pytest.approx(ring, rel=1e-3)
    assert result["bound_s"] == pytest.approx(ring / gain, rel=1e-5)
    assert result["bound_s"] < result["predicted_s"] < 1.001 * result["bound_s"]
    assert result["speedup"] == pytest.approx(gain, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "bytes_sent"),
    [
        ("--wire bf16", 32),
        ("--wire fp16", 32),
        ("--wire int8", 16.5),
        ("--dtype bf16", 64),
        ("--wire onebit", 3),
        ("--wire topk", 8.5 * (7 / 16 + 1 / 64)),
    ],
)
def test_the_wire_format_decides_the_bytes(options, bytes_sent):
    result = plan(f"--workers 4 --servers 4 --rate 400mbit --bytes 64M {options}")
    assert result["bound_s"] == pytest.approx(bytes_sent * MIB / 5e7, rel=1e-5)
    assert result["ring_s"] == pytest.approx(1.5 * 64 * MIB / 5e7, rel=1e-3)
    if "wire" in options:
        assert result["ring_16_bit_s"] == pytest.approx(result["ring_s"] / 2, rel=1e-3)


def test_local_steps_take_the_longer_of_their_compute_and_their_share_of_a_sum():
    job = "--workers 4 --servers 0 --rate 1gbit --model bert-base --compute-ms 200"
    one_sum = 1.5 * 4 * 110_106_428 * 8 / 1e9
    often, seldom = (plan(f"{job} --sync-every {steps}") for steps in (10, 100))
    assert often["bound_s"] == pytest.approx(one_sum / 10, rel=1e-5)
    assert often["predicted_s"] == pytest.approx(one_sum / 10, rel=0.02)
    assert seldom["predicted_s"] == pytest.approx(0.2, rel=0.01)
    assert seldom["ring_s"] == plan(job)["ring_s"]
    assert "of f32 every 10 steps," in run(f"{job} --sync-every 10").stdout


@pytest.mark.parametrize(
    ("staleness", "computes", "sums"), [(1, 1, 2), (4, 1 / 4, 1 / 2), (100, 1, 0)]
)
def test_asynchronous_steps_share_two_rounds_among_their_staleness(staleness, computes, sums):
    job = "--workers 4 --servers 0 --rate 1gbit --model bert-base --compute-ms 1000"
    one_sum = 1.5 * 4 * 110_106_428 * 8 / 1e9
    result = plan(f"{job} --max-staleness {staleness}")
    assert result["predicted_s"] == pytest.approx(computes + sums * one_sum, rel=0.02)
    assert result["bound_s"] == pytest.approx(one_sum / staleness, rel=1e-5)


def test_error_feedback_on_a_fast_link_is_limited_by_one_core():
    result = plan("--workers 4 --rate 100gbit --bytes 16G --wire topk --sum-gb-per-s 10")
    assert result["modes"]["cpu"]["limit"] == "worker_cores"
    assert 2**34 / result["predicted_s"] == pytest.approx(1e9, rel=0.01)


def test_priority_hides_the_forward_pass_and_fifo_cannot():
    """With compute as long as the sending, which is the unit here."""
    job = "--workers 4 --servers 4 --rate 10759.235456mbit --model bert-large --compute-ms 1000"
    priority, fifo = (plan(f"{job} --schedule {each}") for each in ("priority", "fifo"))
    assert fifo["bound_s"] == pytest.approx(1, rel=1e-5)
    assert fifo["predicted_s"] == pytest.approx(1 + 1 / 3, rel=0.015)
    assert 1.5 + 1 / 3 < fifo["ring_s"] == priority["ring_s"] < 1.54 + 1 / 3  # and a bucket
    embeddings = 30522 * 1024 / 336_226_108  # made last, and needed first
    assert 1 + embeddings < priority["predicted_s"] < 1.05 + embeddings


@pytest.mark.parametrize(
    ("options", "servers"),
    [
        ("--workers 8 --bytes 1G", 8),
        ("--workers 2 --bytes 1G", 0),
        ("--workers 8 --model resnet-50 --compute-ms 1000", 0),
        ("--workers 256 --bytes 16G", 231),  # the first within 5% of 256's time
    ],
)
def test_servers_are_worth_having_while_they_save_time(options, servers):
    result = plan(f"--rate 10gbit {options}")
    assert result["servers_worth_having"] == result["servers"] == servers
    assert result["predicted_s"] == result["predicted_s_by_servers"][servers]


def test_the_table_has_the_ring_and_the_servers_asked_for():
    options = "--workers 64 --servers 13 --rate 25gbit --model vgg-16 --compute-ms 200 --wire int8"
    text, result = run(options).stdout, plan(options)
    rows = {line[:32].strip(): line[32:].split() for line in text.splitlines() if " ms  " in line}
    assert len(rows) <= 13 and "Ring allreduce of 16 bits" in rows
    assert float(rows["Ring allreduce"][0]) == pytest.approx(1e3 * result["ring_s"], abs=0.01)
    assert rows["gradsum, 13 spare servers"][2] == f"{result['speedup']:.2f}x"
    assert f"Spare servers worth having: {result['servers_worth_having']}." in text


@pytest.mark.parametrize(
    ("workers", "spares", "crossings"),
    [
        ("4x8gbit", "3x8gbit,2gbit", 16 / 15),
        ("4x8gbit", "4x2gbit", 4 / 3),
        ("4x8gbit", "32gbit", 1),
        ("3x8gbit,4gbit", "8gbit", 2),
        ("8gbit,2gbit", "1kbit", 4),
    ],
)
def test_uneven_links_have_their_bound_here_and_in_compare(workers, spares, crossings):
    result = plan(f"--worker-rates {workers} --server-rates {spares} --bytes 16G")
    bound = crossings * 16 * 2**30 / 1e9
    assert result["bound_s"] == pytest.approx(bound, rel=1e-5)
    assert bound_seconds(rate_list(workers), rate_list(spares), 16 * 2**30) == pytest.approx(bound)
    assert bound < result["predicted_s"] < 1.02 * bound
    machines = result["machines"]
    assert [each["link_bits_per_s"] for each in machines] == rate_list(f"{workers},{spares}")
    assert sum(each["share"] for each in machines) == pytest.approx(1, rel=1e-5)


def test_a_slow_worker_is_named_as_the_limit_and_sums_nothing():
    options = "--worker-rates 2x8gbit,4gbit,8gbit --servers 0 --bytes 1G"
    result = plan(options)
    assert [each["limits"] for each in result["machines"]] == [False, False, True, False]
    assert [each["share"] for each in result["machines"]] == pytest.approx(
        [1 / 3, 1 / 3, 0, 1 / 3], abs=1e-5
    )
    assert result["ring_s"] == pytest.approx(1.5 * 2**30 / 5e8, rel=1e-3)
    assert result["servers_worth_having"] == 0
    (row,) = (line for line in run(options).stdout.splitlines() if "the job" in line)
    assert " ".join(row.split()) == "Worker 2 4 0% 100% limits the job"


def test_a_hopeless_spare_gets_no_share_and_the_fastest_count_first():
    options = "--workers 4 --rate 8gbit --server-rates 8mbit,2x8gbit --bytes 16G"
    result, text = plan(options), " ".join(run(options).stdout.split())
    assert [each["too_slow"] for each in result["machines"]] == [False] * 4 + [True, False, False]
    assert result["predicted_s_by_servers"][2] == result["predicted_s"]
    assert result["speedup"] == pytest.approx(1.25, rel=1e-3)
    assert "worth having: 2, the fastest." in text
    assert "Spare server 0 0.008 0% 0% too slow for a share Spare servers 1 to 2 8 30%" in text
    assert "No one machine limits the job" in text


DGX = "--workers 32 --rate 3200gbit --cores 112 --memory-gb-per-s 400 --bytes 16G"


def test_at_8_times_400_gbit_the_hosts_memory_is_the_limit_and_nccl_is_advised():
    result = plan(f"{DGX} --servers 0")
    cpu, nccl = result["modes"]["cpu"], result["modes"]["nccl"]
    # From and to the GPUs, four times through the NICs, and a sum of 32 parts into one.
    crossings = 2 + 4 * 31 / 32 + 33 / 32
    assert cpu["limit"] == "worker_memory"
    assert cpu["worker_crossings"] == pytest.approx(crossings, rel=1e-5)
    assert 2**34 / cpu["predicted_s"] == pytest.approx(400e9 / crossings, rel=0.01)  # 58 GB/s
    assert (nccl["limit"], nccl["worker_crossings"]) == ("links", 0)
    assert nccl["most_bytes_per_s"] == {"links": pytest.approx(206.45e9, rel=1e-4)}
    assert result["worker_share"] == result["advised_worker_share"] == "nccl"
    assert result["predicted_s"] == result["ring_s"]

    text = run(f"{DGX} --servers 0").stdout
    assert "Use GRADSUM_WORKER_SHARE=nccl" in text
    assert "sums 57.9 GB/s with 0 spare servers, limited by the workers' memory" in text
    chosen = plan(f"{DGX} --servers 0 --worker-share cpu")
    assert (chosen["predicted_s"], chosen["advised_worker_share"]) == (cpu["predicted_s"], "nccl")


def test_with_nccl_only_the_spare_servers_share_crosses_the_hosts():
    result = plan(f"{DGX} --server-rates 32x400gbit")
    share, nccl = result["machines"][-1]["share"], result["modes"]["nccl"]
    assert nccl["worker_crossings"] == pytest.approx(4 * 32 * share, rel=1e-4)
    assert nccl["server_crossings"] == pytest.approx((3 * 32 + 1) * share, rel=1e-4)
    assert nccl["limit"] == "links" and 1.1 < result["speedup"] < 1.12


def test_spare_servers_whose_memory_cannot_fill_their_links_are_not_worth_having():
    assert plan(DGX)["servers_worth_having"] == 0
    result = plan(f"{DGX} --servers 8")
    assert result["modes"]["nccl"]["limit"] == "server_memory" and result["speedup"] < 0.5


@pytest.mark.parametrize(
    ("options", "limit", "gb_per_s", "advice"),
    [
        ("", "links", 12.5, "cpu"),
        ("--memory-gb-per-s 40", "worker_memory", 40 / 4, "cpu"),  # no share is the workers'
        ("--transport tcp --memory-gb-per-s 40", "worker_memory", 40 / 8, "cpu"),
        ("--wire bf16 --memory-gb-per-s 40", "worker_memory", 40 / 2, "cpu"),
        ("--wire bf16 --memory-gb-per-s 40 --gpus 0", "worker_memory", 40 / 4, "cpu"),
        ("--server-memory-gb-per-s 13", "server_memory", 13 / 3.25, "cpu"),
        ("--transport tcp --cores 2 --server-cores 64", "worker_cores", 2 * 2, "cpu"),
        ("--server-cores 1 --sum-gb-per-s 5", "server_cores", 1 / (1 / 5 + 1 / 110), "cpu"),
        ("--gpus 1 --copy-gb-per-s 10", "gpu_copies", 10, "cpu"),
        ("--servers 0 --memory-gb-per-s 25", "worker_memory", 25 / 6.25, "nccl"),
        ("--servers 0 --memory-gb-per-s 25 --wire int8", "worker_memory", 4 * 256 / 66, "cpu"),
        ("--servers 0 --memory-gb-per-s 25 --gpus 0", "worker_memory", 25 / 6.25, "cpu"),
        ("--servers 0 --memory-gb-per-s 25 --transport tcp", "worker_memory", 25 / 10.75, "cpu"),
    ],
)
def test_each_of_the_hosts_limits_caps_the_rate_and_is_named(options, limit, gb_per_s, advice):
    servers = "" if "--servers" in options else "--servers 4"
    result = plan(f"--workers 4 --rate 100gbit --bytes 16G {servers} {options}")
    cpu = result["modes"]["cpu"]
    assert (cpu["limit"], result["advised_worker_share"]) == (limit, advice)
    assert 2**34 / cpu["predicted_s"] == pytest.approx(gb_per_s * 1e9, rel=0.01)


def test_doctor_advises_as_the_plan_for_the_host_that_it_measured():
    job = {"DMLC_NUM_WORKER": 32, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": 9000}
    words = ["doctor", "--host-only", "--rate", "1000tbit", "--transport", "rdma"]
    done = launchers.run("gradsum", *words, GRADSUM_TEST_GPUS=4, **job)
    assert done.returncode == 0, done.stdout
    options = re.search(r"`gradsum plan (.*)`", done.stdout)[1]
    result = plan(options)
    assert (result["workers"], result["servers"], result["gpus"]) == (32, 0, 4)
    assert 1 <= result["cores"] <= len(os.sched_getaffinity(0))
    assert f"one core sums {result['sum_bytes_per_s'] / 1e9:g} GB/s" in done.stdout
    findings = re.findall(r"Use GRADSUM.*|(?:cpu|nccl) sums .*", done.stdout)
    assert len(findings) == 3 and "=nccl" in findings[2]
    assert all(each in " ".join(run(options).stdout.split()) for each in findings)


def test_doctor_says_when_spare_servers_like_this_host_slow_the_job_down():
    job = {"DMLC_NUM_WORKER": 32, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": 9000}
    words = ["doctor", "--host-only", "--rate", "1000tbit", "--transport", "rdma"]
    done = launchers.run("gradsum", *words, GRADSUM_TEST_GPUS=4, DMLC_NUM_SERVER=8, **job)
    assert re.search(r"with DMLC_NUM_SERVER=0 it would be \S+ times as fast", done.stdout)


def test_a_plan_needs_a_rate_for_every_worker():
    for options in ("--workers 4", "--rate 1gbit", "--workers 4 --server-rates 1gbit"):
        done = run(f"--bytes 4 {options}")
        assert (
            done.returncode == 2 and "give --workers and --rate, or --worker-rates" in done.stderr
        )
    assert "at least 2 machines" in run("--bytes 4 --worker-rates 1gbit").stderr


@pytest.mark.parametrize(
    "rates", ["", "1gbit,", "0x1gbit", "x1gbit", "2x", "2x2x1gbit", "-1x1gbit", "2x0x1gbit"]
)
def test_a_bad_list_of_rates_is_refused_here_and_in_compare(rates):
    done = run(f"--workers 4 --rate 1gbit --bytes 4 --server-rates={rates}")
    assert done.returncode == 2 and "--server-rates takes a list such as" in done.stderr
    with pytest.raises(argparse.ArgumentTypeError, match="takes a list such as"):
        rate_list(rates)


@pytest.mark.parametrize("rate", ["2.5gbit", "2500Mbit/s", "2.5Gbps", "2500000kbit", "2.5GBit"])
def test_rates_are_read_in_their_usual_spellings(rate):
    assert plan(f"--workers 2 --bytes 4 --rate {rate}")["link_bits_per_s"] == 2.5e9
    assert bits_per_second(rate) == 2.5e9, "gradsum compare must take it too"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            (f"--bytes 4 --rate={rate}", "--rate takes bits a second")
            for rate in ("", "100", "10G", "3GB/s", "3GBps", "0gbit", "-1gbit", "nangbit", "gbit")
        ),
        ("", "give either --model, or --bytes"),
        ("--bytes 4 --model vgg-16", "give either --model, or --bytes"),
        ("--bytes 6", "--bytes must be a multiple of 4 for f32"),
        ("--bytes 4 --compute-ms 5", "need a --model"),
        ("--bytes 4 --dtype f16 --wire int8", "--wire int8 is for f32, not f16"),
        ("--bytes 4 --dtype f16 --wire topk", "--wire topk is for f32, not f16"),
        ("--bytes 4 --sync-every 8", "--sync-every needs --model and --compute-ms"),
        ("--bytes 4 --max-staleness 4", "--max-staleness needs --model and --compute-ms"),
        ("--model vgg-16 --compute-ms 5 --max-staleness 4 --wire topk", "--max-staleness cannot"),
        ("--bytes 4 --worker-rates 3x1gbit", "--workers is 4, but --worker-rates lists 3"),
        ("--bytes 4 --server-rates 4096x1gbit,1gbit", "lists more than 4096 machines"),
        ("--bytes 4 --gpus 0 --worker-share nccl", "--worker-share nccl needs GPUs"),
        ("--bytes 4 --memory-gb-per-s 0", "--memory-gb-per-s takes a number"),
        ("--bytes 4 --workers 1", "--workers takes a whole number from 2"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    done = run(f"--workers 4 --rate 1gbit {options}")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
