"""Runs every method at every size, and keeps the results in the form of results.json."""

import argparse
import dataclasses
import datetime
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator

from . import Failure, corpus, methods, say
from .cluster import JOB_PREFIXES, THREADS, Cluster, Shape
from .methods import Method
from .training import Record, Runner, Training, execute

RESULTS_VERSION = 1
RECORDED_PREFIXES = (*JOB_PREFIXES, *THREADS, "OMPI_MCA_", "NCCL_", "GLOO_", "UCX_")


def count_procs(cluster: Cluster, options: argparse.Namespace) -> int:
    """As many as gradsum-worker would start on the first worker."""
    if options.procs or options.device == "cpu":
        return int(options.procs or 1)
    words = [*cluster.gradsum_run(1, 0, None), "sh", "-c", "echo one-of-the-processes"]
    return execute(words, {}, options.output / "logs/procs.log", 300).count("one-of-the-processes")


def choose_shapes(largest: Shape, scaling: list[int] | None) -> list[Shape]:
    """The largest comes first. Spare machines keep their proportion."""
    if scaling is None:
        scaling = [n << i for i in range(12) for n in (2, 3) if n << i < largest.workers]
    if max(scaling, default=0) > largest.workers:
        raise Failure(f"--scaling {max(scaling)} is more than the {largest.workers} workers")
    return [
        Shape(n, round(n * largest.servers / largest.workers), largest.procs)
        for n in sorted({largest.workers, *scaling}, reverse=True)
    ]


def choose_training(cluster: Cluster, largest: Shape, options: argparse.Namespace) -> Training:
    return Training(
        data=str(options.data.absolute()) if options.data else corpus.provide(cluster),
        model=options.model,
        seq_len=options.seq_len,
        global_batch=options.global_batch or 4 * largest.processes,
        warmup=options.warmup,
        steps=options.steps,
        seed=options.seed,
        device=options.device or "auto",
        options=options.options,
    )


def mpi_version() -> str | None:
    if not shutil.which("mpirun"):
        return None
    done = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, timeout=60)
    return done.stdout.partition("\n")[0]


def describe(runner: Runner, largest: Shape, options: argparse.Namespace, version: str) -> Record:
    cluster, rates = runner.cluster, runner.cluster.rates
    distinct = {*rates.workers, *rates.servers} if rates else set()
    return {
        "version": RESULTS_VERSION,
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "software": {"gradsum": version, "mpirun": mpi_version()},
        "cluster": {
            "emulated": cluster.network is not None,
            "workers": largest.workers,
            "servers": largest.servers,
            "procs": largest.procs,
            "link_bits_per_s": distinct.pop() if len(distinct) == 1 else None,
            "bits_per_s": dataclasses.asdict(rates) if rates else None,
            "hosts": cluster.describe(),
        },
        "training": dataclasses.asdict(runner.training) | {"made_up_text": not options.data},
        "environment": {
            name: "(hidden)" if "SECRET" in name else value
            for name, value in os.environ.items()
            if name.startswith(RECORDED_PREFIXES)
        },
        "runs": [],
        "not_run": [],
    }


def why_unsuited(method: Method, device: str) -> str | None:
    on_gpu = device.startswith("GPU")
    if method.comm == "nccl" and not on_gpu:
        return "it needs GPUs, and this training ran on the CPU"
    if method.comm in ("mpi", "gloo") and on_gpu:
        return "it sums host memory, and this training ran on GPUs; give --device cpu to include it"
    return None


def judge(run: Record, results: Record) -> Record:
    """Sets a run beside the one process and the bound. A step can be no shorter than its transfer,
    nor than its share of the one process's step."""
    alone = results["one_process"]
    rates = results["cluster"]["uneven_bits_per_s" if run["uneven"] else "bits_per_s"]
    perfect_s = alone["step_s"] / (run["workers"] * run["procs"])
    size = results["training"]["parameters"] * methods.WIRE_BYTES[run["wire"]]
    link_s = None
    if rates:
        workers, spares = rates["workers"][: run["workers"]], rates["servers"][: run["servers"]]
        link_s = methods.bound_seconds(workers, spares, size)
    gaps = [abs(a - b) for a, b in zip(run["losses"], alone["losses"], strict=True)]
    return run | {
        "efficiency": perfect_s / run["step_s"],
        "link_bound_s": link_s,
        "bound_s": max(link_s, perfect_s) if link_s else None,
        "loss_gap": max(gaps),
    }


def plan(shapes: list[Shape], chosen: list[Method]) -> Iterator[tuple[Method, Shape]]:
    for shape in shapes:
        spareless = dataclasses.replace(shape, servers=0)
        yield from ((method, shape if method.spares else spareless) for method in chosen)


def plan_uneven(results: Record, largest: Shape) -> Iterator[tuple[Method, Shape]]:
    """Only the library that was fastest, and gradsum, each with its widest wire."""
    runs = [run for run in results["runs"] if run["workers"] == largest.workers]
    runs.sort(key=lambda run: (-methods.WIRE_BYTES[run["wire"]], -run["spares"], run["step_s"]))
    for ours in (False, True):
        if run := next((run for run in runs if (run["comm"] == "gradsum") == ours), None):
            shape = Shape(run["workers"], run["servers"], run["procs"], uneven=True)
            yield Method(run["comm"], run["wire"], run["spares"]), shape


def attempt(runner: Runner, method: Method, shape: Shape, results: Record, title: str) -> bool:
    """Adds to the results, and returns whether the method ran."""
    try:
        if reason := why_unsuited(method, results["one_process"]["device"]):
            raise Failure(reason)
        tunes = method.comm == "mpi" and all(run["comm"] != "mpi" for run in results["runs"])
        run = (runner.tune_mpi if tunes else runner.run)(method, shape)
    except Failure as failure:
        place = dataclasses.asdict(method) | dataclasses.asdict(shape)
        results["not_run"].append(place | {"reason": str(failure)})
        say(f"{title}{shape}, {method}: not run: {failure}")
        return False
    results["runs"].append(judge(run, results))
    say(f"{title}{shape}, {method}: {run['step_s']:.3f} s a step")
    return True


def compare(
    cluster: Cluster, options: argparse.Namespace, version: str, save: Callable[[Record], None]
) -> Record:
    """`save` gets the results after every run, so that an interruption loses none."""
    largest = Shape(len(cluster.workers), len(cluster.servers), count_procs(cluster, options))
    shapes = choose_shapes(largest, options.scaling)
    training = choose_training(cluster, largest, options)
    runner = Runner(cluster, training, options.output / "logs", options.timeout)
    results = describe(runner, largest, options, version)

    try:
        alone = results["one_process"] = runner.run(Method("gradsum"), Shape(1, 0, 1))
    except Failure as failure:
        raise Failure(f"the training fails in one process: {failure}") from None
    results["training"]["parameters"] = runner.count_parameters()
    say(f"one process: {alone['step_s']:.3f} s a step")

    chosen = methods.choose(options.comms, options.wires, has_spares=largest.servers > 0)
    runs = list(plan(shapes, chosen))
    given_up = set()
    for number, (method, shape) in enumerate(runs, 1):
        if method in given_up:
            continue
        if not attempt(runner, method, shape, results, f"[{number}/{len(runs)}] "):
            given_up.add(method)
        save(results)

    if options.uneven and cluster.network and cluster.rates:
        uneven = cluster.rates.made_uneven()
        cluster.network.set_rates(uneven.workers + uneven.servers)
        results["cluster"]["uneven_bits_per_s"] = dataclasses.asdict(uneven)
        for method, shape in plan_uneven(results, largest):
            attempt(runner, method, shape, results, "then ")
            save(results)
    return results
