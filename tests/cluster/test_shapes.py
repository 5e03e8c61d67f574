"""Tensors of equal size and different shape are a disagreement."""

import re

import pytest

LONG = "one too long to show"


def either_way(one, other):
    one, other = re.escape(one), re.escape(other)
    return f"the shapes differ: ({one} and {other}|{other} and {one})"


@pytest.mark.parametrize("name", ["", "/w"], ids=["collective", "named"])
@pytest.mark.parametrize(("workers", "procs"), [(2, 1), (2, 2)], ids=["2x1", "2x2"])
def test_every_node_shows_both_shapes(new_job, workers, procs, name):
    job = new_job(workers, 1, procs).start_all("shapes", f"768x3072/3072x768{name}")
    job.fails_with(either_way("[768, 3072]", "[3072, 768]"))


@pytest.mark.parametrize(
    ("shapes", "one", "other"),
    [
        ("6/", "[6]", "none"),
        ("6/6x1", "[6]", "[6, 1]"),
        ("0/0x0", "[0]", "[0, 0]"),
        ("126x127x16383/1x2x3x4x5x6x7x8", "[126, 127, 16383]", "[1, 2, 3, 4, 5, 6, 7, 8]"),
        ("72057594037927934/9223372036854775807", "[72057594037927934]", LONG),
        ("1x1x1x1x1x1x1x1x2x3/1x1x1x1x1x1x1x1x3x2", LONG, LONG),
    ],
)
def test_shapes_that_are_nearly_alike_differ(new_job, shapes, one, other):
    end = new_job(1, 0, 2).start_worker(0, "shapes", shapes).finish()
    assert "agreed" in end.stdout
    assert len(re.findall(f"mismatch: .*{either_way(one, other)}", end.stderr)) == 2, end.stderr
