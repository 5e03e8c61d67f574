"""Runs a function on several ranks. They are forked from one process that has imported PyTorch,
which saves seconds for each. Their exits are those of any multiprocessing child."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import gradsum.torch  # noqa: F401
from cluster.jobs import reserve_port

PATIENCE = 240

context = multiprocessing.get_context("forkserver")
# Optimizers import Dynamo, which may start CUDA; after that, a forked child could not use it.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "gradsum.torch",
]
context.set_forkserver_preload(["pytest", "torch", *([] if torch.version.cuda else _SLOW_IMPORTS)])


@dataclass
class End:
    status: int | None
    log: str


def _be_rank(function, arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    function(*arguments)


def torchrun_variables(machines, port):
    """What torchrun would set, given each rank's machine."""
    return [
        {
            "RANK": rank,
            "WORLD_SIZE": len(machines),
            "GROUP_RANK": machine,
            "LOCAL_RANK": machines[:rank].count(machine),
            "LOCAL_WORLD_SIZE": machines.count(machine),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        for rank, machine in enumerate(machines)
    ]


def run_each(function, arguments, variables, abandon=()):
    """One process for each set of variables. Those in `abandon` are killed when the rest end."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        processes = []
        for i, own in enumerate(variables):
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            environment = {**os.environ, "NCCL_HOSTID": str(i), "NCCL_SOCKET_IFNAME": "lo"}
            environment |= {"GLOO_SOCKET_IFNAME": "lo"}
            environment |= {name: str(value) for name, value in own.items()}
            log = folder / str(i)
            log.touch()
            process = context.Process(target=_be_rank, args=(function, arguments, environment, log))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            processes.append(process)
        deadline = time.monotonic() + PATIENCE
        for i, process in enumerate(processes):
            process.join(0 if i in abandon else max(0, deadline - time.monotonic()))
        return [End(p.exitcode, (folder / str(i)).read_text()) for i, p in enumerate(processes)]


def run(function, *arguments, machines=(0, 1), abandon=(), **variables):
    with contextlib.ExitStack() as cleanup:
        each = torchrun_variables(machines, reserve_port(cleanup))
        return run_each(function, arguments, [own | variables for own in each], abandon)


def logs(ends):
    return "\n".join(f"---- rank {i} ({end.status})\n{end.log}" for i, end in enumerate(ends))


def all_well(ends):
    assert all(end.status == 0 for end in ends), logs(ends)


def succeed(function, *arguments, **options):
    all_well(run(function, *arguments, **options))


def join(backend="gradsum", seconds=PATIENCE):
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds))
    return dist.get_rank(), dist.get_world_size()
