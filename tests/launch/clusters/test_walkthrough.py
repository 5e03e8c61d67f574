"""The commands of docs/getting-started/walkthrough.md, made small enough for a lab."""

import re
import shlex
import subprocess
import sys

import pytest

from bert.driver import made_up_text, read_metrics
from rigs.programs import ROOT

SMALL = "--model tiny --seq-len 32 --long-seq-len 64 --global-batch 8 --steps 10 --warmup-steps 2"


@pytest.mark.slow
def test_the_walkthrough_runs(sshd_lab, tmp_path):
    lab, ssh = sshd_lab(hosts=6)
    after_installing = (ROOT / "docs/getting-started/walkthrough.md").read_text().split("## 2.")[1]
    script = "".join(re.findall(r"```sh\n(.*?)```", after_installing, re.S))
    script = re.sub(r".*# hardware\n", "", script)
    for host, name in enumerate(["gpu0", "gpu1", "gpu2", "gpu3", "cpu0", "cpu1"]):
        script = script.replace(name, lab.address(host))
    for old, new in {
        "$hosts": f"$hosts --ssh {shlex.quote(shlex.join(ssh))}",
        "--bytes 1G": "--bytes 1M",
        "--resume": f"--resume {SMALL} --held-out-samples 16",
        "python": sys.executable,
    }.items():
        script = script.replace(old, new)
    (tmp_path / "train.txt").write_text(made_up_text(seed=1, documents=60))
    (tmp_path / "valid.txt").write_text(made_up_text(seed=2, documents=10))

    command = [*lab.beside(0), "sh", "-ec", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "token_str" in done.stdout
    assert "held_out_loss" in read_metrics(tmp_path / "model")[9]
