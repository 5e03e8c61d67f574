"""gradsum compare in a Slurm job, under Debian's Slurm: two nodes with GPUs, and two without."""

import os
import re
import shlex
from pathlib import Path

import pytest
from deploy.cli.compare.slurm import count_gpus

from compare.comparisons import QUICK, methods_of, written
from launch.clusters.conftest import tools  # noqa: F401
from launch.clusters.test_slurm import Batch, empty_queue, slurm  # noqa: F401
from rigs.programs import ROOT

pytestmark = pytest.mark.slow

SHORT = [*QUICK, "--wires", "exact", "--scaling", "--bench-bytes", "64K"]


def submit(cluster, options, line):
    """Returns the job's exit code and its log."""
    script = Path("script").absolute()
    python = os.environ["PATH"].partition(":")[0]
    script.write_text(f"#!/bin/sh\ncd {Path.cwd()}\nPATH={python}:$PATH\n{line}\n")
    batch = Batch(cluster, [], options.split(), script)
    return batch.finish(), batch.log


@pytest.fixture
def sbatch(request):
    return lambda *words: submit(request.getfixturevalue("slurm"), *words)


def test_a_heterogeneous_jobs_second_component_is_spare(sbatch, baselines):
    line = shlex.join(["gradsum", "compare", *SHORT])
    status, log = sbatch("--nodes=2 --gpus-per-node=8 : --nodes=1", line)
    assert status == "0:0", log
    _, results = written()
    methods = [("mpi", 0), ("gloo", 0), ("gradsum", 0), ("gradsum", 1)]
    assert methods_of(results) == [(comm, "exact", 2, servers) for comm, servers in methods]
    assert [(run["comm"], run["servers"]) for run in results["benches"]] == methods
    assert [host["name"] for host in results["fabric"]["hosts"]] == ["host0", "host1", "host2"]


def test_a_plain_jobs_last_nodes_can_be_spare(sbatch):
    line = shlex.join(["gradsum", "compare", *SHORT, "--comms", "gradsum", "--servers", "1"])
    status, log = sbatch("--nodes=4 --ntasks-per-node=2", f"{line} --procs 2")
    assert status == "0:0", log
    assert methods_of(written()[1]) == [("gradsum", "exact", 3, 0), ("gradsum", "exact", 3, 1)]


TWO_STEPS_AT_ONCE = """
import subprocess
from deploy.cli.compare import slurm
with slurm.shell() as shell:
    line = "touch {}; until [ -e {} ]; do sleep 0.1; done; echo $SLURM_GPUS_ON_NODE GPUs"
    steps = [subprocess.Popen([*shell, "host1", line.format(*pair)]) for pair in ("ab", "ba")]
    assert [step.wait() for step in steps] == [0, 0]
"""


@pytest.mark.parametrize(
    "options",
    [
        "--gres=gpu:4",
        "--gpus=8 --gpus-per-node=4",
        "--gpus=16",
        "--ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=1",
        "--ntasks-per-node=2 --gpus-per-task=2 : --nodes=1",
    ],
)
def test_steps_overlap_and_get_all_of_the_jobs_gpus(sbatch, options):
    line = shlex.join(["env", f"PYTHONPATH={ROOT}", "python3", "-c", TWO_STEPS_AT_ONCE])
    status, log = sbatch(f"--nodes=2 {options}", line)
    wanted = "8" if options == "--gpus=16" else "4"
    assert (status, re.findall(r"(\S*) GPUs", log)) == ("0:0", [wanted] * 2), log


def test_gpus_of_a_named_type_are_counted():
    lists = ["gpu:h100:8(IDX:0-7),nic:2", "gpu:1g.10gb:2(IDX:0-1),gpu:4090:1(IDX:2)", "nic:2", ""]
    assert [count_gpus(each) for each in lists] == [8, 3, 0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "gradsum compare --servers 1",
            "at least 2 workers and 1 spare machines, but the Slurm job",
        ),
        ("srun gradsum compare", "srun has started it once for each task"),
    ],
)
def test_a_job_that_does_not_suit_is_refused(sbatch, line, message):
    status, log = sbatch("--nodes=2", line)
    assert status == "1:0" and message in log
