"""The verbs transport on the kernel's Soft-RoCE driver. One boot runs all of guest-jobs' cases."""

import json
import math
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from bert.driver import column, made_up_text, prepare, read_weights, train_command
from cluster.jobs import HOST
from gpu.jobs import Layout
from rigs.programs import BUILD, ROOT

DEADLINE = 1500
DEVICES = Path("/sys/class/infiniband")

HAS_BERT = (BUILD / "worker/apps/bert/gradsum-bert").exists()
HAS_DOUBLES = HAS_BERT and (BUILD / "tests/gpu/libgpu_doubles.so").exists()
CASES = [
    *("conformance", "collectives", "wire", "fork", "two_devices", "groups", "killed"),
    *("low_memlock", "mixed", "failed_trial", "found_locked_out", "found", "port_down"),
    *(("bert", "bert_tcp") if HAS_BERT else ()),
    *(("bert_gpus", "wire_gpus") if HAS_DOUBLES else ()),
]
SLOW_CASES = ["loss", "doctor", "observed", "stopped", "server_replaced", "broken_path"]

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(
    not (BUILD / "tests/transport/test-addressing").exists(),
    reason="the build left RDMA out; configure it with -Drdma=enabled",
)


@dataclass
class Case:
    folder: Path

    def log(self, node):
        return (self.folder / f"{node}.log").read_text()

    def ends_with(self, status, pattern=""):
        nodes = [path.stem for path in self.folder.glob("*.status")]
        logs = "\n".join(f"{node}: {self.log(node)}" for node in nodes)
        assert nodes
        for node in nodes:
            assert int((self.folder / f"{node}.status").read_text()) == status, logs
            assert re.search(pattern, self.log(node)), logs
        return self

    def counted(self, counter, device="rxe0"):
        pattern = rf"{device}/.*/{counter}:(\d+)"
        after, before = ((self.folder / name).read_text() for name in ("after", "before"))
        return int(re.search(pattern, after)[1]) - int(re.search(pattern, before)[1])

    def payload(self, node):
        """The bytes that the node's processes sent without a copy, and with one."""
        found = re.findall(r"sent (\d+) bytes of payload with no copy, and (\d+)", self.log(node))
        return tuple(sum(map(int, each)) for each in zip(*found, strict=True))


@pytest.fixture(scope="module")
def guest(request, tmp_path_factory):
    """guest(name) gives that case's outcome. GRADSUM_TEST_RDMA_CASES can list the ones to run."""
    if platform.machine() != "x86_64" or not shutil.which("qemu-system-x86_64"):
        pytest.skip("Soft-RoCE runs in an x86-64 guest; `deploy/install-deps test` installs QEMU")
    folder = tmp_path_factory.mktemp("guest")
    if HAS_BERT:
        (folder / "text.txt").write_text(made_up_text(seed=1, documents=20))
        prepare(folder / "text.txt", folder / "corpus", "--vocab-size", 128)
    tests = [each for each in request.session.items if each.module is request.module]
    wanted = SLOW_CASES * any(each.get_closest_marker("slow") for each in tests) + CASES
    cases = os.environ.get("GRADSUM_TEST_RDMA_CASES", "").split() or wanted
    rig = [ROOT / "tests/rigs/softroce-vm", "-2", "-t", str(DEADLINE), "-w", folder]
    jobs = ["env", f"GRADSUM_BUILD={BUILD}", ROOT / "tests/transport/guest-jobs", folder, *cases]
    done = subprocess.run([*rig, *jobs], capture_output=True, text=True, timeout=DEADLINE + 600)
    (folder / "guest.log").write_text(done.stdout + done.stderr)

    def outcome(name):
        if name not in cases:
            pytest.skip(f"the case {name} needs a part that the build lacks, or was not asked for")
        assert f"{name} took" in done.stdout, done.stdout + done.stderr
        return Case(folder / name)

    return outcome


def test_conformance_on_soft_roce(guest):
    case = guest("conformance").ends_with(0, r"PASSED  \] 8 test")
    assert case.counted("rdma_recvs") >= 2 * 1000 + 2 * 1024  # the frames of its first two tests
    assert case.counted("rcvd_pkts") >= sum(case.payload("suite")) / 4096
    assert min(case.payload("suite")) > 1e6


def test_conformance_on_this_hosts_device():
    if not any("ACTIVE" in path.read_text() for path in DEVICES.glob("*/ports/*/state")):
        pytest.skip("this host has no active RDMA port")
    subprocess.run(["conformance", "verbs"], check=True, timeout=DEADLINE)


def test_every_collective_is_right_and_a_receive_is_always_posted(guest):
    case = guest("collectives").ends_with(0)
    assert case.counted("rdma_recvs") > 1000
    assert case.counted("send_rnr_err") == 0


def test_groups_sum_in_any_order_and_outlive_a_server(guest):
    case = guest("groups").ends_with(0)
    assert re.search(rf"paused for .* server 0 {HOST} was told to stop", case.log("worker0"))
    assert case.counted("rcvd_pkts") > 1000
    assert case.counted("send_rnr_err") == 0


def test_wire_formats_have_the_same_bits_as_over_tcp(guest, new_job):
    case = guest("wire").ends_with(0)
    assert case.counted("rdma_recvs") > 0
    ends = new_job(2, 1).start_all("wire").succeeds()
    for rank in range(2):
        [digest] = re.findall("digest .*", ends[f"worker {rank}"].stdout)
        assert digest in case.log(f"worker{rank}")


def test_registered_memory_outlasts_forks(guest):
    direct, copied = guest("fork").ends_with(0).payload("worker0")
    assert direct > 100 * copied


def test_lanes_spread_over_two_devices(guest):
    case = guest("two_devices").ends_with(0)
    assert json.loads(re.search(r"\{.*\}", case.log("worker0"))[0])["verified"]
    assert min(case.counted("rcvd_pkts", device) for device in ("rxe0", "rxe1")) > 256


@slow
def test_sums_are_right_when_packets_are_lost(guest):
    case = guest("loss").ends_with(0)
    signs = ("out_of_seq_request", "duplicate_request", "completer_retry_err")
    assert any(case.counted(sign, device) for sign in signs for device in ("rxe0", "rxe1"))


@slow
def test_doctor_shows_the_gid_and_times_each_link(guest):
    log = guest("doctor").ends_with(0).log("worker0")
    assert re.search(r"ok .* rxe0:1 is active: RoCE, .* GID 1 \(::ffff:192.0.2.1\); chosen", log)
    for peer in ("worker 1", "server 0"):
        assert re.search(rf"link .* to {peer} {HOST} over rxe0:1: \S+ Gbit/s", log)


@slow
def test_status_and_trace_point_to_a_slowed_rank(guest):
    case = guest("observed").ends_with(0)
    nodes = json.loads(re.search(r"\{.*\}", case.log("reading"))[0])["nodes"]
    assert [node["transport"] for node in nodes] == ["rdma"] * 3
    assert [node["holds_up"] for node in nodes] == [False, True, False]
    merge = ["gradsum", "trace", "trace"]
    findings = subprocess.check_output(merge, cwd=case.folder, text=True)
    assert findings.endswith("The others waited longest for rank 1.\n")


@slow
def test_job_outlives_a_server_and_takes_on_another(guest):
    log = guest("server_replaced").ends_with(0).log("scheduler")
    assert re.search(rf"server 0 {HOST} was lost", log)
    assert re.search(rf"server 1 {HOST} has joined", log)


@slow
def test_job_with_a_secret_uses_rdma_and_refuses_those_that_lack_it(guest):
    case = guest("server_replaced").ends_with(0)
    assert case.counted("rdma_recvs") > 0
    assert case.log("scheduler").count("has joined") == 1
    assert re.findall(r"refused by the scheduler at \S+: (.*);.*\n(.*)", case.log("strangers")) == [
        ("their secrets differ", "exited with 1"),
        ("the job has a secret, but this node has none", "exited with 1"),
    ]


@pytest.mark.parametrize(
    ("name", "words"), [("killed", ""), pytest.param("stopped", ": silent for 20 s", marks=slow)]
)
def test_lost_peer_is_named_within_the_deadline(guest, name, words):
    case = guest(name).ends_with(1, rf"worker 1 {HOST} was lost{words}")
    # After a kill the timeout is 300 s, so only a closed socket can end the job this soon.
    assert int((case.folder / "seconds").read_text()) < 120


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        pytest.param("broken_path", r"(fail|cannot connect a queue pair) on rxe\d:1", marks=slow),
        ("low_memlock", rf"server.* {HOST} .*may lock only 64 KiB .*`ulimit -l unlimited`"),
        ("mixed", r"uses RDMA, but .* uses TCP; set DMLC_ENABLE_RDMA alike"),
        ("port_down", r"DMLC_ENABLE_RDMA set, but .* rxe\d:1: it is down; check its cable"),
    ],
    ids=["broken_path", "low_memlock", "mixed", "port_down"],
)
def test_every_node_hears_why_rdma_cannot_work(guest, name, pattern):
    guest(name).ends_with(1, pattern)


def test_rdma_is_found_with_only_nccls_settings(guest):
    case = guest("found").ends_with(0)
    assert "the job uses RDMA" in case.log("scheduler")
    assert "chose rxe1:1" in case.log("worker0") and "chose rxe1" not in case.log("worker1")
    assert min(case.counted("rdma_recvs", device) for device in ("rxe0", "rxe1")) > 20


def test_a_later_server_without_rdma_takes_part_over_tcp(guest):
    nodes = json.loads(re.search(r"\{.*\}", guest("found").log("reading"))[0])["nodes"]
    assert [node["transport"] for node in nodes] == ["rdma", "rdma", "rdma+shm", "tcp+shm"]


def test_a_port_that_goes_down_is_named_and_tcp_takes_over(guest):
    case = guest("found").ends_with(0)
    assert re.search(rf"worker 0 {HOST} saw its RDMA port rxe1:1 go down", case.log("worker0"))
    assert re.search(r"the job uses TCP and not RDMA, as .* rxe\d:1 is down", case.log("scheduler"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("failed_trial", r".*(rxe\d:1|a trial transfer)"),
        ("found_locked_out", rf"server 0 {HOST} may lock only 64 KiB .*`ulimit -l unlimited`"),
    ],
    ids=["failed_trial", "found_locked_out"],
)
def test_a_job_that_has_ports_says_why_it_uses_tcp(guest, name, cause):
    case = guest(name).ends_with(0)
    assert re.search(f"the job uses TCP and not RDMA, as {cause}", case.log("scheduler"))
    assert json.loads(re.search(r"\{.*\}", case.log("worker0"))[0])["verified"]


def test_bert_has_the_same_weights_as_over_tcp(guest):
    rdma, tcp = guest("bert").ends_with(0), guest("bert_tcp").ends_with(0)
    weights = read_weights(rdma.folder / "model")
    assert bytes(weights) == bytes(read_weights(tcp.folder / "model"))
    assert tcp.counted("rcvd_pkts") == 0
    assert rdma.counted("rcvd_pkts") > 3 * len(bytes(weights)) / 4096
    direct, copied = rdma.payload("worker1")
    assert direct > 100 * copied


def test_wire_formats_work_from_simulated_gpus(guest):
    assert guest("wire_gpus").ends_with(0).counted("rdma_recvs") > 0


def test_bert_on_simulated_gpus_never_copies_its_staging(guest, gpu_doubles, tmp_path):
    case = guest("bert_gpus").ends_with(0)
    direct, copied = case.payload("worker1")
    assert direct > 100 * copied
    landed = sum(map(int, re.findall(r"(\d+) landed in GPU staging", case.log("worker1"))))
    # With one server to two workers, a quarter of the gradients is summed where no NIC is needed.
    # The first window, of 256 KiB, is sent before its connections can say where results land.
    crossing = 0.75 * (len(bytes(read_weights(case.folder / "model"))) - 2**18)
    assert landed == pytest.approx(crossing, 0.1)

    options = ("--device", "cuda", "--precision", "fp32", "--seq-len", 8, "--warmup-steps", 1)
    command = train_command(case.folder.parent / "corpus", tmp_path, *options)
    Layout(2, 2, servers=1).succeed(*command, "--global-batch", 4, "--steps", 1)
    # The guest's CPU is another model, so libm may round differently there.
    for name in ("loss", "gradient_norm"):
        assert column(case.folder / "model", name) == pytest.approx(column(tmp_path, name), 1e-5)
    assert math.dist(read_weights(case.folder / "model"), read_weights(tmp_path)) < 1e-3
