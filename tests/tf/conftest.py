"""TensorFlow has a Python environment of its own, so these tests only start ranks and read how they
ended. What the ranks run is in ranks/."""

import contextlib
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from cluster.jobs import reserve_port
from rigs.programs import ROOT

KERAS_KINDS = {
    "keras": {"KERAS_BACKEND": "tensorflow"},
    "tf-keras": {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "1"},
    "torch": {"KERAS_BACKEND": "torch"},
}


@pytest.fixture(scope="session")
def python():
    folder = subprocess.check_output([ROOT / "tests/rigs/python-env", "tensorflow"], text=True)
    return f"{folder.strip()}/bin/python"


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """For a process that imports Keras, which writes to its home."""
    home = tmp_path_factory.mktemp("keras")
    quiet = {"KERAS_HOME": home, "TF_CPP_MIN_LOG_LEVEL": 2, "CUDA_VISIBLE_DEVICES": ""}
    return {kind: own | quiet | {"OMP_NUM_THREADS": 1} for kind, own in KERAS_KINDS.items()}


class Ranks:
    def __init__(self, forker_of):
        self._forker_of = forker_of

    def run(self, function, *arguments, size=3, keras="keras", **variables):
        """Returns each rank's exit status and log. `function` is like "training.train"."""
        with contextlib.ExitStack() as cleanup:
            job = {"DMLC_NUM_WORKER": size, "DMLC_NUM_SERVER": 0, "GRADSUM_HOST_SCHEDULER": 1}
            job |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": reserve_port(cleanup)}
            forker = self._forker_of(keras)
            print(json.dumps([function, arguments, size, job | variables]), file=forker.stdin)
            forker.stdin.flush()
            return json.loads(forker.stdout.readline())

    def succeed(self, *arguments, **options):
        ends = self.run(*arguments, **options)
        if any(status for status, _ in ends):
            pytest.fail("\n----\n".join(log for _, log in ends), pytrace=False)

    def fail_with(self, words, *arguments, but=(), **options):
        for rank, (status, log) in enumerate(self.run(*arguments, **options)):
            assert rank in but or (status == 1 and words in log.partition("Traceback")[2]), log


@pytest.fixture(scope="session")
def ranks(python, variables):
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def forker_of(kind):
            words = [python, Path(__file__).with_name("ranks") / "forker.py"]
            environment = os.environ | {name: str(v) for name, v in variables[kind].items()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return cleanup.enter_context(subprocess.Popen(words, env=environment, **pipes))

        yield Ranks(forker_of)
