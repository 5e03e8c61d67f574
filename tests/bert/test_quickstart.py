"""deploy/quickstart, on the build under test."""

import pytest

from bert.driver import column, refusal, succeed
from rigs.programs import ROOT

QUICKSTART = ROOT / "deploy/quickstart"


def test_the_quickstart_learns_from_the_docs(tmp_path):
    result = succeed("env", f"GRADSUM_QUICKSTART_OUTPUT={tmp_path}", QUICKSTART)
    assert "2 processes" in result.stderr and "warning" not in result.stderr
    losses = column(tmp_path / "model", "mlm_loss")
    assert sum(losses[-20:]) / 20 < losses[0] - 0.8
    assert (tmp_path / "model/model.safetensors").exists()


@pytest.mark.slow
def test_the_quickstart_takes_a_users_text_and_can_run_again(tmp_path, text):
    for _ in range(2):
        succeed("env", f"GRADSUM_QUICKSTART_OUTPUT={tmp_path}", QUICKSTART, text)
    assert text.read_text().split()[1] in (tmp_path / "model/vocab.txt").read_text().split()


def test_a_missing_text_is_named_before_any_set_up():
    assert refusal(QUICKSTART, "no-such.txt") == (
        "quickstart: 'no-such.txt' is not a file that can be read\n"
    )
