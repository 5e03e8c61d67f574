"""Right results, over every shape of job and every way of cutting."""

import pytest

from launch.launchers import run

TINY = {"GRADSUM_WINDOW_BYTES": "16K", "GRADSUM_CHUNK_BYTES": 1100, "BYTEPS_PARTITION_BYTES": 9000}
STRIPED = {"GRADSUM_LANES": 3, "GRADSUM_CHUNK_BYTES": "4K", "BYTEPS_SCHEDULING_CREDIT": 1}

sanitize, threads = pytest.mark.sanitize, pytest.mark.threads
SHAPES = [
    pytest.param(1, 0, 3, {}, id="one-machine"),
    pytest.param(1, 2, 1, {}, id="forced"),
    pytest.param(2, 0, 1, {}, id="2+0"),
    pytest.param(3, 2, 1, TINY, id="3+2-tiny", marks=[sanitize, threads]),
    pytest.param(2, 1, 2, {}, id="2x2+1"),
    pytest.param(2, 3, 3, STRIPED, id="2x3+3-striped", marks=[sanitize, threads]),
]


@sanitize
@pytest.mark.parametrize("words", [("collectives", "70001"), ("named",)], ids=lambda w: w[0])
def test_a_program_with_no_variables_is_a_job_of_one(words):
    done = run("scenario", *words)
    assert (done.returncode, done.stdout) == (0, "rank 0 of 1, local rank 0 of 1: ok\n")


@pytest.mark.parametrize(("workers", "servers", "procs", "cuts"), SHAPES)
def test_every_collective_type_and_operation_is_right(new_job, workers, servers, procs, cuts):
    largest = "20011" if cuts else "300007"
    new_job(workers, servers, procs, **cuts).start_all("collectives", largest).succeeds()


@threads
@pytest.mark.parametrize(("workers", "servers", "procs", "cuts"), SHAPES)
def test_names_submitted_in_different_orders_are_summed_rightly(
    new_job, workers, servers, procs, cuts
):
    new_job(workers, servers, procs, **cuts).start_all("named").succeeds()


@pytest.mark.parametrize(
    ("workers", "servers", "procs", "cuts"),
    [(4, 1, 1, {}), (2, 0, 2, {}), (1, 0, 4, {}), pytest.param(2, 1, 3, TINY, marks=sanitize)],
)
def test_means_neither_overflow_nor_vanish(new_job, workers, servers, procs, cuts):
    new_job(workers, servers, procs, **cuts).start_all("numerics").succeeds()


@pytest.mark.parametrize(("workers", "servers", "procs", "cuts"), SHAPES)
def test_collective_sees_the_result_of_an_unfinished_one(new_job, workers, servers, procs, cuts):
    new_job(workers, servers, procs, **cuts).start_all("chain").succeeds()


@pytest.mark.parametrize("procs", [1, 2])
@pytest.mark.parametrize(
    ("servers", "cuts"), [(0, {}), (1, TINY), (3, STRIPED)], ids=["0", "1", "3"]
)
def test_bits_do_not_depend_on_servers_or_cuts(new_job, servers, cuts, procs):
    new_job(3, servers, procs, **cuts).start_all("rank-order").succeeds()


@threads
@sanitize
@pytest.mark.parametrize("scenario", ["refusals", "forks", "memory", "wrong-buffers"])
def test_refused_calls_leave_the_job_working(new_job, scenario):
    new_job(2, 1, 2).start_all(scenario).succeeds()


@pytest.mark.parametrize("way", ["count", "name", "early", "twice"])
def test_process_refuses_a_command_that_is_not_due(new_job, way):
    job = new_job(1, 0, 2, WRONG_COMMAND=way)
    end = job.start("worker", "worker", "scenario-with-wrong-commands", "numerics").finish()
    assert end.returncode == 1
    assert end.stderr.count("started a step that is not due here") == 2, end.stderr


def test_busy_rank_is_not_taken_for_dead_and_loses_nothing(new_job):
    new_job(3, 0, GRADSUM_TIMEOUT=3).start_all("late", "4").succeeds()


@pytest.mark.parametrize("order", ["same", "opposite"])
def test_urgent_tensor_finishes_before_a_large_one(netlab, order):
    job = netlab(hosts=4, rate="1gbit").start_job(["scenario", "overtake", order], 2, 1)
    job.finish(timeout=120)
    assert "passed" in job.workers[0].output


@pytest.mark.parametrize(
    ("procs", "servers"), [(1, 0), pytest.param(2, 2, marks=[sanitize, threads])]
)
def test_a_reduce_scatter_and_an_allgather_in_flight_together_are_right(procs, servers):
    shape = ["--workers", "3", "--servers", str(servers), "--procs", str(procs)]
    bench = ["gradsum-bench", "--op", "reduce-scatter+allgather", "--bytes", "600K", "--iters", "2"]
    done = run("gradsum", "run", *shape, "--", *bench, **TINY)
    assert done.returncode == 0, done.stderr
