"""Checkpoints: a run that is stopped in any way goes on to the same bits, or says why it cannot."""

import json
import math
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from bert.driver import (
    attempt,
    column,
    contents,
    job,
    prepare,
    read_weights,
    refusal,
    succeed,
    train_command,
)
from rigs.programs import ROOT

TWENTY = ("--steps", 20, "--global-batch", 3, "--seq-len", 16, "--checkpoint-every", 5)
RESTART_COUNTS = (
    "GRADSUM_RESTART_COUNT",
    "SLURM_RESTART_COUNT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
)


def checkpoints(output):
    return sorted(path.name for path in output.glob("checkpoint*"))


def assert_same_run(output, expected):
    assert read_weights(output) == read_weights(expected)
    for name in ("step", "loss", "learning_rate", "gradient_norm", "epoch", "skipped"):
        assert column(output, name) == column(expected, name), name


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    output = tmp_path_factory.mktemp("whole")
    succeed(*train_command(corpus, output, *TWENTY))
    return output


@pytest.fixture(scope="module")
def first_half(tmp_path_factory, corpus):
    output = tmp_path_factory.mktemp("half")
    assert (
        "add --resume"
        in succeed(*train_command(corpus, output, *TWENTY, "--stop-after", 10)).stdout
    )
    return output


@pytest.fixture
def half(tmp_path, first_half):
    return shutil.copytree(first_half, tmp_path / "out")


@pytest.fixture
def resume(corpus, half):
    return train_command(corpus, half, *TWENTY, "--resume")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        pytest.param([], (), id="alone"),
        pytest.param([], ("--long-seq-len", 48, "--long-steps", 10), id="between-phases"),
        pytest.param([], ("--long-seq-len", 48, "--long-steps", 13), id="in-second-phase"),
        pytest.param(job(2, 1), ("--optimizer", "lamb", "--schedule", "cosine"), id="lamb"),
        pytest.param(job(2, 1), ("--overlap", "--wire", "int8"), id="overlap-int8"),
    ],
)
def test_ten_and_ten_steps_equal_twenty(tmp_path, corpus, launcher, options):
    def train(name, *more):
        succeed(*launcher, *train_command(corpus, tmp_path / name, *TWENTY, *options, *more))

    train("whole", "--checkpoint-every", 0)
    train("halves", "--checkpoint-every", 0, "--stop-after", 10)
    assert checkpoints(tmp_path / "halves") == ["checkpoint-10"]
    train("halves", "--resume")
    assert_same_run(tmp_path / "halves", tmp_path / "whole")


@pytest.mark.usefixtures("gpu_doubles")
def test_the_loss_scale_of_fp16_is_resumed_and_overlap_skips_the_same_steps(tmp_path, corpus):
    def train(name, *more):
        small = ("--steps", 4, "--global-batch", 1, "--seq-len", 8, "--clip-norm", 0)
        options = (*small, "--device", "cuda", "--precision", "fp16", *more)
        succeed(*train_command(corpus, tmp_path / name, *options))

    train("whole")
    train("halves", "--stop-after", 2, "--overlap")
    assert (
        json.loads((tmp_path / "halves/checkpoint-2/state.json").read_text())["loss_scale"] < 65536
    )
    train("halves", "--resume", "--overlap")
    assert column(tmp_path / "halves", "skipped") == column(tmp_path / "whole", "skipped")
    assert read_weights(tmp_path / "halves") == read_weights(tmp_path / "whole")


def test_the_last_few_are_kept_and_a_finished_run_resumes_at_its_end(tmp_path, corpus, whole):
    assert checkpoints(whole) == ["checkpoint-10", "checkpoint-15", "checkpoint-20"]
    output = shutil.copytree(whole, tmp_path / "out")
    (output / "model.safetensors").unlink()
    succeed(*train_command(corpus, output, *TWENTY, "--resume"))
    assert_same_run(output, whole)
    longer = ("--resume", "--steps", 22, "--keep-checkpoints", 1)
    log = succeed(*train_command(corpus, output, *TWENTY, *longer)).stderr
    assert "resuming with --steps 22, but the checkpoint had --steps 20" in log
    assert checkpoints(output) == ["checkpoint-22"]


def test_hugging_face_loads_a_checkpoint(whole, reference):
    saved, final = (reference.load(path).state_dict() for path in (whole / "checkpoint-20", whole))
    assert all(saved[name].equal(final[name]) for name in final)


@pytest.mark.parametrize(
    ("calls", "count"),
    [
        ("write", 12),
        ("/^rename", 1),
        ("/^rename", 7),
        ("/^rename", 8),
        ("/^rename", 9),
        ("/^unlink", 3),
    ],
)
def test_sigkill_in_the_middle_of_a_save_loses_nothing(half, whole, resume, calls, count):
    """Seven files get their names, then the folder gets its own, then an old one is removed."""
    if not shutil.which("strace") or attempt("strace", "true").returncode != 0:
        pytest.skip("strace, which sends the signal at an exact system call, cannot run here")
    killer = ("strace", "-o", os.devnull, "-e", f"inject={calls}:signal=KILL:when={count}")
    if calls == "write":
        killer += ("-P", half / "checkpoint.partial/first-moments.safetensors.partial")
    assert attempt(*killer, *resume, "--keep-checkpoints", 2).returncode == -signal.SIGKILL
    assert "checkpoint.partial" in checkpoints(half) or count == 9
    assert "trying the checkpoint before" not in succeed(*resume).stderr
    assert_same_run(half, whole)
    assert checkpoints(half) == checkpoints(whole)


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, corpus, half, whole, resume):
    if attempt("unshare", "--map-root-user", "--mount", "true").returncode != 0:
        pytest.skip("a small disk of our own needs a mount namespace, which is refused here")
    before, disk = contents(half / "checkpoint-10"), tmp_path / "disk"
    size = int(2.5 * sum(map(len, before.values())))
    command = shlex.join(map(str, train_command(corpus, disk, *TWENTY, "--resume")))
    script = f"""
        mkdir {disk} && mount -t tmpfs -o size={size} none {disk} && mv {half}/* {disk} || exit 9
        {command}; status=$?
        mv {disk}/* {half}; exit $status
    """
    message = refusal("unshare", "--map-root-user", "--mount", "sh", "-c", script)
    assert "step 15 was not saved" in message
    assert "No space left on device" in message
    assert checkpoints(half) == ["checkpoint-10", "checkpoint-5"]
    assert contents(half / "checkpoint-10") == before
    succeed(*resume)
    assert_same_run(half, whole)


def test_other_workers_resume_from_files_that_only_rank_0_sees(tmp_path, half, whole, resume):
    script = f'[ $DMLC_WORKER_ID = 0 ] || set -- "$@" --output {tmp_path}/elsewhere; exec "$@"'
    succeed(*job(3, 1), "sh", "-c", script, "sh", *resume)
    assert column(half, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    assert math.dist(read_weights(half), read_weights(whole)) < 1e-3
    assert not (tmp_path / "elsewhere").exists()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda path: os.truncate(path, 5000), " does not match its checksum"),
        ("second-moments.safetensors", flip_a_bit, " does not match its checksum"),
        ("first-moments.safetensors", os.unlink, " is missing"),
        ("state.json", replace('"sample": 30', '"sample": 31'), " does not match its checksum"),
        ("state.json", lambda path: os.truncate(path, 40), ", line 4"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    half, whole, resume, name, damage, message
):
    damage(half / "checkpoint-10" / name)
    assert f"checkpoint-10/{name}{message}" in succeed(*resume).stderr
    assert_same_run(half, whole)
    assert "checkpoint-10.damaged" in checkpoints(half)


def test_a_run_does_not_start_afresh_beside_checkpoints_that_it_cannot_use(half, resume):
    replace('"version": 1', '"version": 2')(half / "checkpoint-10/state.json")
    assert "has format version 2" in refusal(*resume)
    for step in (5, 10):
        (half / f"checkpoint-{step}/state.json").unlink()
    assert "no earlier checkpoint; --init-from starts from weights alone" in refusal(*resume)
    assert len(column(half, "step")) == 10


def test_another_model_or_corpus_is_refused(tmp_path, text, held_out, half, resume):
    prepare(text, tmp_path / "other", "--vocab-size", 99)
    assert "another vocabulary" in refusal(*resume, "--data", tmp_path / "other")
    assert "on other text" in refusal(*resume, "--data", held_out)
    assert "has 2 layers of width 128" in refusal(*resume, "--model", "mini")
    assert "already past --steps 9" in refusal(*resume, "--steps", 9)
    assert len(column(half, "step")) == 10


def test_a_longer_length_adds_positions(half, resume, reference):
    succeed(*resume, "--seq-len", 520, "--stop-after", 1, "--learning-rate", 0)
    name = "bert.embeddings.position_embeddings.weight"
    old, new = (reference.load(half / f"checkpoint-{n}").state_dict()[name] for n in (10, 11))
    assert new[:512].equal(old)
    assert float(new[512:].std()) == pytest.approx(0.02, rel=0.2)


def test_checkpoints_are_deleted_only_on_request(corpus, half):
    assert "give --resume to go on" in refusal(*train_command(corpus, half))
    first_attempt = [f"{name}=0" for name in RESTART_COUNTS]
    anew = train_command(corpus, half, "--overwrite")
    for name in RESTART_COUNTS:
        message = refusal("env", *first_attempt, f"{name}=1", *anew)
        assert name in message and "--overwrite would delete the checkpoint of step 10" in message
    succeed("env", *first_attempt, *anew)
    assert checkpoints(half) == []


@pytest.mark.parametrize("file", ["kubernetes/job.yaml", "systemd/gradsum-worker@.service.in"])
def test_launchers_that_count_no_restarts_never_delete_checkpoints(corpus, half, file):
    text = (ROOT / "deploy" / file).read_text()
    name, value = re.search(r"(\w+_RESTART_COUNT)\W+(\d+)", text).groups()
    anew = train_command(corpus, half, "--overwrite")
    assert "give --resume" in refusal("env", f"{name}={value}", *anew)
    assert checkpoints(half) == ["checkpoint-10", "checkpoint-5"]


def test_a_run_does_not_destroy_the_checkpoint_that_it_names(tmp_path, corpus, half):
    latest = tmp_path / "latest"
    latest.symlink_to(half / "checkpoint-10")
    before = contents(latest)
    anew = train_command(corpus, half, "--overwrite", "--init-from", f"{latest}/")
    assert "which it starts from; choose another --output" in refusal(*anew)
    inside = train_command(corpus, latest, "--overwrite", "--resume")
    assert "is a checkpoint; --resume takes the folder above it" in refusal(*inside)
    assert contents(latest) == before


def test_init_from_says_which_folder_it_wants(tmp_path, corpus, half):
    def message(source):
        return refusal(*train_command(corpus, tmp_path / "new", "--init-from", source))

    assert f"has not finished; give --init-from {half}/checkpoint-10" in message(half)
    for wrong in tmp_path / "missing", half / "checkpoint-10/model.safetensors":
        assert "--init-from takes a model's folder on this machine" in message(wrong)


def test_resume_without_a_checkpoint_is_a_new_run(tmp_path, corpus, whole):
    log = succeed(*train_command(corpus, tmp_path / "new", *TWENTY, "--resume")).stderr
    assert "so this is a new run" in log
    assert_same_run(tmp_path / "new", whole)


@pytest.mark.slow
def test_gradsum_run_starts_a_run_again_that_has_lost_its_first_rank(tmp_path, corpus):
    def command(name, *launcher):
        options = (*TWENTY, "--global-batch", 4, "--resume")
        return [*launcher, *train_command(corpus, tmp_path / name, *options)]

    # The first attempt ends at step 10, and rank 0 then dies.
    dying = """[ $GRADSUM_RESTART_COUNT = 0 ] || exec "$@"
        "$@" --stop-after 10; [ $RANK != 0 ] || kill -KILL $$"""
    restarting = (*job(2, 1)[:-1], "--max-restarts", 1, "--", "sh", "-c", dying, "sh")
    log = succeed(*command("cut", *restarting)).stderr
    assert "restart 1 of 1" in log and log.count("so this is a new run") == 1
    succeed(*command("whole", *job(2, 1)))
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_stored_corpus_and_checkpoint_of_version_1_still_resume(tmp_path):
    """The losses are those of the run that wrote them. Never make these files again."""
    out = shutil.copytree(Path(__file__).parents[1] / "stored/version-1", tmp_path / "out")
    recipe = ("--seq-len", 16, "--global-batch", 4, "--steps", 8, "--learning-rate", 0.05)
    options = (*recipe, "--model-config", out / "checkpoint-4", "--resume")
    assert "resuming with" not in succeed(*train_command(out / "corpus", out, *options)).stderr
    assert column(out, "loss") == pytest.approx([4.84653, 4.82484, 4.69638, 4.77528], rel=1e-4)
