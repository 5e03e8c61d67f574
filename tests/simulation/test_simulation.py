import re
import subprocess

import pytest


def simulate(*words):
    done = subprocess.run(["simulator", *words], capture_output=True, text=True, timeout=3000)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    ("first", "seeds"),
    [
        (1, 500),
        pytest.param(501, 40, marks=pytest.mark.sanitize),
        pytest.param(1001, 10_000, marks=pytest.mark.slow),
    ],
)
def test_every_result_is_right_and_no_job_deadlocks(first, seeds):
    done = simulate("--first", str(first), "--seeds", str(seeds))
    assert int(re.match(rf"{seeds} jobs:\s+(\d+) results checked", done.stdout)[1]) > 10 * seeds


@pytest.mark.parametrize(
    ("first", "seeds"),
    [
        (1001, 500),
        pytest.param(1, 30, marks=pytest.mark.sanitize),
        pytest.param(2001, 10_000, marks=pytest.mark.slow),
    ],
)
def test_a_step_is_applied_everywhere_or_nowhere_and_there_is_never_a_second_job(first, seeds):
    done = simulate("--elastic", "--first", str(first), "--seeds", str(seeds))
    assert int(re.search(r"(\d+) times a rank regrouped", done.stdout)[1]) > seeds / 2


def test_a_seed_repeats_its_job_exactly():
    one, other = (simulate("--seeds", "10", "--verbose") for _ in range(2))
    assert " is killed" in one.stderr
    assert (one.stdout, one.stderr) == (other.stdout, other.stderr)


@pytest.mark.parametrize("machines", [8, pytest.param(256, marks=pytest.mark.slow)])
def test_the_schedulers_load_does_not_grow_with_the_partitions(machines):
    output = simulate("--machines", str(machines)).stdout
    few, many = map(int, re.findall(r"partitions: (\d+) messages", output))
    assert few == many <= 10 * 2 * machines


@pytest.mark.parametrize(
    ("machines", "size"), [(16, "420M"), pytest.param(256, "420M", marks=pytest.mark.slow)]
)
def test_an_allreduce_on_simulated_links_is_near_the_bound(machines, size):
    output = simulate("--machines", str(machines), "--bytes", size).stdout
    assert 95 <= float(re.search(r"([\d.]+)% of the bound", output)[1]) < 100


@pytest.mark.parametrize(
    ("op", "least"),
    [
        ("allgather", 0.75),
        ("reduce-scatter", 0.75),
        ("all-to-all", 0.75),
        ("broadcast", 1),
        ("reduce", 1),
        ("reduce-scatter+allgather", 7 / 6),
    ],
)
def test_no_link_carries_more_of_a_collective_than_it_must(op, least):
    output = simulate("--machines", "4", "--gigabits", "1", "--bytes", "96M", "--op", op).stdout
    assert least < float(re.search(r"([\d.]+) crossings", output)[1]) < 1.15 * least
