"""Runs Python from eager mode, from tf.function and from a session's graph.

Ranks must match their operations, though a graph runs independent nodes in any order:

- In eager mode and in tf.function, operations run one at a time, in the order of the program.
- A session runs only what was fetched, so no order can be imposed. There an operation is matched
  by its node's name, and waits without holding one of the session's threads, which another
  operation may need.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf

from gradsum import _interrupts
from gradsum._negotiation import Waitable

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Pending(NamedTuple):
    operation: Waitable
    outputs: Callable[[], Sequence[Any]]  # for when it has ended


# Is given the name to match by, if any, and the inputs as eager tensors. It must not wait.
Start = Callable[..., Pending]

_tickets = itertools.count()
_pending: dict[int, Pending] = {}

eager_mode = tf.__internal__.eager_context.eager_mode


def unconverted(function: _Function) -> _Function:
    """For what scripts call: AutoGraph would rewrite it, and all that it calls."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def is_ordered() -> bool:
    """Whether operations with side effects run in the order of the program."""
    if tf.executing_eagerly():
        return True
    has_order = tf.compat.v1.get_default_graph().experimental_acd_manager is not None
    return has_order and tf.compat.v1.executing_eagerly_outside_functions()


def node_name(base: str) -> str:
    """One that ranks with the same graph share. Those of nested graphs may hold serial numbers."""
    graph = tf.compat.v1.get_default_graph()
    in_session = not tf.compat.v1.executing_eagerly_outside_functions()
    while graph.building_function and (in_session or graph.outer_graph.building_function):
        graph = graph.outer_graph
    return str(graph.unique_name(base))


def check_not_compiled() -> None:
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile gradsum's operations. Give jit_compile=False to compile() or to "
            "this tf.function. To keep XLA, put tf.function(jit_compile=True) on the model's "
            "call(), or on a function that returns the gradients, and apply them outside it"
        )


@functools.cache
def _turn() -> tf.Tensor:
    """A variable's handle. A tf.function may make a tf.Variable only in its first trace."""
    with tf.init_scope(), tf.device("CPU:0"):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name="gradsum_turn")
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(0, tf.int64))
        return handle


def _take_turn() -> tf.Operation:
    return tf.raw_ops.AssignAddVariableOp(resource=_turn(), value=tf.constant(1, tf.int64))


@contextlib.contextmanager
def in_turn() -> Iterator[list[tf.Tensor]]:
    """For a tf.function. The block adds its last nodes to the list. TensorFlow orders Python's
    nodes within one function, but orders calls of functions only by the variables that they write.
    """
    last: list[tf.Tensor] = []
    with tf.control_dependencies([_take_turn()]):
        yield last
    with tf.control_dependencies(last):
        _take_turn()


def call(
    function: Callable[..., Sequence[Any]], inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """A node that copies neither its inputs nor its outputs. A GPU keeps int32 in host memory, and
    one such tensor would move the whole node there."""
    return list(tf.py_function(function, [tf.stop_gradient(each) for each in inputs], dtypes))


def finish(pending: Pending) -> Sequence[Any]:
    _interrupts.interruptibly(pending.operation.wait)
    return pending.outputs()


def perform(
    start: Start, inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType], name: str | None
) -> list[tf.Tensor]:
    """Returns the operation's outputs, of which there must be at least one."""
    check_not_compiled()
    if tf.executing_eagerly():
        return list(finish(start(name, *inputs)))
    if not is_ordered():
        return _perform_in_session(start, inputs, dtypes, node_name(name or "gradsum"))
    with in_turn() as last:
        outputs = call(lambda *tensors: finish(start(name, *tensors)), inputs, dtypes)
        last.append(outputs[0])
    return outputs


def _perform_in_session(
    start: Start, inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType], name: str
) -> list[tf.Tensor]:
    def begin(*tensors: tf.Tensor) -> list[int]:
        _pending[ticket := next(_tickets)] = start(name, *tensors)
        return [ticket]

    [ticket] = call(begin, inputs, [tf.int64])
    # Of TensorFlow's kernels, only those of datasets call a function on a thread of their own.
    spec = {"output_types": [tf.int64], "output_shapes": [[]]}
    with tf.device("CPU:0"):
        tickets = tf.raw_ops.TensorDataset(components=[ticket], output_shapes=[[]])
        waits = tf.raw_ops.MapDataset(
            input_dataset=tickets,
            other_arguments=[],
            f=_waiter(),
            use_inter_op_parallelism=False,
            **spec,
        )
        [ticket] = tf.raw_ops.DatasetToSingleElement(dataset=waits, **spec)
    return call(lambda ticket: _pending.pop(int(ticket)).outputs(), [ticket], dtypes)


def _wait(ticket: tf.Tensor) -> tf.Tensor:
    pending = _pending.pop(int(ticket))
    _interrupts.interruptibly(pending.operation.wait)
    _pending[int(ticket)] = pending
    return ticket


@functools.cache
def _wait_function() -> Any:
    def wait(ticket: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.py_function(_wait, [ticket], tf.int64), [])

    with eager_mode():
        return tf.function(wait, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int64))


def _waiter() -> Any:
    function = _wait_function()
    function.add_to_graph(tf.compat.v1.get_default_graph())
    return function
