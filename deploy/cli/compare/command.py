"""The command: it sets the cluster up, compares, and writes the output folder."""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import Failure, Record, say, slurm, table
from .cluster import SSH, Cluster, Rates, Shape, emulated, read_hosts
from .comparison import RESULTS_VERSION, compare
from .emulation import NetlabError
from .methods import Method
from .options import parse

# Exact sums in another order change a loss by 1e-6 in fp32, and by more with 16-bit activations.
MOST_LOSS_GAP = 0.01


def find_programs(gradsum: Path) -> None:
    """Those that were installed or built with this gradsum come first."""
    folders = [
        gradsum.parent,
        *(gradsum.parent / "../../worker/apps" / app for app in ("bert", "bench")),
    ]
    found = [str(folder) for folder in folders if folder.is_dir()]
    os.environ["PATH"] = os.pathsep.join([*found, os.environ.get("PATH", os.defpath)])
    if not shutil.which("gradsum-bert"):
        raise Failure("gradsum-bert is missing; build gradsum with -Dbert=enabled")


def take_hosts(path: Path | None, count: int | None, option: str) -> list[tuple[str, int]]:
    hosts = read_hosts(path) if path else []
    if count and count > len(hosts):
        raise Failure(f"{option} is {count}, but its host file lists only {len(hosts)}")
    return hosts[:count]


def rates_of(options: argparse.Namespace, workers: int, servers: int) -> Rates:
    lists = []
    for role, count in (("worker", workers), ("server", servers)):
        listed = getattr(options, f"{role}_rates") or [options.rate] * count
        if len(listed) != count:
            source = f"--{role}-hostfile" if options.worker_hostfile else "the Slurm job"
            raise Failure(f"--{role}-rates lists {len(listed)}, but {source} has {count}")
        lists.append(listed)
    return Rates(*lists)


def read_host_files(options: argparse.Namespace) -> Cluster:
    workers = take_hosts(options.worker_hostfile, options.workers, "--workers")
    servers = take_hosts(options.server_hostfile, options.servers, "--servers")
    if len(workers) < 2:
        raise Failure(f"{options.worker_hostfile} must list at least 2 workers")
    slots = {count for _, count in workers}
    if len(slots) > 1 and not options.procs:
        raise Failure(f"the slots in {options.worker_hostfile} differ; give --procs")
    options.procs = options.procs or slots.pop()
    logins = [login for login, _ in workers], [login for login, _ in servers]
    return Cluster(*logins, options.ssh or SSH, options.scheduler_address)


@contextlib.contextmanager
def open_cluster(options: argparse.Namespace) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        if options.worker_hostfile:
            cluster = read_host_files(options)
        elif options.is_real:
            nodes = slurm.machines(options.workers, options.servers)
            ssh = options.ssh or stack.enter_context(slurm.shell())
            cluster = Cluster(*nodes, ssh, options.scheduler_address)
        else:
            shape = Shape(options.workers, options.servers, options.procs)
            rates = rates_of(options, shape.workers, shape.servers)
            cluster = stack.enter_context(emulated(shape, rates))
        if options.is_real and options.rate:
            cluster.rates = rates_of(options, len(cluster.workers), len(cluster.servers))
        stack.enter_context(cluster.opened())
        yield cluster


def save(results: Record, path: Path) -> None:
    """An earlier comparison's files go only now, so a command with a mistake costs nothing."""
    for name in ("table.md", "throughput.png", "scaling.png", "allreduce.png", "loss.png"):
        path.with_name(name).unlink(missing_ok=True)
    unfinished = path.with_suffix(".new")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)


def load(path: Path) -> Record:
    try:
        results: Record = json.loads(path.read_bytes())
        version = results["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise Failure(f"{path} is not a comparison's results: {error!r}") from None
    if version != RESULTS_VERSION:
        raise Failure(f"{path} has version {version}, but this gradsum reads {RESULTS_VERSION}")
    try:
        table.render(results)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Failure(f"{path} is damaged, or not a comparison's results: {error!r}") from None
    return results


def measure(options: argparse.Namespace, version: str, path: Path) -> Record:
    if path.exists() and not options.overwrite:
        raise Failure(f"{path} exists; choose another --output, or give --overwrite to replace it")
    saved: Record = {}

    def keep(results: Record) -> None:
        save(results, path)
        saved.update(results)

    with open_cluster(options) as cluster:
        (options.output / "logs").mkdir(parents=True, exist_ok=True)
        try:
            return compare(cluster, options, version, keep)
        except (SystemExit, KeyboardInterrupt):  # as at a Slurm job's time limit
            if saved:
                say("it was stopped; these are the results so far")
                present(saved, options.output)
            raise


def present(results: Record, folder: Path) -> None:
    text = table.render(results)
    print(text, end="", flush=True)
    (folder / "table.md").write_text(text)
    if not importlib.util.find_spec("matplotlib"):
        say(
            f"wrote no plots, since {sys.executable} lacks matplotlib; install it (on Debian, "
            f"python3-matplotlib), and run: gradsum compare --redraw --output {folder}"
        )
        return
    from . import plots

    names = [*plots.draw(results, folder), "table.md"]
    say(f"wrote {', '.join(names)} and results.json in {folder}")


def check(results: Record) -> None:
    if not results["runs"]:
        raise Failure("no method could train")
    for each in results["not_run"]:
        if each["comm"] == "gradsum":
            raise Failure(f"gradsum itself failed: {each['reason']}")
    for run in results["runs"]:
        is_exact = run["wire"] == "exact" and not Method.of(run).steps_alone
        if is_exact and not run["loss_gap"] <= MOST_LOSS_GAP:
            raise Failure(
                f"--comm {run['comm']} on {table.shape_of(run)} did not train as one process does: "
                f"its loss differs by {run['loss_gap']:.3g}"
            )


def main(version: str, gradsum: str, words: Sequence[str]) -> int:
    options = parse(words, version)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    path = options.output / "results.json"
    try:
        if not options.redraw:
            find_programs(Path(gradsum))
        results = load(path) if options.redraw else measure(options, version, path)
        present(results, options.output)
        check(results)
    except (Failure, NetlabError, OSError) as failure:
        say(str(failure))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
