"""Weights that were never updated, or that differ between ranks, are not saved."""

import json
import os
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import pytest

from bert.driver import column, refusal, succeed
from bert.train.trials import SMALL
from bert.upheavals import steps_done


@pytest.mark.parametrize(
    "options",
    [
        ("--steps", 1000, "--checkpoint-every", 4),
        ("--steps", 3, "--overlap", "--resume"),
        ("--stop-after", 2),
    ],
)
def test_a_run_whose_updates_are_all_skipped_fails_early_and_saves_nothing(trial, options):
    case = trial("run")
    wild = SMALL | {"num_hidden_layers": 12, "initializer_range": 1, "hidden_size": 128}
    (case.folder / "config.json").write_text(json.dumps(wild))
    message = refusal(*case.command("--wire", "fp16", *options))
    steps = min(options[1], 10)
    assert message.count(f"steps 1 to {steps} were all skipped") >= 2
    assert "try --wire bf16" in message
    assert column(case.output, "skipped") == [True] * steps
    assert not list(case.output.rglob("*.safetensors"))


def flip_a_bit_in_memory(pid, pattern):
    """In every copy of the bytes `pattern` that the process has."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights, _, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in span.split("-"))
            if rights != "rw-p" or inode != "0" or end - start > 2**26:
                continue
            data, at = os.pread(memory.fileno(), end - start, start), -1
            while (at := data.find(pattern, at + 1)) >= 0:
                os.pwrite(memory.fileno(), bytes([pattern[0] ^ 1]), start + at)


def first_bytes_of(name, folder):
    data = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    start = 8 + size + json.loads(data[8 : 8 + size])[name]["data_offsets"][0]
    return data[start : start + 32]


@pytest.mark.parametrize("then", ["goes-on", "stops"])
def test_weights_that_drift_apart_are_named_by_every_rank_and_not_saved(trial, then):
    """Without the next-sentence task the pooler stays as it began, so its bytes can be found."""
    case, name = trial("run", "overlap"), "bert.pooler.dense.weight"
    case.options += ["--no-next-sentence"]
    succeed(*case.command("--steps", 1, "--output", case.folder / "first"))
    with case.started() as run:
        run.reach(1)
        os.kill(victim := run.rank(1), SIGSTOP)
        try:
            flip_a_bit_in_memory(victim, first_bytes_of(name, case.folder / "first"))
        except PermissionError:
            pytest.skip("this system lets no process write to another's memory")
        os.kill(victim, SIGCONT)
        if then == "stops":
            run.process.terminate()
        assert run.finish() == 1, run.log
        assert run.log.count(f"rank 1's \"{name}\" differs from rank 0's") >= 2
    steps = steps_done(case.output)
    assert then == "stops" or steps in (3, 30, 300) or steps % 1000 == 0
    assert not list(case.output.rglob("*.safetensors"))
