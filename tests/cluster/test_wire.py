"""bf16, fp16 and int8 on the wire. test_servers.py takes them through the loss of servers."""

import re

import pytest

from cluster.test_sums import STRIPED, TINY

pytestmark = [pytest.mark.sanitize, pytest.mark.threads]


@pytest.mark.parametrize("procs", [1, 2])
def test_bits_depend_on_neither_servers_nor_cuts_nor_transport_nor_ids(new_job, procs):
    def digests(servers, word="", **variables):
        ends = new_job(3, servers, procs, **variables).start_all("wire", word).succeeds()
        return {line for end in ends.values() for line in re.findall("digest .*", end.stdout)}

    plain = digests(0)
    assert len(plain) == 3 * procs
    assert digests(1, **TINY) == plain
    assert digests(3, "late", BYTEPS_ENABLE_IPC=0, **STRIPED) == plain


@pytest.mark.parametrize(("workers", "servers", "procs"), [(1, 0, 2), (1, 1, 2)])
def test_one_machine_takes_every_format(new_job, workers, servers, procs):
    new_job(workers, servers, procs).start_all("wire").succeeds()


def test_rounding_follows_the_name_and_the_use_count(new_job):
    new_job(2, 1).start_all("use-counts").succeeds()


def test_mean_sent_as_fp16_does_not_overflow(new_job):
    new_job(2, 0, 2).start_all("wire-means").succeeds()


@pytest.mark.parametrize(
    ("way", "patterns"),
    [
        ("format", ["disagree about collective 1", "sent as bf16", "sent as int8"]),
        ("format-named", ['submitted "weight" as', "sent as bf16", "sent as int8"]),
        ("use", ["disagree about the use_count of the allreduce", "worker 2"]),
        ("use-named", ["disagree about the use_count of the push_pull", "worker 2"]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_disagreement_is_named_by_every_node(new_job, way, patterns):
    new_job(3, 1).start_all("wire-disagree", way).fails_with(*patterns)
