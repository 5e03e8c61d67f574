"""BYTEPS_TRACE_ON, and `gradsum trace`."""

import collections
import json
import os
import subprocess

import pytest

from cluster.jobs import read_until
from launch.launchers import run, started, wait_until

BIAS = 'a "bias"\\?? é'
STEPS = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_START_STEP": 2, "BYTEPS_TRACE_END_STEP": 4}


def slices(path, category=None):
    events = json.loads(path.read_text())["traceEvents"]
    return [e for e in events if e["ph"] == "X" and category in (None, e["cat"])]


def check_nesting(events):
    """A viewer drops a slice that partly overlaps another of its row."""
    ends = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        stack, end = ends[event["tid"]], event["ts"] + event["dur"]
        while stack and stack[-1] <= event["ts"]:
            stack.pop()
        assert event["ts"] <= end <= min(stack, default=end), event
        stack.append(end)


def alone(folder, **variables):
    return run("scenario", "straggler", "/", BYTEPS_TRACE_DIR=folder, **(STEPS | variables))


def merge(tmp_path, *inputs):
    return run("gradsum", "trace", "--output", str(tmp_path / "merged.json"), *map(str, inputs))


def test_the_chosen_steps_are_written_by_stage_while_the_job_runs(new_job, tmp_path):
    job = new_job(2, 1, 2, BYTEPS_TRACE_DIR=tmp_path, BYTEPS_PARTITION_BYTES="64K", **STEPS)
    job.start_all("straggler", str(tmp_path / "stop"))
    files = [tmp_path / str(rank) / "comm.json" for rank in range(4)]
    wait_until(lambda: all(file.exists() for file in files))
    (tmp_path / "stop").touch()
    job.succeeds()

    for file in files:
        found = [(e["args"]["tensor"], e["args"]["step"]) for e in slices(file, "operation")]
        assert sorted(found) == [(name, s) for name in ("", BIAS, "weight") for s in (2, 3, 4)]
        stages = collections.Counter(
            (e["cat"], e["name"]) for e in slices(file) if e["args"]["tensor"] == "weight"
        )
        assert stages["network", "lanes"] == 3 * 4
        assert {name for kind, name in stages if kind == "work"} == {"enter", "combine", "leave"}
        assert stages["queue", "wait for turn"] == 3
        check_nesting(slices(file))
    assert "4 ranks, 9 operations" in merge(tmp_path, tmp_path).stdout
    check_nesting(slices(tmp_path / "merged.json"))
    assert "only 2 of the job's 4 ranks" in merge(tmp_path, *files[:2]).stderr


def test_clocks_that_differ_by_a_day_are_aligned(new_job, tmp_path):
    shifted = ["unshare", "--time", "--fork", "--monotonic", "86400"]
    if subprocess.run([*shifted, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make a time namespace")
    job = new_job(2, BYTEPS_TRACE_DIR=tmp_path, GRADSUM_TEST_PAUSE_MS=50, **STEPS)
    job.variables["GRADSUM_TEST_SLOW"] = 0
    job.start_scheduler()
    job.start_worker(0, "straggler", "/")
    job.start("worker 1", "worker", *shifted, "scenario", "straggler", "/", DMLC_WORKER_ID=1)
    job.succeeds()

    files = [tmp_path / rank / "comm.json" for rank in "01"]
    errors = [json.loads(file.read_text())["otherData"]["clock_error_us"] for file in files]
    assert all(0 < error < 1e6 for error in errors)
    ranks = [
        {(e["args"]["tensor"], e["args"]["number"]): e for e in slices(file, "operation")}
        for file in files
    ]
    assert len(ranks[0]) == 9
    for key in ranks[0]:  # none finishes before both are ready
        both = [rank[key] for rank in ranks]
        last_ready = max(event["args"]["ready"] for event in both)
        assert min(event["ts"] + event["dur"] for event in both) >= last_ready - sum(errors)


@pytest.mark.slow
def test_without_names_each_collective_is_a_step_and_memory_is_bounded(tmp_path):
    variables = STEPS | {"BYTEPS_TRACE_DIR": tmp_path, "BYTEPS_PARTITION_BYTES": "4K"}
    bench = ["gradsum-bench", "--bytes", "16M", "--iters"]
    assert run(*bench, "4", **variables).returncode == 0
    found = slices(tmp_path / "0/comm.json", "operation")
    assert [event["args"]["number"] for event in found] == [2, 3, 4]
    done = run(*bench, "40", **(variables | {"BYTEPS_TRACE_END_STEP": 1000}))
    assert done.returncode == 0
    assert "as it has reached its 131072 records" in done.stderr
    assert (tmp_path / "0/comm.json").read_bytes().endswith(b"}}\n]}\n")


def test_nothing_is_written_unless_it_is_on(tmp_path):
    assert alone(tmp_path / "trace", BYTEPS_TRACE_ON=0).returncode == 0
    assert list(tmp_path.iterdir()) == []


def test_mistaken_settings_are_explained(tmp_path):
    (tmp_path / "file").touch()
    done = alone(tmp_path / "file" / "trace")
    assert done.returncode == 1
    assert "file/trace (BYTEPS_TRACE_DIR): Not a directory" in done.stderr
    done = alone(tmp_path, BYTEPS_TRACE_START_STEP=5)
    assert "BYTEPS_TRACE_START_STEP (5) must not exceed BYTEPS_TRACE_END_STEP (4)" in done.stderr
    done = alone(tmp_path, BYTEPS_TRACE_START_STEP=50, BYTEPS_TRACE_END_STEP=60)
    assert "is empty: no operation of step 50" in done.stderr
    assert slices(tmp_path / "0/comm.json") == []


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    alone(tmp_path / "a[1]")
    good, other = tmp_path / "a[1]/0/comm.json", tmp_path / "other.json"
    text = good.read_text()
    for content, inputs, words in [
        (text, [good], "are both of rank 0"),
        (text.replace('"job":"0', '"job":"1'), [good], "are from different jobs"),
        (text.replace('_format":1', '_format":2'), [], "is from a newer version"),
        (text[:-200], [], "is damaged or cut short at line"),
        ("{}", [], "is not a rank's trace"),
        (text, [tmp_path], "holds no RANK/comm.json"),
    ]:
        other.write_text(content)
        done = merge(tmp_path, other, *inputs)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
        assert not list(tmp_path.glob("merged*"))
    assert merge(tmp_path, tmp_path / "a[1]").returncode == 0


def test_a_ranks_own_folder_is_taken_and_a_late_option_is_explained(tmp_path):
    alone(tmp_path / "{a,b}")
    for folder in "{a,b}", "{a,b}/0":
        assert "9 operations" in merge(tmp_path, tmp_path / folder).stdout
    done = run("gradsum", "trace", str(tmp_path / "{a,b}"), "--output", "late.json")
    assert (done.returncode, "give --output before the folders" in done.stderr) == (2, True)


def test_an_output_that_is_no_ordinary_file_is_written_and_not_replaced(tmp_path):
    alone(tmp_path / "trace")
    os.mkfifo(pipe := tmp_path / "merged.json")
    with started("cat", str(pipe)) as reader:
        assert merge(tmp_path, tmp_path / "trace").returncode == 0
        assert pipe.is_fifo()
        assert json.loads(reader.finish().stdout)["traceEvents"]


def test_a_killed_run_does_not_leave_an_earlier_trace_as_its_own(tmp_path):
    alone(tmp_path)
    assert (tmp_path / "0/comm.json").exists()
    never = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path, "BYTEPS_TRACE_END_STEP": 10**9}
    with started("scenario", "until-told", **never) as job:
        read_until(job.stdout, "running as")
    assert "holds no RANK/comm.json" in merge(tmp_path, tmp_path).stderr
