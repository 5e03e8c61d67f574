"""Checks real machines and the paths between them with gradsum doctor, before anything is timed."""

import argparse
import os
import re
import shlex
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import Failure, Record, say
from .cluster import Cluster, Rates, Shape
from .launch import execute, warnings_in
from .table import describe_fabric

MOST_NAMED_HOSTS = 5
SECONDS_FOR_A_HOST = 300
SECONDS_TO_JOIN = "120"

# A link under this part of the median of its kind is pointed out.
SLOW = 0.7


def worker_checks(options: argparse.Namespace) -> list[str]:
    """Each prints a line as the doctor would."""
    needs = {
        f"{name} --version": f"{name} does not run" for name in ("gradsum-bert", "gradsum-bench")
    }
    if options.data:
        corpus = options.data.absolute()
        needs[shlex.join(["test", "-r", f"{corpus}/corpus.json"])] = f"{corpus} holds no corpus"
    return [
        f"{{ {line} || {{ echo {shlex.quote('PROBLEM  here: ' + problem)}; false; }}; }}"
        for line, problem in needs.items()
    ]


def read_host(login: str, output: str) -> Record:
    name = re.search(r"\b(?:ok|note) +(\S+): ", output)
    link = re.search(r"its link is nominally (\S+) Gbit/s, over (\w+)", output)
    return {
        "host": login,
        "name": name[1] if name else login,
        "gpus": len(re.findall(r": GPU \d+ is at ", output)),
        "nominal_bits_per_s": float(link[1]) * 1e9 if link else None,
    }


def check_hosts(cluster: Cluster, options: argparse.Namespace, logs: Path) -> list[Record]:
    """The workers' findings, and then the spare machines'. Every host with a fault is named."""

    def visit(number: int, login: str) -> Record | str:
        checks = worker_checks(options) if number < len(cluster.workers) else []
        line = " && ".join(["gradsum doctor --host-only", *checks])
        log = logs / f"doctor-{number}-{login.replace('/', '_')}.log"
        try:
            words = [*cluster.gradsum_run_on(number), "sh", "-c", line]
            return read_host(login, execute(words, {}, log, SECONDS_FOR_A_HOST))
        except Failure as failure:
            return f"{login}: {failure}"

    logins = cluster.workers + cluster.servers
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(visit, range(len(logins)), logins))
    if faults := [each for each in found if isinstance(each, str)]:
        heading = f"{len(faults)} of {len(logins)} hosts failed the check:"
        more = ["..."] * (len(faults) > MOST_NAMED_HOSTS)
        raise Failure("\n  ".join([heading, *faults[:MOST_NAMED_HOSTS], *more]))
    return [each for each in found if not isinstance(each, str)]


def choose_device(workers: list[Record], options: argparse.Namespace) -> str:
    """GPUs are used if any worker has one, and every worker must then have enough."""
    most, fewest = (pick(workers, key=lambda host: host["gpus"]) for pick in (max, min))
    if options.device == "cpu" or most["gpus"] == 0:
        return "cuda" if options.device == "cuda" else "cpu"
    if fewest["gpus"] < (options.procs or most["gpus"]):
        wanted = (
            f"each worker is to run {options.procs} processes"
            if options.procs
            else f"{most['host']} has {most['gpus']}"
        )
        raise Failure(
            f"{fewest['host']} has {fewest['gpus']} GPUs, but {wanted}; check nvidia-smi there, "
            "or give another --procs or --device cpu"
        )
    return "cuda"


def read_links(hosts: list[Record], workers: int, output: str) -> None:
    """Adds each host's transport and measured rate. Servers are numbered as they join, so they are
    known only by their names."""
    warnings = warnings_in(output)
    if fallback := next((each for each in warnings if "uses TCP and not RDMA" in each), None):
        raise Failure(f"{fallback}. To compare over TCP all the same, set DMLC_ENABLE_RDMA=0")
    pattern = (
        r"link +(worker|server) \d+ \(host (.*)\) (?:uses (\w+), .* (\S+) Gbit/s|gets no share)"
    )
    links = re.findall(pattern, output)
    for number, host in enumerate(hosts):
        role = "worker" if number < workers else "server"
        link = next((each for each in links if each[:2] == (role, host["name"])), None)
        if not link:
            raise Failure(f"{host['host']} was left out of the job: {'; '.join(warnings[-2:])}")
        links.remove(link)
        host |= {"transport": link[2] or None, "measured_bits_per_s": float(link[3] or 0) * 1e9}


def slow_hosts(hosts: list[Record]) -> list[str]:
    rates = [host["measured_bits_per_s"] for host in hosts]
    usual = statistics.median_high(rates) if rates else 0
    return [host["host"] for host in hosts if host["measured_bits_per_s"] <= SLOW * usual]


def check_links(
    cluster: Cluster, shape: Shape, hosts: list[Record], logs: Path, timeout: float
) -> Record:
    """A job of all machines measures each link, and sends a little over every path."""
    words = cluster.gradsum_run(shape.workers, shape.servers, shape.procs)
    words += ["gradsum", "doctor", "--bytes", "256K"]
    patience = {"GRADSUM_JOIN_TIMEOUT": os.environ.get("GRADSUM_JOIN_TIMEOUT", SECONDS_TO_JOIN)}
    try:
        output = execute(words, patience, logs / "doctor-links.log", timeout)
        read_links(hosts, shape.workers, output)
    except Failure as failure:
        raise Failure(f"the check of the links failed: {failure}") from None
    advice = re.search(r"Use GRADSUM_WORKER_SHARE=(\w+)", output)
    fabric = {
        "hosts": hosts,
        "slow": slow_hosts(hosts[: shape.workers]) + slow_hosts(hosts[shape.workers :]),
        "advised_worker_share": advice[1] if advice else None,
    }
    for sentence in describe_fabric(fabric):
        say(sentence)
    return fabric


def rates_of(fabric: Record, workers: int) -> Rates:
    """Measuring goes through the hosts, which an RDMA port may outrun. An Ethernet port's nominal
    rate says little of the path, above all in a virtual machine."""
    rates = [
        max(host["measured_bits_per_s"], host["nominal_bits_per_s"] or 0)
        if host["transport"] == "RDMA"
        else host["measured_bits_per_s"]
        for host in fabric["hosts"]
    ]
    return Rates(rates[:workers], rates[workers:])
