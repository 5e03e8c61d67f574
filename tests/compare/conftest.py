import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def this_python_and_a_trainer(build, monkeypatch, tmp_path):
    if not (build / "worker/apps/bert/gradsum-bert").exists():
        pytest.skip("the build left gradsum-bert out; configure it with -Dbert=enabled")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def baselines(build):
    if len(list((build / "worker/apps/baselines/modules").glob("*.so"))) < 2:
        pytest.skip("the build lacks the module of Open MPI or of Gloo")
