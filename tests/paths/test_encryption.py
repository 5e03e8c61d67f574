"""What a relay between the hosts can see and do. Global addresses exist only inside the lab."""

import json
import re
import signal

import pytest

from launch.launchers import PATIENCE, run
from rigs.lab import wait_until
from rigs.sites import give_global_addresses, move_away

PHRASES = {b"secret allreduce", b"secret push_pull", b"secret of a group", b"secret message"}
REMEDY = "set GRADSUM_SECRET or GRADSUM_SECRET_FILE for every role"


def over_global_addresses(lab):
    return {"DMLC_PS_ROOT_URI": give_global_addresses(lab)[-1]}


@pytest.mark.parametrize(
    ("is_global", "variables", "seen"),
    [
        (True, {}, set()),
        (False, {"GRADSUM_ENCRYPT": 1}, set()),
        (False, {}, PHRASES),
        (True, {"GRADSUM_ENCRYPT": 0, "GRADSUM_SECRET": ""}, PHRASES),
    ],
    ids=["global", "on", "private", "off"],
)
def test_a_relay_sees_no_tensor_of_an_encrypted_job(sitelab, tmp_path, is_global, variables, seen):
    lab = sitelab(hosts=4)
    move_away(lab, [1], round_trip=0, capture=tmp_path / "packets")
    variables = variables | (over_global_addresses(lab) if is_global else {})
    lab.start_job(["telltale"], 2, 1, variables=variables).finish(PATIENCE)
    packets = (tmp_path / "packets").read_bytes()
    (tmp_path / "packets").unlink()
    assert len(packets) > len(PHRASES) * 600_000
    assert {phrase for phrase in PHRASES if phrase in packets} == seen


def test_a_job_between_global_addresses_is_refused_without_a_secret(netlab):
    lab = netlab(hosts=4)
    variables = over_global_addresses(lab) | {"GRADSUM_SECRET": ""}
    job = lab.start_job(["telltale"], 2, 1, variables=variables)
    assert job.wait(PATIENCE) == [1] * 4
    for node in job.nodes:
        assert re.search(rf"globally routable .*{REMEDY}, or GRADSUM_ENCRYPT=0", node.errors)
    doctor = lab.start("doctor", 0, ["gradsum", "doctor", "--host-only"], job.variables)
    assert doctor.process.wait(PATIENCE) == 1
    assert re.search(rf"PROBLEM .*globally routable .*{REMEDY}", doctor.output)


def test_a_job_within_one_host_needs_no_secret_at_a_global_address(netlab):
    lab = netlab(hosts=1)
    variables = over_global_addresses(lab) | {"DMLC_PS_ROOT_PORT": 9000, "DMLC_NUM_WORKER": 2}
    nodes = [lab.start("scheduler", 0, ["gradsum-scheduler"], variables)]
    nodes += [lab.start("worker", 0, ["gradsum-worker", "telltale"], variables) for _ in range(2)]
    assert [node.process.wait(PATIENCE) for node in nodes] == [0] * 3


def alter_packets(lab, workers, options, news, **variables):
    """Until the scheduler has logged `news` three times. Every result must be right."""
    relay = move_away(lab, [1], round_trip=0)
    words = ["gradsum-bench", "--json", "--each", "--min-time", "600", *options]
    job = lab.start_job(words, workers, 1, variables={"GRADSUM_ENCRYPT": 1, **variables})

    def results():
        return [json.loads(line) for line in job.workers[0].output.split("\n")[:-1]]

    def go_on():
        wanted = len(results()) + 3
        wait_until(lambda: len(results()) >= wanted, *job.nodes, seconds=PATIENCE)

    go_on()
    for _ in range(100):  # a packet may go the other way, or go unread if TCP has sent it twice
        relay.send_signal(signal.SIGUSR1)
        go_on()
        if len(re.findall(news, job.scheduler.errors)) >= 3:
            break
    else:
        pytest.fail(job.scheduler.errors)
    assert all(result["verified"] for result in results())


def test_an_altered_packet_ends_its_connection_and_the_sums_stay_right(sitelab):
    alter_packets(sitelab(hosts=4), 2, ["--bytes", "1M"], "altered on the way; connecting anew")


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--named"]], ids=["allreduce", "named"])
def test_a_sum_in_place_is_right_after_an_altered_result_has_overwritten_it(sitelab, options):
    """Results are decrypted into the tensor, except those of its last window. There is one worker,
    since a second would pass on its own copy of the result, and the input would not be needed."""
    news = r"worker.* saw its connection to .*server.* altered on the way"
    options = ["--bytes", "4000004", *options]
    lab = sitelab(hosts=3, rate="200mbit")  # so that packets mostly go both ways at once
    alter_packets(lab, 1, options, news, GRADSUM_WINDOW_BYTES="128K")


@pytest.mark.sanitize
@pytest.mark.parametrize("words", [["collectives", "20011"], ["messages", "50021"]], ids=str)
def test_every_operation_is_right_when_encrypted(new_job, words):
    variables = {"GRADSUM_ENCRYPT": 1, "GRADSUM_SECRET": "sixteen letters.", "GRADSUM_LANES": 2}
    new_job(3, 1, GRADSUM_WINDOW_BYTES="256K", **variables).start_all(*words).succeeds()


def test_encryption_without_a_secret_is_refused(new_job):
    new_job(2, GRADSUM_ENCRYPT=1).start_all("named").fails_with(
        "has GRADSUM_ENCRYPT=1, .*" + REMEDY
    )


@pytest.mark.slow
def test_nodes_that_disagree_about_encryption_are_named(new_job):
    job = new_job(2, GRADSUM_SECRET="sixteen letters.")
    job.start_scheduler(GRADSUM_ENCRYPT=1)
    job.start_worker(0, "named")
    job.fails_with("a worker .* has GRADSUM_ENCRYPT=auto, but the scheduler has 1")


@pytest.mark.parametrize("setting", [{"DMLC_ENABLE_RDMA": 1}, {"GRADSUM_WORKER_SHARE": "nccl"}])
def test_encryption_is_refused_beside_a_path_that_it_cannot_cover(setting):
    done = run("gradsum-worker", "true", GRADSUM_ENCRYPT=1, **setting)
    assert (
        done.returncode == 2 and f"GRADSUM_ENCRYPT is 1, but {next(iter(setting))}" in done.stderr
    )
