"""What a survivor saves reaches its own run, whichever disk or folder is lost, and no other."""

import json
import os
import shutil
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from bert.driver import refusal, succeed
from launch.clusters.sightings import checkpoints
from launch.launchers import wait_until


def lose_rank_0_and_its_disk(case, other):
    """Returns the wrapper that gives rank 1 the folder `other`, and the step that it rescued."""
    apart = ("sh", "-c", f'[ $RANK = 0 ] || set -- "$@" --output {other}; exec "$@"', "sh")
    with case.started(wrapper=apart) as run:
        run.reach(3)
        os.kill(run.rank(0), SIGKILL)
        assert run.finish() == 137, run.log
    (saved,) = checkpoints(other / "rescued")
    return apart, saved


@pytest.mark.threads
@pytest.mark.sanitize
def test_a_survivor_with_a_disk_of_its_own_hands_its_checkpoint_to_the_next_rank_0(trial):
    case = trial("run", "overlap")
    other = case.folder / "other-disk"
    (other / "checkpoint-99999").mkdir(parents=True)
    apart, saved = lose_rank_0_and_its_disk(case, other)
    shutil.move(case.output, case.folder / "lost")
    assert f"checkpoint of step {saved}; give --resume" in refusal(*case.command(wrapper=apart))
    assert os.listdir(other) == ["checkpoint-99999"], "another run's files are left alone"
    shutil.copy(case.folder / "lost/metrics.jsonl", case.output)
    case.assert_resumes_exactly(wrapper=apart, lost_rank_0=True)


@pytest.mark.parametrize("is_ahead", [False, True])
def test_what_was_rescued_of_one_run_stays_out_of_the_next(trial, is_ahead):
    """The next run begins while the survivor's machine is away."""
    case = trial("run")
    other = case.folder / "other-disk"
    apart, saved = lose_rank_0_and_its_disk(case, other)
    later = saved + 1 if is_ahead else 1
    succeed(*case.command("--overwrite", "--learning-rate", 1e-4, "--stop-after", later))
    case.assert_resumes_exactly("--learning-rate", 1e-4, wrapper=apart)
    (aside,) = other.iterdir()
    assert aside.name.startswith("rescued-") and checkpoints(aside) == [saved]


def test_a_rank_that_wakes_late_saves_nothing_among_the_next_runs_files(trial):
    case = trial("run")
    with case.started() as run:
        run.reach(3)
        os.kill(sleeper := run.rank(1), SIGSTOP)
        os.kill(keeper := run.find("gradsum-keeper"), SIGSTOP)  # it would wake the rank
        os.kill(run.rank(0), SIGKILL)
        wait_until(lambda: sum(name == "gradsum-bert" for _, name, _ in run.members()) == 1)
        succeed(*case.command("--overwrite", "--seed", 1, "--stop-after", 1))
        os.kill(sleeper, SIGCONT)
        os.kill(keeper, SIGCONT)
        run.finish()
        assert "another run has taken" in run.log
    assert checkpoints(case.output) == [1]


@pytest.mark.parametrize(("layout", "fate"), [("run", "renamed"), ("alone", "deleted")])
def test_a_run_that_has_lost_its_folder_stays_out_of_its_successors(trial, layout, fate):
    case = trial(layout)
    name = case.output
    with case.started() as run:
        run.reach(3)
        os.rename(name, moved := case.folder / "moved")
        if fate == "deleted":
            shutil.rmtree(moved)
        succeed(*case.command("--seed", 1, "--stop-after", 1))
        run.process.terminate()
        assert run.finish() == (143 if fate == "renamed" else 1), run.log
    assert checkpoints(name) == [1]
    if fate == "renamed":
        case.output = moved
        case.assert_resumes_exactly()


@pytest.mark.parametrize("number", [SIGTERM, SIGKILL])
def test_a_run_whose_folder_is_deleted_makes_it_again(trial, number):
    case = trial("run")
    with case.started() as run:
        run.reach(3)
        shutil.rmtree(case.output)
        os.kill(run.rank(0), number)
        assert run.finish() == 128 + number, run.log
    assert len(checkpoints(case.output)) == 1


@pytest.mark.sanitize
def test_a_survivor_saves_the_tokenizer_that_only_rank_0_has_read(trial):
    """The model's tokenizer differs from the corpus's, but not on this text."""
    case, source = trial("run"), trial("alone", name="source")
    succeed(*source.command("--steps", 1))
    settings = source.output / "tokenizer_config.json"
    changed = json.loads(settings.read_text()) | {"tokenize_chinese_chars": False}
    settings.write_text(json.dumps(changed))
    with case.started("--init-from", source.output) as run:
        run.reach(2)
        os.kill(run.rank(0), SIGKILL)
        assert run.finish() == 137, run.log
    calm = case.folder / "calm"
    succeed(*source.command("--init-from", source.output, "--steps", 1, "--output", calm))
    saved = case.output / f"checkpoint-{checkpoints(case.output)[-1]}"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (saved / name).read_text() == (calm / name).read_text()
