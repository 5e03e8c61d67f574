"""Sends, receives and uneven all-to-alls. The scenario "groups-until" has them outlive faults."""

import pytest

from cluster.jobs import HOST
from cluster.test_sums import SHAPES
from launch.launchers import run


@pytest.mark.parametrize(("workers", "servers", "procs", "cuts"), SHAPES)
def test_messages_arrive_whole_and_in_order(new_job, workers, servers, procs, cuts):
    largest = "20011" if cuts else "300007"
    new_job(workers, servers, procs, **cuts).start_all("messages", largest).succeeds()


def test_a_lone_process_can_send_to_itself():
    assert run("scenario", "messages", "300007").returncode == 0


@pytest.mark.parametrize(
    ("mishap", "words"),
    [
        ("differs", rf"worker 0 {HOST} sent i32\[2\] with tag 7, but worker 1 {HOST} expects f32"),
        ("blocks", r"sent i32\[[12]\] in collective 1, an all_to_all, but worker . .* expects i32"),
        (
            "unreceived",
            rf"worker 1 {HOST} left without receiving i32\[2\] with tag 7 from worker 0",
        ),
        ("waits", rf"after 2 s .* for the send of i32\[2\] with tag 7 to worker 1 {HOST}\n"),
    ],
)
def test_a_mistake_ends_the_job_and_names_the_message(new_job, mishap, words):
    job = new_job(3, 0, GRADSUM_STALL_TIMEOUT=2 if mishap == "waits" else 600)
    job.start_all("message-mishap", mishap).fails_with(words)


@pytest.mark.sanitize
def test_a_receive_that_nobody_is_left_to_answer_fails_alone(new_job):
    new_job(3, 0).start_all("message-mishap", "unsent").succeeds()
