"""gradsum run with host files. Every host is one of a lab's, or this machine itself."""

import json
import os
import re
import shlex
import shutil
import signal

import pytest

from bert.driver import column, made_up_text, prepare, train_command
from bert.upheavals import ENDLESS, steps_done
from cluster.jobs import read_until
from launch.clusters.sightings import BENCH, bench_shape, checkpoints
from launch.launchers import PRINT_ENVIRONMENT, run, started, wait_until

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


@pytest.fixture
def through_sshd(on_hosts, sshd_lab):
    """A lab, and the words up to `--` that start two workers and a server on its hosts."""
    lab, ssh = sshd_lab(hosts=3)
    hosts = on_hosts(f"{lab.address(0)}\n{lab.address(1)}\n", lab.address(2), shlex.join(ssh))
    return lab, [*lab.beside(0), *hosts, "--"]


def wait_for_daemons(job):
    """A login that is killed inside its shell's start-up files can leave their locks behind."""
    job.wait_for("gradsum-server", 1)
    job.wait_for("gradsum-schedul", 1)


def lines_of(label, output):
    return re.findall(rf"^\[{label}\] (.*)$", output, re.M)


def test_a_job_runs_on_the_listed_hosts(on_hosts):
    hosts = on_hosts("\ufeff# two\r\nme@127.0.0.1 \r\n\r\n\t127.0.0.2 # last", "127.0.0.3\n")
    done = run(*hosts, "--", "gradsum-bench", "--bytes", "64K", "--json")
    assert done.returncode == 0, done.stderr
    (result,) = map(json.loads, lines_of("worker 0 on me@127.0.0.1", done.stdout))
    assert (result["ranks"], result["verified"]) == (2, True)


@pytest.mark.sanitize
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_any_line_end_ends_a_comment_and_counts_once(on_hosts, end):
    lines = ["# hosts", "a # first", "", "b", ""]
    done = run(*on_hosts(end.join(lines), ssh="false"), "--workers", "3", "--", "true")
    assert "workers lists only 2" in done.stderr
    done = run(*on_hosts(end.join([*lines, "c d", "e"]), ssh="false"), "--", "true")
    assert "workers, line 6: 'd' follows the host" in done.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("line", "options", "ssh", "processes"),
    [
        ("127.0.0.1 slots=3 max_slots=8", [], "127.0.0.1", 3),
        ("127.0.0.1\tslots = 3 user=me port=23", [], "-p 23 me@127.0.0.1", 3),
        ("127.0.0.1 slots=8", ["--procs", "2"], "127.0.0.1", 2),
        ("127.0.0.1 cpu=2 slots-max=8", [], "127.0.0.1", 2),
        ("me@127.0.0.1:3 binding=user:0,1", [], "me@127.0.0.1", 3),
        ("127.0.0.1:22", [], "-p 22 127.0.0.1", 1),
        ("[::1]:2222 slots=2", [], "-p 2222 ::1", 2),
        ("::1", [], "::1", 1),
    ],
)
def test_other_launchers_host_files_give_slots_ports_and_users(
    on_hosts, line, options, ssh, processes
):
    tells = """sh -c 'while [ $# -gt 1 ]; do printf "%s " "$1" >&2; shift; done; eval "$1"' ssh"""
    done = run(*on_hosts(line, ssh=tells), *options, "--", "printenv", "WORLD_SIZE")
    assert lines_of("[^]]*", done.stderr) == [f"{ssh} "]
    assert lines_of("[^]]*", done.stdout) == [str(processes)] * processes


@pytest.mark.parametrize(
    ("line", "cause"),
    [("a:8 slots=4", "slots is given as both 8 and 4"), ("a:2222:4", "is not one host's name")],
)
def test_a_line_with_two_numbers_for_one_host_is_refused(on_hosts, line, cause):
    done = run(*on_hosts(line, ssh="false"), "--", "true")
    assert done.returncode == 2 and cause in done.stderr


def test_localhost_needs_no_sshd(on_hosts):
    done = run(*on_hosts("localhost slots=2\n", "localhost\n")[:-2], "--", *BENCH)
    assert bench_shape("\n".join(lines_of("[^]]*", done.stdout))) == (2, 2), done.stderr


def test_other_hosts_reach_a_first_worker_that_is_listed_as_localhost(on_hosts, netlab):
    lab = netlab(hosts=2)
    enter = shlex.join(lab.command("exec"))
    ssh = f"""sh -c 'exec {enter} $([ $1 = localhost ]; echo $?) sh -c "$2"' ssh"""
    done = run(*lab.beside(0), *on_hosts(f"localhost\n{lab.address(1)}\n", ssh=ssh), "--", *BENCH)
    assert bench_shape("\n".join(lines_of("[^]]*", done.stdout))) == (2, 1), done.stderr

    unroutable = on_hosts("localhost\n203.0.113.1\n", ssh="false")
    done = run(*lab.beside(0), *unroutable, "--", "true")
    assert done.returncode == 2 and "with --scheduler-address" in done.stderr


def test_words_folder_and_variables_arrive_intact(on_hosts):
    words = ["a b", "", "$HOME", "it's", '"']
    script = 'printf "<%s>\\n" "$PWD" "$NAMED" "$UNNAMED" "$NCCL_DEBUG" "$@"; printf end >&2'
    hosts = on_hosts("127.0.0.1\n")
    variables = {"NAMED": "x 'y'", "UNNAMED": 1, "NCCL_DEBUG": "WARN"}
    done = run(*hosts, "--env", "NAMED", "--", "sh", "-c", script, "sh", *words, **variables)
    expected = [os.getcwd(), "x 'y'", "", "WARN", *words]
    assert lines_of("worker 0 on 127.0.0.1", done.stdout) == [f"<{each}>" for each in expected]
    assert done.stderr == "[worker 0 on 127.0.0.1] end\n"


def test_hosts_learn_that_slurm_has_requeued_the_launcher(on_hosts):
    words = ["printenv", "SLURM_RESTART_COUNT"]
    done = run(*on_hosts("127.0.0.1\n"), "--", *words, SLURM_RESTART_COUNT=2)
    assert done.stdout == "[worker 0 on 127.0.0.1] 2\n"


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
        ("a slots=4\nb slots=8\n", [], "gives a and b different numbers of processes"),
        ("a slots=128\n", [], "choose their number with --procs"),
        ("a:128\n", [], "line 1: the 128 after the host could be a port or a number of processes"),
        ("a slots=many\n", [], "line 1: slots takes a number"),
        ("a:4,b:4\n", [], "line 1: 'a:4,b:4' is not one host's name"),
        ("a:4 ifhn=a-ib\n", [], "line 1: 'ifhn' follows the host"),
        ("a user=-x\n", [], "line 1: '-x' is not a user's name"),
        ("-v\n", [], "line 1: '-v' is not one host's name"),
        ("a\0b\0", [], "workers is not plain text"),
        ("a\fb\n", [], "line 1: 'a?b' is not one host's name"),
        ("", [], "workers lists no hosts"),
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
def test_a_job_runs_through_sshd_and_ctrl_c_leaves_nothing(through_sshd):
    lab, launch = through_sshd
    done = run(*launch, "gradsum-bench", "--bytes", "1M", "--json")
    assert done.returncode == 0, done.stderr
    assert '"verified":true' in done.stdout.replace(" ", "")
    assert int(lab.netlab("bytes", 2).split()[1]) > 1 << 20

    with started(*launch, "sleep", "300") as job:
        job.wait_for("sleep", 2)
        wait_for_daemons(job)
        os.killpg(job.pid, signal.SIGINT)
        assert job.finish().returncode in (-signal.SIGINT, 128 + signal.SIGINT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "statuses", "expected"),
    [(0, (7, 9), 7), (1, (9, 7), 9), (1, (1, 9), 9), (1, (255, 0), 1)],
)
def test_the_first_failure_gives_its_status_through_sshd(
    through_sshd, tmp_path, first, statuses, expected
):
    """The second node ends only once the launcher has reported the first."""
    script = """trap '' TERM; echo up; file="$1/$DMLC_WORKER_ID"
        until [ -s "$file" ]; do sleep 0.05; done; exit $(cat "$file")"""
    with started(*through_sshd[1], "sh", "-c", script, "sh", str(tmp_path)) as job:
        read_until(job.stdout, "] up", 2)
        wait_for_daemons(job)
        (tmp_path / str(first)).write_text(str(statuses[0]))
        read_until(job.stderr, f"gradsum: worker {first} exited with status")
        (tmp_path / str(1 - first)).write_text(str(statuses[1]))
        assert job.finish().returncode == expected


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "group"])
def test_sigterm_lets_bert_save_through_sshd_and_resume(through_sshd, tmp_path, send):
    if not shutil.which("gradsum-bert"):
        pytest.skip("the build left gradsum-bert out; configure it with -Dbert=enabled")
    (tmp_path / "text").write_text(made_up_text(seed=1, documents=40))
    prepare(tmp_path / "text", tmp_path / "corpus", "--vocab-size", 160)

    def training(output, *options):
        options = (*ENDLESS, "--checkpoint-every", 10**6, "--resume", *options)
        return [*through_sshd[1], *map(str, train_command(tmp_path / "corpus", output, *options))]

    cut, whole = tmp_path / "cut", tmp_path / "whole"
    with started(*training(cut)) as job:
        wait_until(lambda: steps_done(cut) > 2)
        send(job.pid, signal.SIGTERM)
        done = job.finish()
    assert done.returncode == 128 + signal.SIGTERM, done.stderr
    assert checkpoints(cut) == [saved := steps_done(cut)]

    assert run(*training(cut, "--stop-after", 2)).returncode == 0
    assert run(*training(whole, "--stop-after", saved + 2)).returncode == 0
    assert checkpoints(cut) == [saved, saved + 2]
    assert column(cut, "loss") == column(whole, "loss")


@pytest.mark.slow
def test_status_and_trace_point_to_a_slowed_rank_through_sshd(through_sshd, tmp_path):
    lab, launch = through_sshd
    stop, trace = tmp_path / "stop", tmp_path / "trace"
    variables = {"GRADSUM_TEST_SLOW": 1, "GRADSUM_TEST_PAUSE_MS": 200, "BYTEPS_TRACE_ON": 1}
    variables |= {"BYTEPS_TRACE_DIR": trace, "BYTEPS_TRACE_START_STEP": 2}
    with started(*launch, "scenario", "straggler", str(stop), **variables) as job:
        read_until(job.stdout, "running as", 2)
        look = run(*lab.beside(0), "gradsum", "status", "--job", str(job.pid))
        stop.touch()
        assert job.finish().returncode == 0
    assert "The others are waiting for worker 1 " in look.stdout, look.stderr
    merge = run("gradsum", "trace", "--output", str(tmp_path / "merged.json"), str(trace))
    assert merge.stdout.endswith("The others waited longest for rank 1.\n"), merge.stderr


def test_gradsum_hosts_shows_how_a_file_is_read(tmp_path):
    (tmp_path / "hosts").write_text("a:4 # four\r\n[::1]:2222 user=me\r\n")
    assert (
        run("gradsum", "hosts", str(tmp_path / "hosts")).stdout == "a slots=4\nme@::1 port=2222\n"
    )
