"""gradsum run with host files. Every host is one of a lab's, or this machine itself."""

import json
import os
import re
import shlex
import signal

import pytest

from launch.launchers import PRINT_ENVIRONMENT, run, started

# Runs the line here, with a login's bare environment and folder.
HERE = (
    """sh -c 'cd / && exec env -i PATH=/usr/bin:/bin GRADSUM_TEST_MARK="$GRADSUM_TEST_MARK" """
    """sh -c "$2"' ssh"""
)


@pytest.fixture
def on_hosts(tmp_path):
    def words(workers, servers="", ssh=HERE):
        (tmp_path / "workers").write_text(workers)
        (tmp_path / "servers").write_text(servers)
        files = [
            "--worker-hostfile",
            tmp_path / "workers",
            "--server-hostfile",
            tmp_path / "servers",
        ]
        return ["gradsum", "run", *map(str, files), "--ssh", ssh]

    return words


def lines_of(label, output):
    return re.findall(rf"^\[{label}\] (.*)$", output, re.M)


def test_a_job_runs_on_the_listed_hosts(on_hosts):
    hosts = on_hosts("\ufeff# two\r\nme@127.0.0.1 \r\n\r\n\t127.0.0.2 # last", "127.0.0.3\n")
    done = run(*hosts, "--", "gradsum-bench", "--bytes", "64K", "--json")
    assert done.returncode == 0, done.stderr
    (result,) = map(json.loads, lines_of("worker 0 on me@127.0.0.1", done.stdout))
    assert (result["ranks"], result["verified"]) == (2, True)


def test_words_folder_and_variables_arrive_intact(on_hosts):
    words = ["a b", "", "$HOME", "it's", '"']
    script = 'printf "<%s>\\n" "$PWD" "$NAMED" "$UNNAMED" "$NCCL_DEBUG" "$@"; printf end >&2'
    hosts = on_hosts("127.0.0.1\n")
    variables = {"NAMED": "x 'y'", "UNNAMED": 1, "NCCL_DEBUG": "WARN"}
    done = run(*hosts, "--env", "NAMED", "--", "sh", "-c", script, "sh", *words, **variables)
    expected = [os.getcwd(), "x 'y'", "", "WARN", *words]
    assert lines_of("worker 0 on 127.0.0.1", done.stdout) == [f"<{each}>" for each in expected]
    assert done.stderr == "[worker 0 on 127.0.0.1] end\n"


def test_counts_take_the_first_hosts_and_the_scheduler_can_be_placed(on_hosts):
    hosts = on_hosts("127.0.0.1\nunused\n", "unused\n")
    options = ["--workers", "1", "--servers", "0", "--procs", "2"]
    place = ["--scheduler-address", "127.0.0.9", "--scheduler-port", "4321"]
    done = run(*hosts, *options, *place, "--", *PRINT_ENVIRONMENT, DMLC_INTERFACE="lo")
    seen = [json.loads(line) for line in lines_of(r"[^]]*", done.stdout)]
    assert sorted(each["RANK"] for each in seen) == ["0", "1"]
    names = ["DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", "DMLC_INTERFACE", "DMLC_NUM_SERVER"]
    assert [seen[0][name] for name in names] == ["127.0.0.9", "4321", "lo", "0"]


def test_a_failure_gives_its_status(on_hosts):
    assert run(*on_hosts("127.0.0.1\n"), "--", "sh", "-c", "exit 7").returncode == 7


def test_a_host_that_cannot_be_reached_is_named(on_hosts):
    done = run(*on_hosts("far\n", ssh="sh -c 'echo no route >&2; exit 255'"), "--", "true")
    assert done.returncode == 255
    assert "[worker 0 on far] no route" in done.stderr
    assert "[worker 0 on far] could not be started" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_launcher_ends_every_node(on_hosts, number):
    with started(*on_hosts("127.0.0.1\n127.0.0.2\n", "127.0.0.3\n"), "--", "sleep", "300") as job:
        job.wait_for("sleep", 2)
        os.killpg(job.pid, number)
        assert job.finish().returncode in (-number, 128 + number)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("workers", "options", "message"),
    [
        ("a\nb slots=8\n", [], "workers, line 2: 'b slots=8' is not one HOST or USER@HOST"),
        ("a:2222\n", [], "line 1: 'a:2222' is not one HOST"),
        ("-v\n", [], "line 1: '-v' is not one HOST"),
        ("a\0b\0", [], "line 1: this is not plain text"),
        ("# none\n", [], "workers lists no hosts"),
        ("a\n", ["--workers", "2"], "--workers is 2, but"),
        ("a\n", ["--server-hostfile", "/absent"], "cannot read the host file /absent"),
        ("a\n", ["--env", "A=1"], "'A=1' is not one"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(on_hosts, workers, options, message):
    done = run(*on_hosts(workers, ssh="false"), *options, "--", "true")
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.slow
def test_a_job_runs_through_sshd_and_ctrl_c_leaves_nothing(on_hosts, sshd_lab):
    lab, ssh = sshd_lab(hosts=3)
    hosts = on_hosts(f"{lab.address(0)}\n{lab.address(1)}\n", lab.address(2), shlex.join(ssh))
    launch = [*lab.beside(0), *hosts, "--"]
    done = run(*launch, "gradsum-bench", "--bytes", "1M", "--json")
    assert done.returncode == 0, done.stderr
    assert '"verified":true' in done.stdout.replace(" ", "")
    assert int(lab.netlab("bytes", 2).split()[1]) > 1 << 20

    with started(*launch, "sleep", "300") as job:
        job.wait_for("sleep", 2)
        os.killpg(job.pid, signal.SIGINT)
        assert job.finish().returncode in (-signal.SIGINT, 128 + signal.SIGINT)
