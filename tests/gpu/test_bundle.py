"""The bundle for a GPU host works away from the checkout, so that no real run is lost to it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if not shutil.which("gpu-scenario") or not shutil.which("test-bert-cuda"):
        pytest.skip("the bundle needs a build with CUDA and gradsum-bert")
    folder = tmp_path_factory.mktemp("bundle")
    subprocess.run([Path(__file__).with_name("pack-bundle")], cwd=folder, check=True, timeout=300)
    subprocess.run(["tar", "xf", "gradsum-gpu.tar.gz"], cwd=folder, check=True, timeout=300)
    return folder / "gradsum-gpu"


def run(bundle, *words, **variables):
    environment = {"PATH": os.defpath, "PYTHON": sys.executable} | variables
    command = [bundle / "run", *words]
    return subprocess.run(
        command, cwd=bundle.parent, env=environment, capture_output=True, text=True, timeout=1830
    )


def test_programs_need_only_the_c_and_cpp_libraries_of_the_host(bundle):
    files = [*bundle.glob("bin/*"), *bundle.glob("doubles/*")]
    environment = os.environ | {"LD_LIBRARY_PATH": str(bundle / "lib")}
    lines = subprocess.check_output(["ldd", *files], env=environment, text=True).splitlines()
    outside = {
        line.split(".so")[0].strip() for line in lines if "=>" in line and str(bundle) not in line
    }
    assert outside <= {"libc", "libm", "libpthread", "libresolv", "libgcc_s", "libstdc++"}


@pytest.mark.parametrize(
    ("sections", "checks"),
    [(["workers", "staging", "throughput"], 12), pytest.param([], 32, marks=pytest.mark.slow)],
)
def test_rehearsal_passes(bundle, sections, checks):
    result = run(bundle, "--rehearse", *sections)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("\nok ") == checks


def test_every_packed_test_can_be_imported(bundle):
    result = run(bundle, "--rehearse", "stage", "training", PYTEST_ADDOPTS="--collect-only")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" tests collected") == 3


def test_run_goes_on_after_a_failure_and_reports_it(bundle):
    result = run(bundle, "--rehearse", "staging", GPU_DOUBLE_DEVICES="0")
    assert result.returncode == 1
    verdicts = [line.split()[0] for line in result.stdout.splitlines()[-4:-1]]
    assert verdicts == ["FAILED", "ok", "FAILED"]
