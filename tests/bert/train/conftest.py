"""The `trial` fixture. Some stops are made under MPICH, which the launchers' tests can fetch."""

import contextlib
import os
import shutil

import pytest

from bert.train.trials import OPTIONS, OVER_MPI, Trial
from cluster.jobs import reserve_port
from launch.clusters.conftest import tools

__all__ = ["tools"]


@pytest.fixture
def trial(tmp_path, corpus, held_out, build, tools, monkeypatch):
    def make(layout, options="plain", name="trial"):
        words = (OPTIONS | OVER_MPI)[options]
        for comm in {"gloo", "mpi"}.intersection(words):
            if not (build / f"worker/apps/baselines/modules/{comm}.so").exists():
                pytest.skip(f"the build has no {comm}.so; configure it with -D{comm}=enabled")
        if layout == "mpirun" and not shutil.which("mpirun"):
            pytest.skip("Open MPI's mpirun is not installed")
        if layout.startswith("mpich"):
            libraries = [str(each.parent) for each in tools("mpich").rglob("libslurm.so*")]
            monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(libraries))
            monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tools('mpich')}/usr/bin")
        return Trial(tmp_path / name, corpus, held_out, layout, words, reserve_port(cleanup))

    with contextlib.ExitStack() as cleanup:
        yield make
