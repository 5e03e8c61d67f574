"""The examples, each under another launcher, and the two ways to install the package."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from bert.driver import column
from launch.launchers import started
from rigs.programs import BUILD, ROOT

EXAMPLES = ROOT / "examples"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
GRADSUM_RUN = ["gradsum", "run", "--workers", "2", "--servers", "1", "--procs", "1", "--"]


def output_of(*words):
    with started(*map(str, words), OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="") as launcher:
        output, errors = launcher.communicate(timeout=900)
        assert launcher.returncode == 0, output + errors
        return output


def gain(output):
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss ([\d.]+)", output, re.M)]
    return losses[0] - losses[-1]


def test_bert_learns_under_torchrun_and_ddp():
    assert gain(output_of(*TORCHRUN, *LOOPBACK, EXAMPLES / "bert_ddp.py")) > 0.5


def test_bert_learns_under_gradsum_worker_and_trainer():
    output = output_of(*GRADSUM_RUN, sys.executable, EXAMPLES / "bert_trainer.py")
    assert "DistributedDataParallel trained on 2 ranks" in output and gain(output) > 0.5


def test_a_byteps_script_learns():
    assert gain(output_of(*GRADSUM_RUN, sys.executable, EXAMPLES / "byteps_style.py")) > 1


def test_a_script_that_spawns_its_own_processes_learns():
    assert gain(output_of(sys.executable, EXAMPLES / "translation.py")) > 2


def copy_checkout(folder):
    """A repository of the working tree as it is, uncommitted changes and all."""
    files = output_of("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines()
    for name in files:
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "All"]:
        output_of(*git, *words)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "git+file://"], ids=["folder", "git"])
def test_pip_installs_all_that_a_job_needs(prefix, tmp_path, monkeypatch):
    source, environment = tmp_path / "source", tmp_path / "venv"
    copy_checkout(source)
    others = [each for each in os.get_exec_path() if not Path(each).is_relative_to(BUILD)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(environment / "bin"), *others]))
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True, timeout=300)
    without_cuda = "--config-settings=setup-args=-Dcuda=disabled"
    output_of("pip", "install", without_cuda, f"{prefix}{source}")
    text, example = (
        shutil.copy(source / n, ".")
        for n in ("docs/guides/bert/pretraining.md", "examples/byteps_style.py")
    )
    shutil.rmtree(source)

    output_of("gradsum-bert", "prepare", "--input", text, "--output", "corpus", "--vocab-size", 512)
    train = ["--data", "corpus", "--output", "model", "--model", "tiny", "--seq-len", 32]
    output_of(*GRADSUM_RUN, "gradsum-bert", "train", *train, "--global-batch", 16, "--steps", 60)
    losses = column(tmp_path / "model", "mlm_loss")
    assert sum(losses[-10:]) / 10 < losses[0] - 0.2

    # PyTorch is borrowed from the tests' own environment.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    where = output_of("python", "-c", "import gradsum; print(gradsum._library.lib._name)")
    assert where.startswith(str(packages)) and (packages / "gradsum/py.typed").exists()
    assert gain(output_of(*GRADSUM_RUN, "python", example)) > 1
    assert all(
        shutil.which(name, path=environment / "bin") for name in ("bpslaunch", "gradsum-bench")
    )
