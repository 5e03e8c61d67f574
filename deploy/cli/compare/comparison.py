"""Runs every method at every size, and keeps the results in the form of results.json."""

import argparse
import dataclasses
import datetime
import functools
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator

from . import Failure, Record, bench, corpus, fabric, methods, say
from .cluster import JOB_PREFIXES, THREADS, Cluster, Shape
from .launch import Launcher, execute
from .methods import Method
from .training import Trainer, Training

RESULTS_VERSION = 1
RECORDED_PREFIXES = (*JOB_PREFIXES, *THREADS, "OMPI_MCA_", "NCCL_", "GLOO_", "UCX_")

# On GPUs, a small model's step would time little but the launches of its kernels.
USUAL_TRAINING: dict[str, Record] = {
    "cpu": {"model": "mini", "seq_len": 64, "warmup": 2, "steps": 5},
    "cuda": {"model": "large", "seq_len": 128, "warmup": 3, "steps": 10},
}
USUAL_BATCH_OF_PROCESS = {"cpu": 4, "cuda": 32}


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
    usual = USUAL_TRAINING[options.device]
    given = {name: value for name in usual if (value := getattr(options, name)) is not None}
    least_steps = max(
        [0, *(2 * h for h in options.sync_every), *(8 * s for s in options.max_staleness)]
    )
    return Training(
        data=str(options.data.absolute()) if options.data else corpus.provide(cluster),
        global_batch=options.global_batch
        or USUAL_BATCH_OF_PROCESS[options.device] * largest.processes,
        seed=options.seed,
        device=options.device,
        options=options.options,
        held_out=str(options.held_out.absolute()) if options.held_out else None,
        **usual | {"steps": max(usual["steps"], least_steps)} | given,
    )


def mpi_version() -> str | None:
    if not shutil.which("mpirun"):
        return None
    done = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, timeout=60)
    return done.stdout.partition("\n")[0]


def describe(trainer: Trainer, largest: Shape, options: argparse.Namespace, version: str) -> Record:
    cluster = trainer.launcher.cluster
    rates = cluster.rates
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
        "training": dataclasses.asdict(trainer.training) | {"made_up_text": not options.data},
        "environment": {
            name: "(hidden)" if "SECRET" in name else value
            for name, value in os.environ.items()
            if name.startswith(RECORDED_PREFIXES)
        },
        "benches": [],
        "runs": [],
        "not_run": [],
    }


def why_unsuited(method: Method, device: str) -> str | None:
    on_gpu = device == "cuda"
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
    size = results["training"]["parameters"] * Method.of(run).bytes_per_parameter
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
    runs = [run for run in runs if not Method.of(run).steps_alone]
    runs.sort(key=lambda run: (-methods.WIRE_BYTES[run["wire"]], -run["spares"], run["step_s"]))
    for ours in (False, True):
        if run := next((run for run in runs if (run["comm"] == "gradsum") == ours), None):
            shape = Shape(run["workers"], run["servers"], run["procs"], uneven=True)
            yield Method.of(run), shape


def attempt(
    results: Record, method: Method, shape: Shape, title: str, run: Callable[[], Record]
) -> Record | None:
    """A method that fails costs only its own figures, and is listed with the cause."""
    try:
        if reason := why_unsuited(method, results["training"]["device"]):
            raise Failure(reason)
        return run()
    except Failure as failure:
        place = dataclasses.asdict(method) | dataclasses.asdict(shape)
        results["not_run"].append(place | {"reason": str(failure)})
        say(f"{title}{shape}, {method}: not run: {failure}")
        return None


def train(trainer: Trainer, method: Method, shape: Shape, results: Record, title: str) -> bool:
    """Adds to the results, and returns whether the method ran."""
    start = functools.partial(trainer.run, method, shape)
    if method.comm == "mpi" and all(run["comm"] != "mpi" for run in results["runs"]):
        start = functools.partial(trainer.launcher.tune_mpi, start, "step_s")
    if run := attempt(results, method, shape, title, start):
        results["runs"].append(judge(run, results))
        say(f"{title}{shape}, {method}: {run['step_s']:.3f} s a step")
    return run is not None


def time_sums(launcher: Launcher, method: Method, shape: Shape, most: int, results: Record) -> None:
    device = results["training"]["device"]

    def start() -> Record:
        sweep = functools.partial(bench.sweep, launcher, method, shape, device, most)
        try:
            return launcher.tune_mpi(sweep, "largest_s") if method.comm == "mpi" else sweep()
        except Failure as failure:
            raise Failure(f"in the bench, {failure}") from None

    if not why_unsuited(method, device) and (run := attempt(results, method, shape, "", start)):
        results["benches"].append(run)
        say(f"{shape}, {method}: an allreduce at {most / run['largest_s'] / 1e9:.3g} GB/s")


def survey(cluster: Cluster, options: argparse.Namespace) -> tuple[Shape, Record | None]:
    """Checks real machines, and settles the options that follow from them."""
    logs = options.output / "logs"
    hosts = []
    if options.is_real or options.device == "auto":
        hosts = fabric.check_hosts(cluster, options, logs)
        options.device = fabric.choose_device(hosts[: len(cluster.workers)], options)
    largest = Shape(len(cluster.workers), len(cluster.servers), count_procs(cluster, options))
    if not options.is_real:
        return largest, None
    found = fabric.check_links(cluster, largest, hosts, logs, options.timeout)
    cluster.rates = cluster.rates or fabric.rates_of(found, largest.workers)
    if options.bench_bytes is None:
        options.bench_bytes = bench.choose_bytes(cluster.rates)
    return largest, found | {"gives_rates": not options.rate}


def compare(
    cluster: Cluster, options: argparse.Namespace, version: str, save: Callable[[Record], None]
) -> Record:
    """`save` gets the results after every run, so that an interruption loses none."""
    largest, checked = survey(cluster, options)
    shapes = choose_shapes(largest, options.scaling)
    launcher = Launcher(cluster, options.output / "logs", options.timeout)
    trainer = Trainer(launcher, choose_training(cluster, largest, options))
    results = describe(trainer, largest, options, version)
    results["fabric"] = checked

    try:
        alone = results["one_process"] = trainer.run(Method("gradsum"), Shape(1, 0, 1))
    except Failure as failure:
        raise Failure(f"the training fails in one process: {failure}") from None
    results["training"]["parameters"] = trainer.count_parameters()
    say(f"one process: {alone['step_s']:.3f} s a step")

    shares = options.worker_shares if options.device == "cuda" else ["cpu"]
    choose = functools.partial(methods.choose, has_spares=largest.servers > 0, shares=shares)
    for method, shape in plan([largest], choose(options.comms, ["exact"])):
        if options.bench_bytes:
            time_sums(launcher, method, shape, options.bench_bytes, results)
            save(results)

    modes = {"sync_every": options.sync_every, "max_staleness": options.max_staleness}
    runs = list(plan(shapes, choose(options.comms, options.wires, **modes)))
    given_up = set()
    for number, (method, shape) in enumerate(runs, 1):
        if method in given_up:
            continue
        if not train(trainer, method, shape, results, f"[{number}/{len(runs)}] "):
            given_up.add(method)
        save(results)

    if options.uneven and cluster.network and cluster.rates:
        uneven = cluster.rates.made_uneven()
        cluster.network.set_rates(uneven.workers + uneven.servers)
        results["cluster"]["uneven_bits_per_s"] = dataclasses.asdict(uneven)
        for method, shape in plan_uneven(results, largest):
            train(trainer, method, shape, results, "then ")
            save(results)
    return results
