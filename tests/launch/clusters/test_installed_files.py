"""What `meson install` lays down for clusters, and whether systemd accepts the units."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest

from cluster.jobs import make_job, read_until
from launch.launchers import started
from rigs.lab import SECRET

ROLES = ["scheduler", "secret", "server", "worker"]


@pytest.fixture(scope="module")
def stage(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    install = ["meson", "install", "-C", build, "--no-rebuild", "--quiet", "--destdir", folder]
    subprocess.run(install, check=True)
    return folder


@pytest.fixture(scope="module")
def prefix(stage):
    return next(stage.rglob("bin/gradsum")).parents[1]


def test_the_examples_are_under_share(prefix):
    examples = prefix / "share/gradsum"
    assert (examples / "slurm/gradsum.sbatch").is_file()
    assert (examples / "kubernetes/kustomization.yaml").is_file()
    assert os.access(examples / "kubernetes/submit", os.X_OK)


def test_systemd_accepts_the_units(stage, prefix):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is missing; tests/run leaves it out, as it is the init system")
    units = prefix / "lib/systemd/system"
    for role in ROLES:
        unit = units / f"gradsum-{role}@.service"
        unit.write_text(unit.read_text().replace("ExecStart=/", f"ExecStart={stage}/"))
    names = [f"{units}/gradsum-{role}@bert.service" for role in ROLES]
    done = subprocess.run(["systemd-analyze", "verify", *names], capture_output=True, text=True)
    # A key that is misspelt is only a warning.
    assert done.returncode == 0 and "gradsum" not in done.stderr, done.stderr


def test_the_units_find_their_secret_with_the_specifiers_of_systemd_249(prefix):
    """%d came with systemd 251. An older one drops the whole line, and so the secret."""
    for role in ("scheduler", "server", "worker"):
        unit = (prefix / f"lib/systemd/system/gradsum-{role}@.service").read_text()
        assert set(re.findall("%(.)", unit)) <= set("inS")
        assert "LoadCredential=secret:" in unit
        assert "Environment=GRADSUM_SECRET_FILE=/run/credentials/%n/secret\n" in unit


def test_a_job_outlives_a_stop_of_the_scheduler_s_unit_and_is_found_after_its_start(
    prefix, tmp_path
):
    unit = (prefix / "lib/systemd/system/gradsum-scheduler@.service").read_text()
    settings = dict(re.findall(r"^(\w+)=(.*)", unit, re.M))
    start = shlex.split(re.sub(r"/\S*/bin/", "", settings["ExecStart"]))
    with contextlib.ExitStack() as cleanup:
        job = make_job(cleanup, 2, GRADSUM_SECRET=SECRET)
        first = cleanup.enter_context(started(*start, **job.variables))
        for machine in range(2):
            job.start_worker(machine, "until", str(tmp_path / "stop"))
        job.running_ranks()
        first.send_signal(signal.Signals[settings["KillSignal"]])
        first.finish()
        second = cleanup.enter_context(started(*start, **job.variables))
        read_until(second.stderr, "the job is running already")
        (tmp_path / "stop").touch()
        job.succeeds()
        assert second.poll() is None
