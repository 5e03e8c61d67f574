"""gradsum.tensorflow and gradsum.keras. The tests are in one file, and so share their imports."""

import re

import pytest

from launch.launchers import started
from rigs.programs import ROOT

slow = pytest.mark.slow
GRADSUM_RUN = ["gradsum", "run", "--workers", "2", "--servers", "1", "--procs", "1", "--"]


def test_three_ranks_match_one_process_eagerly_in_a_function_and_in_a_session(ranks):
    ranks.succeed("training.every_mode")


@slow
def test_a_session_may_have_the_old_variables_and_control_flow(ranks):
    ranks.succeed("training.with_the_behaviour_of_version_1")


def test_gradients_in_every_form_and_format(ranks):
    ranks.succeed("training.options")


def test_collectives_and_their_gradients_in_every_mode(ranks):
    ranks.succeed("collectives.everything")


@pytest.mark.parametrize(
    "keras", ["keras", pytest.param("tf-keras", marks=slow), pytest.param("torch", marks=slow)]
)
def test_fit_on_three_ranks_matches_one_process(ranks, keras):
    ranks.succeed("fitting.basics", keras=keras)


@slow
@pytest.mark.parametrize("keras", ["keras", "tf-keras", "torch"])
def test_fit_with_other_options_and_callbacks(ranks, keras):
    ranks.succeed("fitting.the_rest", keras=keras)


@slow
def test_fit_of_keras_2_in_a_session_matches_one_process(ranks):
    ranks.succeed("fitting.in_a_session", keras="tf-keras")


def modes(quick):
    every = "eager", "function", "session", "fit"
    return pytest.mark.parametrize(
        "mode", [m if m == quick else pytest.param(m, marks=slow) for m in every]
    )


@modes(quick="session")
def test_a_lost_rank_is_named_by_the_others(ranks, mode):
    ranks.fail_with("worker 1", "mishaps.lose_a_rank", mode, but=[1])


@modes(quick="function")
def test_ctrl_c_ends_a_wait_for_another_rank(ranks, mode):
    (status, log), _ = ranks.run("mishaps.press_ctrl_c", mode, size=2)
    assert status == 130, log


@pytest.mark.parametrize(
    ("words", "mishap"),
    [
        ('weights of "embedding" and 2 more differ', ["forget_the_broadcast"]),
        ("used (float32[2]) where rank 1 has used (float32[3])", ["differ", "shape"]),
        ("unconnected_gradients", ["differ", "none"]),
        pytest.param(
            "other (float32[]) where rank 1 has nothing", ["differ", "frozen"], marks=slow
        ),
        pytest.param("but rank 1 with {'op': 'SUM'", ["differ", "op"], marks=slow),
        ("Nothing averages", ["forget_the_wrapper", "session"]),
        pytest.param("Nothing averages", ["forget_the_wrapper", "fit"], marks=slow),
        pytest.param("Nothing averages", ["forget_the_wrapper", "second compile"], marks=slow),
        pytest.param('bias" differ', ["forget_the_wrapper", "second optimizer"], marks=slow),
        pytest.param("the end of an epoch", ["have_more_steps"], marks=slow),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_disagreement_raises_on_every_rank(ranks, words, mishap):
    ranks.fail_with(words, f"mishaps.{mishap[0]}", *mishap[1:], size=2)


@slow
def test_a_forgotten_wrapper_raises_on_pytorch_too(ranks):
    ranks.fail_with("Nothing averages", "fitting.without_the_wrapper", size=2, keras="torch")


@slow
def test_a_rank_that_stops_early_is_named_by_the_others(ranks):
    ranks.fail_with("worker 1 (host", "mishaps.end_early", but=[1])


def output_of(*words, **variables):
    with started(*map(str, words), **variables) as launcher:
        output, errors = launcher.communicate(timeout=900)
        assert launcher.returncode == 0, output + errors
        return output


@slow
@pytest.mark.parametrize(
    ("module", "keras", "other"),
    [
        ("gradsum.tensorflow.keras", "keras", "torch"),
        ("gradsum.keras", "torch", "gradsum.tensorflow"),
        ("gradsum.torch", "keras", "tensorflow"),
    ],
)
def test_one_plugin_does_not_import_the_other(python, variables, module, keras, other):
    script = f"import sys, {module} as hvd; hvd.init(); print(hvd.size(), {other!r} in sys.modules)"
    assert output_of(python, "-c", script, **variables[keras]) == "1 False\n"


@slow
@pytest.mark.parametrize(
    ("example", "keras"), [("bert_keras", "keras"), ("bert_keras", "torch"), ("bert_tf1", "keras")]
)
def test_the_examples_learn(python, variables, example, keras):
    output = output_of(*GRADSUM_RUN, python, ROOT / f"examples/{example}.py", **variables[keras])
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss ([\d.]+)", output, re.M)]
    assert losses[0] - losses[-1] > 0.5, output
