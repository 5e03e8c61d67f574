"""`gradsum status` on live jobs. With a runtime folder of its own, a test sees no other job."""

import json
import os
import re
import signal
import time

import pytest

from cluster.jobs import HOST, read_until
from launch.launchers import run, started, wait_until

SECRET = "a secret of more than sixteen bytes"
SHAPE = ["--workers", "3", "--servers", "1"]


@pytest.fixture(autouse=True)
def cards(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return tmp_path / f"gradsum-{os.geteuid()}"


def status(*words, **variables):
    done = run("gradsum", "status", "--interval", "0.3", *words, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in words else done.stdout


def refusal(*words, **variables):
    done = run("gradsum", "status", *words, **variables)
    assert done.stdout == ""
    return done.returncode, done.stderr


def blamed(reading):
    return [(node["role"], node["number"]) for node in reading["nodes"] if node["holds_up"]]


def launched(stop, *shape, **variables):
    return started("gradsum", "run", *shape, "--", "scenario", "straggler", str(stop), **variables)


@pytest.mark.parametrize(
    ("shape", "ranks", "slow"),
    [(SHAPE, 3, 1), (["--workers", "2", "--procs", "2"], 4, 3)],
    ids=["machines", "local-ranks"],
)
def test_status_and_trace_both_point_to_a_slowed_rank(tmp_path, cards, shape, ranks, slow):
    stop, merged = tmp_path / "stop", tmp_path / "merged.json"
    variables = {
        "GRADSUM_TEST_SLOW": slow,
        "GRADSUM_TEST_PAUSE_MS": 200,
        "BYTEPS_TRACE_ON": 1,
        "BYTEPS_TRACE_DIR": tmp_path / "trace",
        "BYTEPS_TRACE_START_STEP": 2,
        "BYTEPS_TRACE_END_STEP": 5,
    }
    with launched(stop, *shape, **variables) as job:
        read_until(job.stdout, "running as", ranks)
        reading = status("--json", "--interval", "1")
        stop.touch()
        assert job.finish().returncode == 0
    assert (reading["condition"], blamed(reading)) == ("late", [("worker", slow)])
    assert re.match(rf"The others are waiting for worker {slow} {HOST}, ", reading["finding"])
    assert list(cards.iterdir()) == []

    done = run("gradsum", "trace", "--output", str(merged), str(tmp_path / "trace"))
    assert done.stdout.endswith(f"The others waited longest for rank {slow}.\n"), done.stderr
    waits = [
        event
        for event in json.loads(merged.read_text())["traceEvents"]
        if event.get("cat") == "late" and event["args"]["tensor"] == "weight"
    ]
    assert {event["name"] for event in waits} == {f"wait for rank {slow}"}
    assert {event["pid"] - 1 for event in waits} == set(range(ranks)) - {slow}


def test_status_shows_shares_and_rates_and_watches_until_the_end(new_job, tmp_path):
    job = new_job(3, 1, GRADSUM_SECRET=SECRET, GRADSUM_LINK="spare")
    job.start_scheduler()
    job.start_servers()
    for machine in range(3):
        job.start_worker(machine, "straggler", str(tmp_path / "stop"), GRADSUM_LINK=machine)
    job.running_ranks()

    nodes = status("--json", **job.variables)["nodes"]
    assert [node["share"] for node in nodes] == [0.2, 0.2, 0.2, 0.4]
    assert all(node["transport"] == "tcp" and node["answers"] for node in nodes)
    for node in nodes[:3]:
        steps = (node["finished"] - 4) / 3  # after four barriers
        assert node["bytes"] == pytest.approx(steps * 400004, abs=2 * 400004)
        assert node["bytes_per_s"] == pytest.approx(node["operations_per_s"] * 133335, abs=2e6)

    with started("gradsum", "status", "--watch", "--interval", "0.1", **job.variables) as watch:
        table = read_until(watch.stdout, "server 0", 2)
        (tmp_path / "stop").touch()
        assert all(end.stderr == "" for end in job.succeeds().values())
        done = watch.finish()
    assert re.search(rf"worker 2 {HOST} +tcp +20\.0% +- +[\d.]+ +[\d.]+ +\d+%", table)
    assert (done.returncode, done.stderr) == (0, "gradsum: the job has ended\n")


def test_a_watch_follows_a_launchers_job_through_a_restart(tmp_path):
    stop = tmp_path / "stop"
    script = f"""[ $GRADSUM_RESTART_COUNT = 1 ] && exec scenario straggler {stop}
        echo up; until [ -e {tmp_path}/fail ]; do sleep 0.05; done; exit 3"""
    with started("gradsum", "run", *SHAPE, "--max-restarts", "1", "--", script) as job:
        read_until(job.stdout, "up", 3)
        with started("gradsum", "status", "--watch", "--interval", "0.1") as watch:
            read_until(watch.stdout, "The job is assembling")
            (scheduler,) = (pid for pid, name in job.processes().items() if "schedul" in name)
            os.kill(scheduler, signal.SIGKILL)
            time.sleep(0.3)  # for the watch to find none
            (tmp_path / "fail").touch()
            read_until(watch.stdout, "server 0")
            stop.touch()
            assert job.finish().returncode == 0
            done = watch.finish()
    assert done.returncode == 0 and done.stderr.endswith("gradsum: the job has ended\n")


def test_status_needs_the_secret_and_says_whom_an_assembling_job_lacks(new_job):
    job = new_job(2, GRADSUM_SECRET=SECRET)
    where = ["--scheduler", f"127.0.0.1:{job.variables['DMLC_PS_ROOT_PORT']}"]
    assert refusal(*where) == (
        1,
        f"gradsum: found no scheduler at {where[1]}; is the job running?\n",
    )
    job.start_scheduler()
    job.start_worker(0, "rank-order")
    wait_until(
        lambda: re.search(
            "assembling, and waits for (worker|machine) 1",
            run("gradsum", "status", *where, GRADSUM_SECRET=SECRET).stdout,
        )
    )
    assert "the job has a secret, but this node has none" in refusal(*where)[1]
    assert "their secrets differ" in refusal(*where, GRADSUM_SECRET="another")[1]
    job.start_worker(1, "rank-order")
    job.succeeds()


@pytest.mark.slow
def test_a_stopped_rank_is_named_and_the_job_goes_on(new_job, tmp_path):
    job = new_job(2, 1).start_all("straggler", str(tmp_path / "stop"))
    stopped = job.running_ranks()[1]
    os.kill(stopped, signal.SIGSTOP)
    reading = status("--json", **job.variables)
    os.kill(stopped, signal.SIGCONT)
    assert (reading["condition"], blamed(reading)) == ("silent", [("worker", 1)])
    assert reading["nodes"][0]["waiting"] > 0.99
    assert re.match("the push_pull of|collective", reading["nodes"][0]["awaits"])
    (tmp_path / "stop").touch()
    job.succeeds()


@pytest.mark.parametrize(
    ("first", "condition", "culprits"),
    [(["idle", "weight"], "stuck", []), (["orphans", "busy"], "late", [("worker", 1)])],
)
def test_a_deadlock_shows_what_each_rank_waits_for(new_job, first, condition, culprits):
    job = new_job(2)
    job.start_scheduler()
    job.start_worker(0, *first)
    job.start_worker(1, "idle", "wieght")

    def is_shown():
        done = run("gradsum", "status", "--json", "--interval", "0.1", **job.variables)
        reading = json.loads(done.stdout or '{"nodes": []}')
        return (
            [node.get("awaits") for node in reading["nodes"]][1:] == ['the push_pull of "wieght"']
            and all(node.get("waiting", 0) > 0.99 for node in reading["nodes"])
            and (reading["condition"], blamed(reading)) == (condition, culprits)
        )

    wait_until(is_shown)


def test_jobs_are_told_apart_and_a_killed_launcher_leaves_no_secret(tmp_path, cards):
    stop = tmp_path / "stop"
    with (
        launched(stop, "--workers", "2") as network,
        launched(stop, "--workers", "1", "--procs", "2") as machine,
    ):
        for job in network, machine:
            read_until(job.stdout, "running as", 2)
        code, words = refusal()
        assert code == 2
        assert len(re.findall(r"--job \d+ +scenario straggler", words)) == 2
        assert status("--json", "--job", str(network.pid))["machines"] == 2
        assert cards.stat().st_mode & 0o777 == 0o700
        assert all(card.is_symlink() for card in cards.iterdir())

        network.kill()
        network.finish()
        assert [node["transport"] for node in status("--json")["nodes"]] == ["shm", "shm"]
        assert len(list(cards.iterdir())) == 1
        stop.touch()
        assert machine.finish().returncode == 0
    assert "found no job" in refusal()[1]


@pytest.mark.slow
def test_a_folder_that_others_can_open_gets_no_card(tmp_path, cards):
    cards.mkdir()
    cards.chmod(0o755)
    done = run("gradsum", "run", "--workers", "2", "--", "ls", "-A", str(cards))
    assert (done.returncode, done.stdout) == (0, "")
    assert "is not a folder that only this user can open" in done.stderr


@pytest.mark.parametrize("address", ["127.0.0.1", ":9000", "127.0.0.1:0", "127.0.0.1:x"])
def test_a_malformed_address_is_refused(address):
    expected = f"gradsum: --scheduler takes HOST:PORT, not '{address}'\n"
    assert refusal("--scheduler", address) == (2, expected)
