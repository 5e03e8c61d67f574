"""A pytest plugin with which the bundle runs the doubles' tests on one real GPU.
It stands in for conftest.py, and skips what only the doubles can do."""

import re
import signal
from typing import Any

import pytest

from gpu.jobs import Layout, Result

# A GPU runs one process at a time, so each of NCCL's steps waits for every rank's turn.
MOST_RANKS = 6
NEED_TWO_GPUS = {"test_wrong_buffers_are_refused_and_the_job_goes_on"}


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: the bundle runs these too")
    # A script's background job ignores SIGINT, and so would every program that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def build() -> None:
    pytest.skip("it needs a build folder")


@pytest.fixture
def netlab() -> None:
    pytest.skip("it needs network namespaces")


@pytest.fixture
def gpu_doubles(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Leaves the bundle's modules in place, and puts every rank on its one GPU."""
    if request.function.__name__ in NEED_TWO_GPUS:
        pytest.skip("it needs two GPUs")
    attempt = Layout.attempt

    def on_one_gpu(
        self: Layout, *command: object, script: str = 'exec "$@"', **variables: Any
    ) -> Result:
        needed = set(re.findall(r"GPU_DOUBLE_\w+", " ".join([script, *variables])))
        if needed - {"GPU_DOUBLE_TRACE"}:
            pytest.skip(f"it needs {', '.join(sorted(needed))}")
        if self.ranks > MOST_RANKS:
            pytest.skip(f"{self.ranks} ranks are too many for one GPU")
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        script = f"export NCCL_HOSTID=$RANK\n{script}"
        result = attempt(self, *command, script=script, GPU_DOUBLE_DEVICES=1, **variables)
        if needed and result.returncode == 0:
            pytest.skip("its job succeeded, but only the doubles can count its calls")
        return result

    monkeypatch.setattr(Layout, "attempt", on_one_gpu)
