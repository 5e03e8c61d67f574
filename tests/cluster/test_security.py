"""Only nodes that have the job's secret get in, and no other caller disturbs it."""

import contextlib
import os
import re
import select
import socket
import struct
import threading
import time
from pathlib import Path

import pytest

from cluster.jobs import HOST, Running, read_until, reserve_port
from launch.launchers import PATIENCE, run, started, wait_until

SECRET = "correct horse battery staple"
OTHER = "a secret of some other job"
MOST_STRANGERS = 64


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("jobs", "causes"),
    [
        (
            SECRET,
            {OTHER: "their secrets differ", "": "the job has a secret, but this node has none"},
        ),
        pytest.param(
            "",
            {OTHER: "this node has a secret, but the scheduler has none"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["secret", "none"],
)
def test_wrong_or_missing_secret_is_refused_and_the_job_goes_on(new_job, jobs, causes):
    job = new_job(2, 1, GRADSUM_SECRET=jobs)
    job.start_scheduler()
    for secret in causes:
        job.start(f"{secret} server", "server", GRADSUM_SECRET=secret)
        job.start(f"{secret} worker", "worker", "scenario", "named", GRADSUM_SECRET=secret)
    for secret, cause in causes.items():
        for role in ("server", "worker"):
            end = job.nodes.pop(f"{secret} {role}").finish()
            assert end.returncode == 1 and OTHER not in end.stderr
            assert re.search(rf"{HOST} was refused by the scheduler at \S+: {cause}", end.stderr)
    job.start_servers()
    for machine in range(2):
        job.start_worker(machine, "rank-order")
    log = job.succeeds()["scheduler"].stderr
    assert log.count("\n") == log.count("turned a node away") == 1, log


@pytest.mark.parametrize(
    ("text", "saved"),
    [
        (SECRET, b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n"),
        (None, bytes(range(255, -1, -1))),
    ],
    ids=["typed", "binary"],
)
def test_secret_may_come_from_a_file(new_job, tmp_path, text, saved):
    (tmp_path / "secret").write_bytes(saved)
    job = new_job(1, 1, 2, GRADSUM_SECRET_FILE=tmp_path / "secret")
    job.start_scheduler(**({"GRADSUM_SECRET": text, "GRADSUM_SECRET_FILE": ""} if text else {}))
    job.start_servers()
    job.start_worker(0, "rank-order")
    assert all(end.stderr == "" for end in job.succeeds().values())


@pytest.mark.parametrize(
    ("make", "variables", "cause"),
    [
        (lambda path: None, {}, "cannot be opened: No such file"),
        (lambda path: path.write_text(" \n"), {}, "must hold a secret of 1 to 1024 bytes"),
        (lambda path: path.write_text("x" * 1025), {}, "must hold a secret of 1 to 1024 bytes"),
        (os.mkfifo, {}, "is not a regular file"),
        (lambda path: path.write_text(SECRET), {"GRADSUM_SECRET": SECRET}, "are both set"),
    ],
    ids=["missing", "blank", "long", "pipe", "both"],
)
def test_bad_secret_file_is_named(tmp_path, make, variables, cause):
    make(tmp_path / "secret")
    done = run("gradsum-worker", "true", GRADSUM_SECRET_FILE=tmp_path / "secret", **variables)
    assert done.returncode == 2 and "GRADSUM_SECRET_FILE" in done.stderr and cause in done.stderr


def test_a_secret_and_its_file_in_each_others_place_are_refused_and_not_shown():
    done = run("gradsum-worker", "true", GRADSUM_SECRET_FILE=SECRET)
    assert done.returncode == 2 and SECRET not in done.stderr
    done = run("gradsum-worker", "true", GRADSUM_SECRET=__file__)
    assert done.returncode == 2 and "did you mean GRADSUM_SECRET_FILE?" in done.stderr


def test_gradsum_run_makes_a_secret_for_each_job_and_shows_it_nowhere():
    words = ["gradsum", "run", "--workers", "2", "--servers", "1", "--"]
    with started(*words, "scenario", "endless", BYTEPS_LOG_LEVEL="trace") as job:
        pid = re.search(r"running as (\d+)", read_until(job.stdout, "running as", 2))[1]
        environment = Path(f"/proc/{pid}/environ").read_text()
        secret = re.search(r"GRADSUM_SECRET=([0-9a-f]{64})\0", environment)[1]
        assert not any(secret in Path(f"/proc/{p}/cmdline").read_text() for p in job.processes())
        place = dict(re.findall(r"(DMLC_(?:NUM|PS)_\w+)=([^\0]*)", environment))
        assert "the job has a secret" in run("gradsum-server", **place).stderr
        job.terminate()
        assert secret not in job.finish().stderr
    show = ["gradsum", "run", "--workers", "1", "--", "printenv", "GRADSUM_SECRET"]
    assert run(*show).stdout.strip() not in (secret, "")
    assert run(*show, GRADSUM_SECRET=SECRET).stdout.strip() == SECRET


def test_gradsum_worker_makes_a_secret_for_a_job_of_one_machine():
    with started("gradsum-worker", "scenario", "endless", BYTEPS_LOCAL_SIZE=2) as job:
        pid = re.search(r"running as (\d+)", read_until(job.stdout, "running as", 2))[1]
        key = re.search(r"GRADSUM_MACHINE_KEY=(\w+)", Path(f"/proc/{pid}/environ").read_text())[1]
        place = {"BYTEPS_LOCAL_SIZE": 2, "BYTEPS_LOCAL_RANK": 1, "GRADSUM_MACHINE_KEY": key}
        assert "the job has a secret" in run("scenario", "named", **place).stderr


@pytest.mark.parametrize(("secret", "warnings"), [("", 1), (SECRET, 0)], ids=["none", "secret"])
def test_job_without_a_secret_warns_once_beyond_loopback(netlab, secret, warnings):
    lab = netlab(hosts=4)
    job = lab.start_job(["scenario", "rank-order"], 2, 1, variables={"GRADSUM_SECRET": secret})
    job.finish(PATIENCE)
    assert sum(node.errors.count("without a secret") for node in job.nodes) == warnings


def call(job, port, words=b""):
    """A connection that has said these words, once the port is open."""
    while (caller := job.cleanup.enter_context(socket.socket())).connect_ex(("127.0.0.1", port)):
        caller.close()
        time.sleep(0.02)
    caller.sendall(words)
    return caller


def relay(listener, job, heard):
    """A proxy in front of the scheduler, which hangs up while that is not there."""
    with contextlib.suppress(OSError):
        while True:
            target = ("127.0.0.1", job.variables["DMLC_PS_ROOT_PORT"])
            with listener.accept()[0] as near, socket.socket() as far:
                is_open = far.connect_ex(target) == 0
                while is_open:
                    for end in select.select([near, far], [], [])[0]:
                        heard.append(end.recv(65536))
                        (far if end is near else near).sendall(heard[-1])
                        is_open = is_open and heard[-1]


@pytest.mark.parametrize(
    ("secret", "delay"),
    # That delay is longer than a node bears with a refusal.
    [("", 0), (SECRET, 0), pytest.param(SECRET, 3, marks=pytest.mark.slow)],
    ids=["none", "secret", "late-scheduler"],
)
def test_job_runs_through_a_proxy_that_reads_names_only_without_a_secret(new_job, secret, delay):
    job, heard = new_job(2, GRADSUM_SECRET=secret, GRADSUM_LINK="a-telltale-name"), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener, job, heard), daemon=True).start()
        job.start_worker(0, "rank-order", DMLC_PS_ROOT_PORT=listener.getsockname()[1])
        time.sleep(delay)
        job.start_scheduler()
        job.start_worker(1, "rank-order")
        job.succeeds()
        listener.shutdown(socket.SHUT_RDWR)
    assert (b"a-telltale-name" in b"".join(heard)) == (not secret)


# How a ZeroMQ DEALER without a secret begins.
GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER\x08Identity\0\0\0\x08"


def call_as_dealer(job):
    """ZeroMQ would hang up on any message that came before the end of its handshake."""
    ready = READY + os.urandom(4).hex().encode()
    caller = call(
        job, job.variables["DMLC_PS_ROOT_PORT"], GREETING + bytes([4, len(ready)]) + ready
    )
    heard = b""
    while b"ROUTER" not in heard:
        assert select.select([caller], [], [], PATIENCE)[0] and (more := caller.recv(256))
        heard += more
    return caller


def part(body, is_last=True):
    return struct.pack(">BQ", 2 if is_last else 3, len(body)) + body


def is_dropped(caller):
    try:
        while caller.recv(65536, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        return False
    except ConnectionResetError:
        pass
    return True


@pytest.mark.sanitize
@pytest.mark.parametrize("secret", ["", SECRET], ids=["none", "secret"])
def test_strays_on_either_port_do_not_disturb_the_job(new_job, secret):
    job = new_job(workers=2, servers=1, GRADSUM_SECRET=secret)
    data_port = reserve_port(job.cleanup)
    job.start_scheduler()
    job.start_servers(DMLC_PORT=data_port)
    noise = [b"", b"GET / HTTP/1.0\r\n" * 9, GREETING[:40], GREETING + part(b"\xff" * 99)]
    for port in (data_port, job.variables["DMLC_PS_ROOT_PORT"]):
        for words in noise * 10:
            call(job, port, words)
    if not secret:
        empty_join = b"\x0a\x00"
        call_as_dealer(job).sendall(b"".join(map(part, [b"\xff" * 99, b"", empty_join])))
        read_until(job.nodes["scheduler"].stderr, "its request to join is malformed")
    job.start_worker(0, "rank-order")
    job.start_worker(1, "rank-order")
    job.succeeds()


@pytest.mark.parametrize(
    "words",
    [part(bytes(16385))[:9], part(bytes(16384), is_last=False) * 4, part(bytes(16384)) * 4],
    ids=["long-message", "endless-message", "many-messages"],
)
def test_caller_that_says_too_much_is_dropped_and_the_job_goes_on(new_job, words):
    job = new_job(2)
    job.start_scheduler()
    modest, caller = call_as_dealer(job), call_as_dealer(job)
    modest.sendall(part(bytes(16384)))
    caller.sendall(words)
    wait_until(lambda: is_dropped(caller), seconds=8)  # any stranger is after 10
    assert not is_dropped(modest)
    for machine in range(2):
        job.start_worker(machine, "rank-order")
    job.succeeds()


@pytest.mark.slow
def test_strangers_beyond_the_limits_are_dropped(new_job, tmp_path):
    running = Running(new_job(2, 1, GRADSUM_SECRET=SECRET), tmp_path)
    job, port = running.job, running.job.variables["DMLC_PS_ROOT_PORT"]
    callers = [call(job, port) for _ in range(3 * MOST_STRANGERS)]
    room = MOST_STRANGERS + len(job.nodes) - 1  # one more for each worker and server
    wait_until(lambda: sum(not is_dropped(each) for each in callers) <= room, seconds=8)
    job.start("newcomer", "server")
    assert "has joined" in running.pause()
    running.finish()


@pytest.mark.slow
@pytest.mark.parametrize("secret", ["", SECRET], ids=["none", "secret"])
def test_caller_that_never_joins_is_dropped_but_members_are_not(new_job, tmp_path, secret):
    running = Running(new_job(2, 1, GRADSUM_SECRET=secret), tmp_path)
    port = running.job.variables["DMLC_PS_ROOT_PORT"]
    callers = [call(running.job, port, words) for words in (b"", GREETING[:40], GREETING)]
    callers += [] if secret else [call_as_dealer(running.job)]
    wait_until(lambda: all(map(is_dropped, callers)), seconds=20)
    running.finish()
