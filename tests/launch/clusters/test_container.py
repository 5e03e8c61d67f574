"""The Dockerfile, built by Buildah with a bare Debian root in place of all three bases."""

import subprocess

import pytest

from launch.clusters.sightings import BENCH, bench_shape
from rigs.programs import ROOT

pytestmark = pytest.mark.slow

BASES = [f"--build-arg={name}_BASE=localhost/base" for name in ("BUILD", "WORKER", "SERVER")]
QUICK_BUILD = "--build-arg=MESON_OPTIONS=-Dcuda=disabled -Dbuildtype=plain"


@pytest.fixture
def buildah(tools, tmp_path):
    folder = tools("containers")
    policy = tmp_path / "policy.json"
    policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')  # images made here
    command = ["env", "BUILDAH_ISOLATION=chroot", folder / "usr/bin/buildah"]
    command += [f"--root={tmp_path}/store", f"--runroot={tmp_path}/run"]

    def run(verb, *words):
        signed = [f"--signature-policy={policy}"] if verb in ("build", "commit", "from") else []
        done = subprocess.run([*command, verb, *signed, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    base = run("from", "scratch")
    run("add", base, folder / "base", "/")
    run("commit", "--rm", base, "base")
    yield run
    run("rm", "--all")
    run("rmi", "--all", "--force")


def test_both_images_build_and_run(buildah):
    build = ["build", "--layers", "--pull-never", f"--file={ROOT}/deploy/container/Dockerfile"]
    for image in ("server", "worker"):
        buildah(*build, *BASES, QUICK_BUILD, f"--target={image}", f"--tag={image}", ROOT)

    server, worker = (buildah("from", "--pull-never", image) for image in ("server", "worker"))
    assert "gradsum" in buildah("run", server, "gradsum-server", "--version")
    assert "gradsum" in buildah("run", worker, "gradsum-bert", "--version")
    job = ["gradsum", "run", "--workers", "2", "--servers", "1", "--", *BENCH]
    assert bench_shape(buildah("run", worker, *job)) == (2, 1)
