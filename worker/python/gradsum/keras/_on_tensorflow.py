"""What gradsum.keras needs of its back end, for TensorFlow."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import gradsum.tensorflow
from gradsum import _membership
from gradsum.tensorflow import _graph, _operations
from gradsum.tensorflow._averaging import weights
from gradsum.tensorflow._averaging.averager import Averager as Averager
from gradsum.tensorflow._graph import unconverted as unconverted

plugin = gradsum.tensorflow
allow_different_weights = weights.allow_different_weights
watch, is_wrapped = weights.watch, weights.is_wrapped


def _run(fetches: Any) -> Any:
    """After disable_eager_execution(), Keras 2 keeps a session."""
    if tf.executing_eagerly():
        return fetches
    return importlib.import_module("tf_keras.src.backend").get_session().run(fetches)


def evaluate(collective: Callable[[tf.Tensor], tf.Tensor], value: Any) -> Any:
    with _graph.eager_mode():
        return collective(tf.convert_to_tensor(value)).numpy()


def exchange(purpose: str, value: object) -> Sequence[Any]:
    return _graph.finish(_operations.exchange(_membership.current_group(), None, purpose, value))


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    _run(plugin.broadcast_variables(variables, root_rank))


def compare(variables: Sequence[Any]) -> None:
    _run(weights.compare(_membership.current_group, variables, "a model", only_unwrapped=True))


def scale(variables: Sequence[Any], factor: float) -> None:
    if tf.executing_eagerly():
        for variable in variables:
            variable.assign(variable * factor)
    else:  # new nodes for every batch would make the graph grow
        session = importlib.import_module("tf_keras").backend
        values = session.batch_get_value(variables)
        session.batch_set_value([(v, x * factor) for v, x in zip(variables, values, strict=True)])


def broadcast_global_variables(root: int) -> None:
    _run(plugin.broadcast_global_variables(root))
