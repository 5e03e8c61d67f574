"""Gives every rank the root's variables or objects."""

import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy
import tensorflow as tf

from gradsum import _agreement, _membership
from gradsum._process_sets import ProcessSet, global_process_set, group_of, position_of
from gradsum.tensorflow import _graph, _operations, _transfer, collectives
from gradsum.tensorflow._averaging import weights
from gradsum.tensorflow._graph import unconverted

T = TypeVar("T")


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet | str = global_process_set,
    inplace: bool = False,
    *,
    scope: str = "",
) -> tf.Operation | None:
    """Ranks list them in the same order. In a session's graph, run the operation that it returns.
    BytePS's third argument is the scope, which has no effect."""
    among = global_process_set if isinstance(process_set, str) else process_set
    variables = list(variables)
    values = [tf.convert_to_tensor(variable) for variable in variables]
    for value in values:
        _transfer.check_supported(value.dtype)

    def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
        root = position_of(root_rank, among)
        for variable in variables if among is global_process_set else ():
            weights.notes_on(variable).has_met_slices = False
        pending = _operations.broadcast(group_of(among), name, inputs, root)
        return pending._replace(outputs=lambda: [*pending.outputs(), True])

    # A rank without variables takes part too, to find out whether the others have some.
    *results, done = _graph.perform(start, values, [v.dtype for v in values] + [tf.bool], None)
    assignments = [done]
    for variable, value, result in zip(variables, values, results, strict=True):
        result.set_shape(value.shape)
        assignments.append(variable.assign(result))
    return None if _graph.is_ordered() else tf.group(assignments)


@unconverted
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """As broadcast_variables(), but it returns their new values."""
    variables = list(variables)
    done = broadcast_variables(variables, root_rank, process_set)
    with tf.control_dependencies([] if done is None else [done]):
        return [v.read_value() if hasattr(v, "read_value") else tf.identity(v) for v in variables]


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """For a session's graph."""
    if _graph.is_ordered():
        raise RuntimeError(
            "there are no global variables in eager mode; give the model's and the optimizer's to "
            "broadcast_variables()"
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts once the session has initialized or restored its variables.

    It also ends the job if the weights drift apart because nothing averages their gradients.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank)
            self._trained = tf.compat.v1.trainable_variables()
            self._global_step = tf.compat.v1.train.get_global_step()
            self._comparison = weights.compare(
                _membership.current_group, self._trained, "a session", only_unwrapped=True
            )

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        session.run(self.bcast_op)
        weights.watch(self._trained)
        self._schedule = _agreement.Schedule()
        self._step = None if self._global_step is None else session.run(self._global_step)

    def after_run(self, run_context: Any, run_values: object) -> None:
        """Only runs that advance the global step count, since one rank may have others."""
        if self._step is None or all(map(weights.is_wrapped, self._trained)):
            return
        earlier, self._step = self._step, run_context.session.run(self._global_step)
        size = sum(map(weights.bytes_of, self._trained))
        if self._step != earlier and self._schedule.count_step(_membership.current_group(), size):
            run_context.session.run(self._comparison)


def _gather_pickles(data: bytes, name: str | None, among: ProcessSet) -> list[Any]:
    """Unpickles those that are not empty."""
    with _graph.eager_mode(), tf.device("CPU:0"):
        own = [numpy.frombuffer(data, numpy.uint8), numpy.array([len(data)], numpy.int64)]
        joined, lengths = collectives.grouped_allgather(own, name, process_set=among)
        parts = numpy.split(joined.numpy(), lengths.numpy().cumsum())
    return [pickle.loads(part) for part in parts if len(part)]


def _pickle(obj: object) -> bytes:
    import cloudpickle  # only these calls need it

    return bytes(cloudpickle.dumps(obj))


@unconverted
def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the root's object, which travels pickled. It runs at once, and needs no session."""
    position_of(root_rank, process_set)
    is_root = _membership.rank() == root_rank
    found: list[T] = _gather_pickles(_pickle(obj) if is_root else b"", name, process_set)
    if len(found) != 1:
        raise ValueError("ranks gave broadcast_object() different roots")
    return obj if is_root else found[0]


def broadcast_object_fn(
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[T], T]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@unconverted
def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Returns every rank's object, as broadcast_object() does the root's."""
    return _gather_pickles(_pickle(obj), name, process_set)
