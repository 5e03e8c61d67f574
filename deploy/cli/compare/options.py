"""The command line."""

import argparse
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from . import slurm
from .methods import LIBRARIES, WIRE_BYTES, WITH_FEEDBACK, WORKER_SHARES

SUMMARY = """\
Trains BERT with the same data and seed in one process, over allreduce libraries and over gradsum.
On real machines it first checks the hosts and the links, uses their GPUs, and also times plain
allreduces. It prints tables, and writes them with results.json and plots into a folder. The
machines are those of the host files, or else of the Slurm job that it runs in. Without either it
emulates a cluster on this machine, which needs root. Defaults are in ()."""

EXAMPLE = """\
examples:
  sudo gradsum compare --workers 4 --servers 4 --rate 200mbit
  sudo gradsum compare --worker-rates 3x200mbit,150mbit --server-rates 400mbit,2x50mbit
  sbatch --nodes=8 --gpus-per-node=8 --exclusive : --nodes=4 --exclusive --wrap 'gradsum compare'
  gradsum compare --worker-hostfile gpus --server-hostfile spares --rate 25gbit \\
      --data corpus --model large --seq-len 128 --global-batch 2048 -- --optimizer lamb"""

# The trainer's options that the comparison sets, or that would spoil it.
OURS = {"data", "model", "seq-len", "global-batch", "steps", "seed", "device", "comm", "wire"}
OURS |= {"output", "resume", "stop-after", "long-seq-len", "sync-every"}
MOST_EMULATED_HOSTS = 250
MOST_MACHINES = 4096


def at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[0-9]+", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"takes a whole number from {least}, not '{text}'")
        return int(text)

    return read


def tensor_bytes(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12})([kmg]?)", text, re.I)
    size = int(found[1]) << 10 * ["", "k", "m", "g"].index(found[2].lower()) if found else 1
    if size % 4:
        raise argparse.ArgumentTypeError(f"takes a multiple of 4 such as 256M or 1G, not '{text}'")
    return size


def bits_per_second(text: str) -> float:
    """As gradsum plan reads it. "GBps" would be bytes."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt])(?:bit(?:/s)?|(?-i:b)ps)", text, re.I)
    rate = float(found[1]) * 1e3 ** ("kmgt".index(found[2].lower()) + 1) if found else 0
    if rate < 1e3:
        raise argparse.ArgumentTypeError(f"takes a rate such as 400mbit or 25gbit, not '{text}'")
    return rate


def rate_list(text: str) -> list[float]:
    """As gradsum plan reads it: "3x25gbit,10gbit" is four machines."""
    rates: list[float] = []
    for item in text.split(","):
        count, rate = re.findall(r"(?:0*([1-9][0-9]*)x)?(.*)", item, re.S)[0]
        if len(rates) + float(count or 1) > MOST_MACHINES:
            raise argparse.ArgumentTypeError(f"lists more than {MOST_MACHINES} machines")
        try:
            rates += [bits_per_second(rate)] * int(count or 1)
        except argparse.ArgumentTypeError:
            message = f"takes a list such as 3x25gbit,10gbit, and cannot read '{item}'"
            raise argparse.ArgumentTypeError(message) from None
    return rates


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the cluster").add_argument
    add("--workers", type=at_least(2), metavar="N", help="worker machines (4, or every host)")
    add("--servers", type=at_least(0), metavar="K", help="spare machines (N; or those listed)")
    add("--procs", type=at_least(1), metavar="L", help="a worker's processes (one a GPU, or 1)")
    add("--rate", type=bits_per_second, help="of each link, for the bound (found; or 100mbit)")
    add("--worker-rates", type=rate_list, metavar="LIST", help="each one's, as 3x400mbit,100mbit")
    add("--server-rates", type=rate_list, metavar="LIST", help="(--rate, or the slowest worker's)")
    add("--worker-hostfile", type=Path, metavar="FILE", help="real machines, as for gradsum run")
    add("--server-hostfile", type=Path, metavar="FILE")
    add("--ssh", type=shlex.split, metavar="COMMAND", help="in place of ssh")
    add("--scheduler-address", metavar="HOST", help="how the hosts reach the first worker")


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the training").add_argument
    add("--data", type=Path, metavar="DIR", help="a corpus that every worker has (made-up text)")
    add("--held-out", type=Path, metavar="DIR", help="one to plot the loss on, against time")
    add("--model", metavar="SIZE", help="tiny, mini, base or large (mini; on GPUs, large)")
    add("--seq-len", type=at_least(1), metavar="N", help="(64; 128)")
    add("--global-batch", type=at_least(1), metavar="N", help="(4 for each process; 32)")
    add("--steps", type=at_least(1), metavar="N", help="timed steps (5; 10)")
    add("--warmup", type=at_least(0), metavar="N", help="steps before those (2; 3)")
    add("--seed", type=at_least(0), default=0, metavar="N", help="(0)")
    add("--device", choices=["auto", "cpu", "cuda"], help="(GPUs if real hosts have them)")
    add("options", nargs="*", metavar="-- OPTION", help="more options for gradsum-bert train")


def add_comparison_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the comparison").add_argument
    comms, wires = list(LIBRARIES), list(WIRE_BYTES)
    add("--comms", nargs="+", choices=comms, default=comms, metavar="NAME",
        help=f"of {', '.join(comms)} (all)")  # fmt: skip
    add("--wires", nargs="+", choices=wires, default=["exact", "bf16", "int8"], metavar="NAME",
        help=f"of {', '.join(wires)} (exact, bf16, int8)")  # fmt: skip
    add("--sync-every", nargs="+", type=at_least(1), default=[], metavar="H",
        help="also run gradsum with H local steps between sums, in each format")  # fmt: skip
    add("--max-staleness", nargs="+", type=at_least(1), default=[], metavar="S",
        help="also run gradsum asynchronously, with this GRADSUM_MAX_STALENESS")  # fmt: skip
    add("--worker-shares", nargs="+", choices=WORKER_SHARES, default=WORKER_SHARES, metavar="NAME",
        help="gradsum's GRADSUM_WORKER_SHARE on GPUs: cpu, nccl (both)")  # fmt: skip
    add("--bench-bytes", type=tensor_bytes, metavar="SIZE",
        help="the largest allreduce to time, or 0 (up to 1G; emulated: 0)")  # fmt: skip
    add("--scaling", nargs="*", type=at_least(2), metavar="N",
        help="fewer workers to run too; give no N for none (2, 3, 4, 6, 8, 12...)")  # fmt: skip
    add("--uneven", action=argparse.BooleanOptionalAction,
        help="also slow some emulated links down (if no option describes the cluster)")  # fmt: skip
    add("--output", type=Path, default=Path("comparison"), metavar="DIR", help="(comparison)")
    add("--overwrite", action="store_true", help="replace the results that are there")
    add("--redraw", action="store_true", help="only make the table and plots from results.json")
    add("--timeout", type=at_least(1), default=1800, metavar="S", help="for each run (1800)")


def check_rates(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for role in ("worker", "server"):
        count, rates = getattr(options, f"{role}s"), getattr(options, f"{role}_rates")
        if rates and count not in (None, len(rates)):
            parser.error(f"--{role}s is {count}, but --{role}-rates lists {len(rates)}")
    if options.worker_rates and len(options.worker_rates) < 2:
        parser.error("--worker-rates must list at least 2 machines, as 2x400mbit does")
    if options.worker_rates:
        options.rate = options.rate or min(options.worker_rates)
    if options.server_rates and options.is_real and not options.rate:
        parser.error("--server-rates needs --rate or --worker-rates")
    if options.uneven and (options.is_real or options.worker_rates or options.server_rates):
        parser.error("--uneven is for an emulated cluster with one --rate")
    if options.uneven is None:
        cluster = ["workers", "servers", "rate", "worker_rates", "server_rates"]
        options.uneven = not options.is_real and all(
            getattr(options, name) is None for name in cluster
        )


def check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for word in options.options:
        if word.startswith("--") and (name := word[2:].partition("=")[0]) in OURS:
            parser.error(f"--{name} cannot follow '--': the comparison decides it")
    if options.held_out and not options.data:
        parser.error("--held-out needs --data, with the same vocabulary")
    for name in "sync_every", "max_staleness":
        if getattr(options, name) and "gradsum" not in options.comms:
            parser.error(f"--{name.replace('_', '-')} needs gradsum among --comms")
    if options.max_staleness and set(options.wires) <= set(WITH_FEEDBACK):
        parser.error("--max-staleness needs a format without error feedback among --wires")
    if options.steps and options.steps < (most := max(options.sync_every, default=0)):
        parser.error(f"--steps is {options.steps}, too few to time a round of --sync-every {most}")
    options.is_real = bool(options.worker_hostfile) or slurm.is_allocated()
    check_rates(parser, options)
    if options.server_hostfile and not options.worker_hostfile:
        parser.error("--server-hostfile needs --worker-hostfile")
    if options.is_real:
        return
    if options.ssh or options.scheduler_address:
        parser.error("the options for other hosts need --worker-hostfile")
    options.workers = options.workers or len(options.worker_rates or []) or 4
    if options.servers is None:
        options.servers = len(options.server_rates or []) or options.workers
    options.procs = options.procs or 1
    options.rate = options.rate or 100e6
    options.device = options.device or "cpu"
    options.bench_bytes = options.bench_bytes or 0
    if options.workers + options.servers > MOST_EMULATED_HOSTS:
        parser.error(f"at most {MOST_EMULATED_HOSTS} machines can be emulated")


def parse(words: Sequence[str], version: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="gradsum compare",
        usage="%(prog)s [OPTION...] [-- TRAINER_OPTION...]",
        description=SUMMARY,
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gradsum {version}")
    add_cluster_options(parser)
    add_training_options(parser)
    add_comparison_options(parser)
    options = parser.parse_args(words)
    for name in ("comms", "wires", "worker_shares", "sync_every", "max_staleness"):
        setattr(options, name, [*dict.fromkeys(getattr(options, name))])
    check(parser, options)
    return options
