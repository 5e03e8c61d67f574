"""The script of docs/getting-started/first-job.md, launched as that page says."""

import re
import shlex
import subprocess
import sys

from rigs.programs import ROOT


def test_the_first_job_learns_on_every_rank(tmp_path):
    page = (ROOT / "docs/getting-started/first-job.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    line = re.search(r"^gradsum run .*", page, re.M)[0]
    command = [sys.executable if word == "python" else word for word in shlex.split(line)]

    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    losses = dict(re.findall(r"rank (\d): loss (\d+\.\d+)", done.stdout))
    assert sorted(losses) == ["0", "1", "2"]
    assert all(float(loss) < 1e-3 for loss in losses.values())
