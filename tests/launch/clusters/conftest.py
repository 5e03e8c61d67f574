"""Programs that clusters run, and a BERT job to give them."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from bert.driver import made_up_text, prepare, train_command
from rigs.lab import why_unavailable
from rigs.programs import ROOT

NO_PACKAGE_MANAGER = 3


@pytest.fixture(scope="session")
def tools() -> Callable[[str], Path]:
    """tools("slurm") is the folder that tests/rigs/tools fills."""

    def fetch(name: str) -> Path:
        if reason := why_unavailable():
            pytest.skip(reason)
        done = subprocess.run([ROOT / "tests/rigs/tools", name], capture_output=True, text=True)
        if done.returncode == NO_PACKAGE_MANAGER:
            pytest.skip(done.stderr)
        assert done.returncode == 0, done.stderr
        return Path(done.stdout.strip())

    return fetch


@pytest.fixture
def training(build: Path, tmp_path: Path) -> Callable[..., list[str]]:
    """training(*options) is a command that writes to tmp_path / "model"."""
    if not (build / "worker/apps/bert/gradsum-bert").exists():
        pytest.skip("the build left gradsum-bert out; configure it with -Dbert=enabled")
    (tmp_path / "text").write_text(made_up_text(seed=1, documents=40))
    prepare(tmp_path / "text", tmp_path / "corpus", "--vocab-size", 160)
    return lambda *options: list(
        map(str, train_command(tmp_path / "corpus", tmp_path / "model", *options))
    )
