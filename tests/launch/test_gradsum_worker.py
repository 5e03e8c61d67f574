import os
import pty
import signal
import subprocess

import pytest
from launchers import PRINT_ENVIRONMENT, environments, run, started, wait_until

pytestmark = pytest.mark.sanitize

JOB = {"DMLC_NUM_WORKER": 3, "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": 9000}

# Two sleepers for each rank, one of them an orphan in a session of its own.
SPRAWL = "(setsid sleep 300 &); sleep 300; true"


def test_each_process_gets_the_variables_of_byteps_and_of_torchrun():
    first, second = environments("gradsum-worker", **JOB, DMLC_WORKER_ID=2, BYTEPS_LOCAL_SIZE=2)
    expected = {
        "DMLC_ROLE": "worker",
        "BYTEPS_LOCAL_RANK": "1",
        "BYTEPS_LOCAL_SIZE": "2",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "2",
        "GROUP_WORLD_SIZE": "3",
        "RANK": "5",
        "WORLD_SIZE": "6",
        "MASTER_ADDR": "127.0.0.1",
        "PYTHONUNBUFFERED": "1",
        "GRADSUM_MACHINE_KEY": first["GRADSUM_MACHINE_KEY"],
    }
    assert {name: second[name] for name in expected} == expected
    assert (first["BYTEPS_LOCAL_RANK"], first["RANK"]) == ("0", "4")


def test_without_a_machine_index_no_rank_is_invented():
    [seen] = environments("gradsum-worker", **JOB, RANK=7, GRADSUM_MACHINE_KEY="inherited")
    assert not {"RANK", "GROUP_RANK", "DMLC_WORKER_ID"} & set(seen)
    assert seen["GRADSUM_MACHINE_KEY"] != "inherited"


@pytest.mark.parametrize(
    ("gpus", "variables", "count"),
    [
        (0, {}, 1),
        (0, {"NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 3),
        (0, {"NVIDIA_VISIBLE_DEVICES": "0,1,2", "CUDA_VISIBLE_DEVICES": ""}, 1),
        (4, {}, 4),
        (4, {"NVIDIA_VISIBLE_DEVICES": "all"}, 4),
        (4, {"NVIDIA_VISIBLE_DEVICES": "void"}, 4),
        (4, {"NVIDIA_VISIBLE_DEVICES": "0,1"}, 2),
        (4, {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "3,0,1"}, 3),
        (4, {"BYTEPS_LOCAL_SIZE": 2}, 2),
    ],
)
def test_there_is_one_process_for_each_gpu(gpus, variables, count):
    seen = environments("gradsum-worker", GRADSUM_TEST_GPUS=gpus, **variables)
    assert [int(each["BYTEPS_LOCAL_RANK"]) for each in seen] == list(range(count))


def test_pinning_follows_the_settings():
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("pinning needs two CPUs to choose from")

    def pinned(**variables):
        seen = environments("gradsum-worker", BYTEPS_LOCAL_SIZE=2, **variables)
        return [each["cpus"] for each in seen]

    lists = f"{cpus[1]}:{cpus[0]}"
    assert pinned(BYTEPS_VISIBLE_CPU_CORES=lists) == [[cpus[1]], [cpus[0]]]
    assert pinned(BYTEPS_VISIBLE_CPU_CORES=lists, BYTEPS_NUMA_ON=0) == [cpus, cpus]
    assert set().union(*pinned(BYTEPS_CPU_BLACKLIST=cpus[0])) == set(cpus[1:])


def test_a_failure_to_pin_is_only_a_warning():
    done = run("gradsum-worker", "true", BYTEPS_VISIBLE_CPU_CORES=60000)
    assert done.returncode == 0
    assert "local rank 0 is not pinned" in done.stderr


def test_arguments_keep_their_quoting_and_one_string_runs_through_a_shell(tmp_path):
    assert run("gradsum-worker", "printf", "[%s]", "a b", "$HOME", "").stdout == "[a b][$HOME][]"
    assert run("gradsum-worker", "echo $LOCAL_RANK | tr 0 x").stdout == "x\n"
    program = tmp_path / "a program"
    program.write_text("#!/bin/sh\necho ran\n")
    program.chmod(0o755)
    assert run("gradsum-worker", str(program)).stdout == "ran\n"


@pytest.mark.parametrize(
    ("words", "variables", "status", "message"),
    [
        ([], {}, 2, "give the command"),
        (["no-such-program"], {}, 127, "cannot run no-such-program: No such file"),
        (["kill -KILL $$"], {}, 137, "local rank 0 was ended by signal 9"),
        (PRINT_ENVIRONMENT, {"DMLC_NUM_WORKER": 2}, 2, "DMLC_PS_ROOT_URI is not set"),
        (PRINT_ENVIRONMENT, {"BYTEPS_GLOBAL_RANK": 0, "BYTEPS_LOCAL_SIZE": 2}, 2, "same rank"),
    ],
)
def test_failures_are_named(words, variables, status, message):
    done = run("gradsum-worker", *words, **variables)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr


def test_siblings_of_a_failed_process_may_report_and_are_then_ended():
    script = """case $LOCAL_RANK in
        0) exit 7;;
        1) sleep 0.5; echo reported; exit 1;;
        2) trap 'echo terminated; exit' TERM; sleep 300 & wait;;
        3) trap '' TERM; sleep 300;;
    esac"""
    done = run("gradsum-worker", script, BYTEPS_LOCAL_SIZE=4, GRADSUM_STOP_TIMEOUT=2)
    assert (done.returncode, done.stdout) == (7, "reported\nterminated\n")
    assert "local rank 0 exited with status 7" in done.stderr


def test_the_cause_outranks_a_quicker_survivor():
    script = "[ $LOCAL_RANK = 0 ] && exit 1; sleep 0.3; exit 9"
    assert run("gradsum-worker", script, BYTEPS_LOCAL_SIZE=2).returncode == 9


def test_what_a_successful_process_leaves_behind_is_ended():
    assert run("gradsum-worker", "setsid sleep 300 &").returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_process(number):
    with started("gradsum-worker", SPRAWL, BYTEPS_LOCAL_SIZE=2) as worker:
        worker.wait_for("sleep", 4)
        worker.send_signal(number)
        assert worker.finish().returncode == (128 + number if number == signal.SIGTERM else -number)


def test_a_killed_keeper_leaves_no_process():
    with started("gradsum-worker", SPRAWL) as worker:
        worker.wait_for("sleep", 2)
        [keeper] = [pid for pid, name in worker.processes().items() if name == "gradsum-keeper"]
        os.kill(keeper, signal.SIGKILL)
        assert worker.finish().returncode == 137


def test_a_process_may_handle_signals_and_succeed(tmp_path):
    script = f"""trap 'echo >{tmp_path}/usr1' USR1; trap 'echo saved; exit 0' TERM
        sleep 300 & while :; do wait; done"""
    with started("gradsum-worker", script) as worker:
        worker.wait_for("sleep", 1)
        worker.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "usr1").exists)
        worker.terminate()
        done = worker.finish()
    assert (done.returncode, done.stdout) == (0, "saved\n")


def test_ctrl_c_arrives_once_and_a_second_one_kills(tmp_path):
    log = tmp_path / "log"
    script = f"trap 'echo interrupted >>{log}' INT; sleep 300 & while :; do wait; done"
    keyboard, terminal = pty.openpty()
    # Opening a terminal makes it the controlling one of a session that has none.
    attach = ["sh", "-c", 'exec "$@" <"$0"', os.ttyname(terminal)]
    with (
        open(keyboard, "wb", 0) as keys,
        open(terminal),
        started(*attach, "gradsum-worker", script) as worker,
    ):
        worker.wait_for("sleep", 1)
        keys.write(b"\x03")
        wait_until(log.exists)
        with pytest.raises(subprocess.TimeoutExpired):
            worker.wait(0.5)
        assert log.read_text() == "interrupted\n"
        keys.write(b"\x03")
        assert worker.wait(20) == 137
        worker.finish()
