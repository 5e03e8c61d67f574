#!/usr/bin/env python3
"""Runs PyTorch's own tests of a backend, torch.testing._internal.distributed.distributed_test, from
the installed torch: under Gloo, under gradsum, and under gradsum with a spare server.

It exits 1 if a case passes under Gloo but not under gradsum, unless it is listed here as a test of
Gloo by name. Cases that PyTorch keeps for Gloo, NCCL or MPI alone run too, and those for GPUs run
on the CPU. It needs a build in $GRADSUM_BUILD or build/.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import types
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT / "tests"), str(ROOT / "worker/python")]

import torch  # noqa: E402

from cluster.jobs import make_job  # noqa: E402
from rigs.programs import put_on_path  # noqa: E402

RANKS = 4
KINDS = ["cpu", "gpu"]
SETUPS = ["gloo", "gradsum", "server"]

# The cases that PyTorch runs for Gloo alone, and that expect what is particular to it.
BY_NAME = {
    f"test_barrier_timeout_{group}": "expects Gloo's words for a timeout, and that the ranks which "
    "never call the barrier end well; gradsum tells every rank that the job has failed"
    for group in ("global", "group", "full_group")
}


def is_excused(name, log):
    """Even these must time out, and name the barrier."""
    return name in BY_NAME and bool(re.search(r"gradsum.Error: .* gave up after .* barrier", log))


def on_cpu(device):
    is_gpu = isinstance(device, int) or str(device).startswith("cuda")
    return "cpu" if is_gpu else device


def with_device_on_cpu(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        if "device" in keywords:
            keywords["device"] = on_cpu(keywords["device"])
        return function(*arguments, **keywords)

    return call


def pretend_that_the_cpu_is_a_gpu():
    for name in "arange empty full ones rand randint randn tensor zeros".split():  # noqa: SIM905
        setattr(torch, name, with_device_on_cpu(getattr(torch, name)))
    for kind in torch.Tensor, torch.nn.Module:
        to = with_device_on_cpu(kind.to)
        kind.to = lambda self, *rest, to=to, **named: to(
            self, *map(on_cpu, rest[:1]), *rest[1:], **named
        )
    # test_ddp_uneven_inputs would convolve an image of this size for hours.
    ones = torch.ones
    torch.ones = lambda *shape, **named: ones(
        *((1, 1, 16, 16) if shape == (1, 1, 1000, 1000) else shape), **named
    )
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.clone()
    torch.nn.Module.cuda = lambda module, *_: module
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_, **__: None
    torch.cuda.current_device = lambda: 0

    ddp = torch.nn.parallel.DistributedDataParallel
    construct = ddp.__init__
    ddp.__init__ = lambda self, module, device_ids=None, output_device=None, **rest: construct(
        self, module, **rest
    )


def mark_for_gpus(case):
    @functools.wraps(case)
    def marked(*arguments, **keywords):
        return case(*arguments, **keywords)

    marked.kind = "gpu"
    return marked


def kind_of(case):
    return getattr(case, "kind", "gpu" if "_cuda" in case.__name__ else "cpu")


class LikeGloo(str):
    """A backend's name, for which a case takes the branch that it has for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load():
    """The suite chooses its cases by the backend's name as it is imported."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
    if not importlib.util.find_spec("expecttest"):  # the suite takes only a base class from it
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        sys.modules["expecttest"].TestCase = unittest.TestCase
    common = importlib.import_module("torch.testing._internal.common_distributed")
    common.skip_if_small_worldsize = lambda case: case  # it asks for 8 ranks, where 4 will do
    common.skip_if_no_gpu = mark_for_gpus
    common.skip_if_lt_x_gpu = common.require_n_gpus_for_nccl_backend = lambda *_: mark_for_gpus
    common.init_multigpu_helper = lambda size, _: {rank: [rank] for rank in range(size)}
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    importlib.import_module("gradsum.torch")
    suite.PROFILING_SUPPORTED_BACKENDS.append("gradsum")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("gradsum")
    # Its barrier of files polls ten times a second, and gives up too soon on a busy machine.
    suite.time = types.SimpleNamespace(**vars(time))
    suite.time.sleep = lambda seconds: time.sleep(0.01 if seconds == 0.1 else seconds)
    suite.Barrier.sync.__func__.__defaults__ = (None, 120)
    return suite, {skip.exit_code for skip in common.TEST_SKIPS.values()}


def is_runnable(case):
    reason = getattr(case, "__unittest_skip_why__", "").lower()
    return not reason or ("only" in reason and bool(re.search("nccl|mpi", reason)))


def be_rank(cases, suite, name, rank, variables, folder):
    with open(folder / f"rank {rank}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update({key: str(value) for key, value in variables.items()})
    torch.set_num_threads(1)
    suite.BACKEND, suite.INIT_METHOD = LikeGloo(variables["BACKEND"]), variables["INIT_METHOD"]
    if kind_of(getattr(cases, name)) == "gpu":
        pretend_that_the_cpu_is_a_gpu()
    _kept, reports = multiprocessing.Pipe()
    cases._run(rank, name, str(folder / "store"), reports)


def statuses_of(processes, seconds):
    """Once a rank has failed, the others get a moment to say what they saw."""
    deadline = time.monotonic() + seconds
    while (living := [p.sentinel for p in processes if p.is_alive()]) and (
        left := deadline - time.monotonic()
    ) > 0:
        multiprocessing.connection.wait(living, min(left, 0.2))  # a status follows its sentinel
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 1)
    return [process.exitcode for process in processes]


def run_case(cases, suite, name, setup, seconds):
    """Returns the ranks' exit statuses and their logs."""
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for part in "barrier", "test_dir":
            (folder / part).mkdir()
        variables = {"BACKEND": "gloo" if setup == "gloo" else "gradsum", "TEMP_DIR": folder}
        variables |= {"INIT_METHOD": f"file://{folder}/again", "GLOO_SOCKET_IFNAME": "lo"}
        if setup == "server":  # two machines of two ranks; otherwise each rank is a machine
            job = make_job(cleanup, workers=2, servers=1, procs=RANKS // 2).variables
            environment = os.environ | {key: str(value) for key, value in job.items()}
            log = cleanup.enter_context(open(folder / "server", "w"))
            words = ["gradsum-server", "--persist"]
            server = cleanup.enter_context(subprocess.Popen(words, env=environment, stderr=log))
            cleanup.callback(server.kill)
            variables |= job
        processes = []
        for rank in range(RANKS):
            own = variables | {"GROUP_RANK": rank // 2 if setup == "server" else rank}
            process = multiprocessing.get_context("fork").Process(
                target=be_rank, args=(cases, suite, name, rank, own, folder)
            )
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            processes.append(process)
        statuses = statuses_of(processes, seconds)
        logs = sorted(folder.glob("rank *"))
        return statuses, "".join(f"---- {name}, {each.name}\n{each.read_text()}" for each in logs)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument(
        "--setups", nargs="+", choices=SETUPS, default=SETUPS, help="without gloo, all must pass"
    )
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one case")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    put_on_path()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for module in "torch._dynamo", "torch._inductor.config", "torch.distributed.tensor":
        importlib.import_module(module)  # once, and not in every rank
    suite, skips = load()
    cases = type("Cases", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    names = [name for name in dir(cases) if name.startswith("test_")]
    names = [n for n in names if re.search(arguments.k, n) and is_runnable(getattr(cases, n))]
    names = [name for name in names if kind_of(getattr(cases, name)) in arguments.kinds]
    gc.freeze()  # or every rank would copy the memory that its first collection visits
    passed = {setup: set() for setup in arguments.setups}
    faults = []
    for name in names:
        outcomes, start = {}, time.monotonic()
        for setup in arguments.setups:
            statuses, log = run_case(cases, suite, name, setup, arguments.timeout)
            if statuses[0] in skips and not outcomes:
                break
            outcomes[setup] = "pass" if statuses == [0] * RANKS else "fail"
            if outcomes[setup] == "pass":
                passed[setup].add(name)
            elif outcomes.get("gloo", "pass") == "pass" and not is_excused(name, log):
                faults.append(f"{name} ({setup})")
                print(f"{name} ended with {statuses} ({setup})\n{log}", file=sys.stderr)
        words = ", ".join(f"{setup}: {outcome}" for setup, outcome in outcomes.items())
        print(f"{name}: {words or 'skipped'} ({time.monotonic() - start:.1f} s)", flush=True)

    print(f"\nCases that pass, with PyTorch {torch.__version__} and {RANKS} ranks")
    gloo = passed.get("gloo", set())
    for kind, setup in itertools.product(arguments.kinds, arguments.setups):
        own = {name for name in passed[setup] if kind_of(getattr(cases, name)) == kind}
        beside = f", {len(own & gloo)} of Gloo's among them" if gloo and setup != "gloo" else ""
        print(f"{kind} cases, {setup}: {len(own)}{beside}")
    for name in sorted(gloo & BY_NAME.keys()):
        print(f"Tests Gloo by name: {name}, which {BY_NAME[name]}")
    for fault in faults:
        print(f"FAILED: {fault}")
    return 1 if faults or not any(passed.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
