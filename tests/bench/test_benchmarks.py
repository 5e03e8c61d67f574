"""The benchmarks of links and of collectives work. Here they are too small to judge."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import collectives, fast_links, uneven
from benchmarks.links import Shape

UNIT = 64 * 2**20 * 8 / 400e6  # M/B


def rows_of(script, options):
    """The cells of all tables' rows, without their headings."""
    words = [sys.executable, script.__file__, "--iters", "1", *options.split()]
    done = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == ("**missed**" in done.stdout, "")
    tables = [each.splitlines() for each in done.stdout.split("\n\n") if each.startswith("|")]
    return [line[2:-2].split(" | ") for table in tables for line in table[2:]]


def test_uneven_clusters_have_the_bounds_that_the_formula_gives():
    bounds = [shape.bound / UNIT for shape in uneven.ROWS.values()]
    assert bounds == pytest.approx([16 / 15, 4 / 3, 1, 2])


def test_each_collective_has_its_own_bound():
    bounds = [collectives.bound_of(op, Shape(4, 4, 2)) / UNIT for op in collectives.OPS]
    assert bounds == pytest.approx([1, 1, 0.75, 1, 0.75, 1.5, 1.5])


def test_random_clusters_span_their_ranges_and_take_a_second():
    shapes = [uneven.random_shape(seed, 1) for seed in range(1, 21)]
    assert {shape.workers for shape in shapes} == {3, 4, 5, 6}
    assert {0, 6} <= {shape.servers for shape in shapes} <= set(range(7))
    assert all(4e6 <= rate <= 400e6 for shape in shapes for rate in shape.rates)
    assert max(max(shape.rates) / min(shape.rates) for shape in shapes) > 80
    assert [shape.bound for shape in shapes] == pytest.approx([1] * 20, rel=1e-4)


@pytest.mark.parametrize(
    ("seconds", "settled"), [([1, 1], 0), ([3, 2, 1], 5), ([3, 1, 2, 1], 6), ([1, 2], math.inf)]
)
def test_a_job_has_settled_once_no_later_iteration_is_slow(seconds, settled):
    seen = [uneven.Iteration(100 + sum(seconds[: i + 1]), each) for i, each in enumerate(seconds)]
    assert uneven.settling_time(seen, since=100, limit=1.5) == settled


def test_uneven_and_random_clusters_are_timed(netlab):
    options = "--only rows random scale --rows 4 --size 1M --seeds 31 --bound-ms 20 --shapes 2+1"
    row, random, scale = rows_of(uneven, options)
    assert (row[0], row[4]) == ("4+0, one worker at half the rate", "0.042 s")
    assert (random[0], random[4]) == ("31", "0.020 s")
    assert scale[:4] == ["2+1", "50mbit", "1M", "0.168 s"]


def test_changing_links_and_start_ups_are_timed(netlab):
    rows = rows_of(uneven, "--only change startup --size 256K --watch 1 --workers 2 3")
    assert [row[0] for row in rows] == [
        "A server's link falls to a tenth",
        "It recovers",
        "4+4, 400 400 400 400 400 400 400 400 Mbit/s",
        "4+4, 400 400 400 320 400 200 100 40 Mbit/s",
        *("2", "3", "4+4"),
    ]


def test_collectives_are_timed_beside_both_libraries(netlab, build, tmp_path):
    modules = list(Path(build, "worker/apps/baselines/modules").glob("*.so"))
    if len(modules) < 2 or not shutil.which("mpirun"):
        pytest.skip("Open MPI or Gloo is missing")
    options = "--ops broadcast --shapes 2+1 --sizes 4K 16K --min-ms 1"
    rows = rows_of(collectives, f"{options} --plot {tmp_path}/plot.png")
    assert [row[2:4] for row in rows[:2]] == [["4K", "broadcast"], ["16K", "broadcast"]]
    assert [row[:2] for row in rows[2:4]] == [["broadcast", "4 KiB"], ["broadcast", "16 KiB"]]
    assert [row[3] for row in rows[4:]] == list(collectives.PATTERN_TARGETS)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_size_is_flagged_if_it_is_over_3_percent_behind_the_better_library(capsys):
    times = {"gradsum 4+0": {1024: 1.02, 4096: 1.04}, "Gloo": {1024: 1, 4096: 2}}
    times["Open MPI"] = {1024: 2, 4096: 1}
    verdicts = collectives.print_sizes("reduce", times, dict.fromkeys([1024, 4096], "ring"))
    assert list(verdicts) == [True, False]
    assert "| 4 KiB | **1040.0 ms (0.96x)** |" in capsys.readouterr().out


def test_fast_links_are_measured_with_large_chunks(build):
    if not Path(build, "tests/benchmarks/fast-links").exists():
        pytest.skip("the build left RDMA out")
    words = [sys.executable, fast_links.__file__, "--json", "--size", "64M"]
    figures = json.loads(subprocess.run(words, capture_output=True, timeout=600).stdout)
    assert figures["chunk_kib"] == pytest.approx(64, 0.01)
    assert figures["lane_gb_per_s"] > 0 and figures["server_share_of_kernel"] > 0
    assert 0 < figures["simulated_share_of_bound"] < 1
