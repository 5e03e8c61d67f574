"""The machines of the Slurm allocation that the command runs in."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import Failure

SHELL = Path(__file__).resolve().with_name("slurm-shell")


def is_allocated() -> bool:
    return "SLURM_JOB_ID" in os.environ and "SLURM_JOB_NODELIST" in os.environ


def scontrol(*words: str) -> str:
    try:
        done = subprocess.run(["scontrol", *words], capture_output=True, text=True, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"cannot ask scontrol about the Slurm job: {error}") from None
    if done.returncode != 0 or not done.stdout.strip():
        raise Failure(f"scontrol {' '.join(words)} failed: {done.stderr.strip()}")
    return done.stdout


def expand(nodes: str) -> list[str]:
    return scontrol("show", "hostnames", nodes).split()


def count_gpus(resources: str) -> int:
    """Of a list such as "gpu:h100:8(IDX:0-7),nic:2"."""
    return sum(map(int, re.findall(r"\bgpu(?::[^:(]+)?:([0-9]+)\(", resources)))


def step_options() -> dict[str, list[str]]:
    """For each node. A step that did not ask for the job's GPUs there would get those of one of its
    tasks, ask for those of all its nodes, or get none."""
    options: dict[str, list[str]] = {}
    job = scontrol("--details", "--oneliner", "show", "job", os.environ["SLURM_JOB_ID"])
    for component in job.splitlines():
        group = [f"--het-group={n}" for n in re.findall(r" HetJobOffset=([0-9]+)", component)]
        for nodes, resources in re.findall(r" Nodes=(\S+) CPU_IDs=.*? GRES=(\S*)", component):
            gpus = [f"--gres=gpu:{count}"] if (count := count_gpus(resources)) else []
            options = dict.fromkeys(expand(nodes), group + gpus) | options
    return options


@contextlib.contextmanager
def shell() -> Iterator[list[str]]:
    """The command that takes ssh's place."""
    with tempfile.NamedTemporaryFile("w", prefix="gradsum-compare-nodes-") as table:
        for node, options in step_options().items():
            print(node, *options, file=table, flush=True)
        yield ["bash", str(SHELL), table.name]


def machines(workers: int | None, servers: int | None) -> tuple[list[str], list[str]]:
    """A heterogeneous job's first component has the workers, and the others the spare machines.
    Any other job's last `servers` nodes are spare."""
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise Failure("srun has started it once for each task; run it once, under sbatch or salloc")
    if (size := int(os.environ.get("SLURM_HET_SIZE", 1))) > 1:
        first, *others = map(
            expand, (os.environ[f"SLURM_JOB_NODELIST_HET_GROUP_{i}"] for i in range(size))
        )
        spare = [*dict.fromkeys(node for nodes in others for node in nodes if node not in first)]
    else:
        nodes = expand(os.environ["SLURM_JOB_NODELIST"])
        split = max(0, len(nodes) - (servers or 0))
        first, spare = nodes[:split], nodes[split:]
    if len(first) < (workers or 2) or len(spare) < (servers or 0):
        raise Failure(
            f"it needs {workers or 'at least 2'} workers and {servers or 0} spare machines, but "
            f"the Slurm job has {len(first) + len(spare)} nodes"
            + (f", {len(first)} in its first component" if size > 1 else "")
        )
    return first[:workers], spare[:servers]
