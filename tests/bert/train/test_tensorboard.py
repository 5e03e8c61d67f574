"""The event files, as TensorBoard's own readers see them."""

import importlib
import shutil

import pytest

from bert.driver import column, read_metrics, succeed, train_command

pytest.importorskip("tensorboard")


def accumulated(output, module="event_accumulator"):
    reader = importlib.import_module(f"tensorboard.backend.event_processing.{module}")
    return reader.EventAccumulator(str(output / "tensorboard")).Reload()


def served_losses(output):
    """By step, from the reader behind TensorBoard's web pages."""
    points = accumulated(output, "plugin_event_accumulator").Tensors("loss")
    return [(point.step, point.tensor_proto.float_val[0]) for point in points]


def logged_losses(output):
    return [(line["step"], pytest.approx(line["loss"])) for line in read_metrics(output)]


def test_every_metric_is_a_scalar(tmp_path, corpus, held_out):
    options = ("--steps", 130, "--global-batch", 1, "--held-out", held_out, "--held-out-every", 99)
    succeed(*train_command(corpus, tmp_path, *options, "--held-out-samples", 4))
    board, lines = accumulated(tmp_path), read_metrics(tmp_path)
    assert set(board.Tags()["scalars"]) == set(lines[-1]) - {"step", "version"}
    for tag in board.Tags()["scalars"]:
        points = board.Scalars(tag)
        assert [p.step for p in points] == [line["step"] for line in lines if tag in line]
        assert [p.value for p in points] == pytest.approx(list(map(float, column(tmp_path, tag))))
    assert abs(points[-1].wall_time - (tmp_path / "metrics.jsonl").stat().st_mtime) < 60


def test_a_task_that_is_off_gets_no_chart(tmp_path, corpus):
    succeed(*train_command(corpus, tmp_path, "--no-next-sentence"))
    tags = accumulated(tmp_path).Tags()["scalars"]
    assert "mlm_loss" in tags and "nsp_loss" not in tags


def test_a_resumed_run_replaces_the_points_after_its_checkpoint(tmp_path, corpus):
    command = train_command(corpus, tmp_path, "--steps", 9, "--checkpoint-every", 3, "--resume")
    succeed(*command, "--stop-after", 6)
    shutil.rmtree(max(tmp_path.glob("checkpoint-*")))
    # As if the first machine's clock had been ahead, and the run killed within a write.
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.write_bytes(first.read_bytes()[:-3])
    first.rename(first.with_name("events.out.tfevents.9000000000.gradsum"))
    succeed(*command, "--stop-after", 2, "--learning-rate", 0.01)
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5]
    assert served_losses(tmp_path) == logged_losses(tmp_path)


def test_a_run_that_overwrites_another_replaces_all_its_points(tmp_path, corpus):
    succeed(*train_command(corpus, tmp_path))
    succeed(*train_command(corpus, tmp_path, "--steps", 2, "--seed", 1, "--overwrite"))
    assert served_losses(tmp_path) == logged_losses(tmp_path)
