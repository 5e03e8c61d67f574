"""Joining a job, and questions about it as nodes, which answer when their graph runs."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsum import _interrupts, _membership, _process_sets
from gradsum._process_sets import ProcessSet, global_process_set
from gradsum.tensorflow import _graph
from gradsum.tensorflow._graph import unconverted


def init(
    comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None, *, lazy: bool = True
) -> None:
    """Joins the job that BytePS's variables describe, or else that of srun, mpirun or another
    launcher. With neither, the job is this process alone. `comm` may only name all ranks."""
    _interrupts.listen()
    _process_sets.init_with(_membership.init, comm, process_sets)


def _node(answer: Callable[[], Any]) -> tf.Tensor:
    _graph.check_not_compiled()
    return tf.reshape(_graph.call(lambda: [int(answer())], [], [tf.int32])[0], [])


def _process_set(process_set_id: int) -> ProcessSet:
    for each in global_process_set, *_process_sets.added_sets():
        if each.process_set_id == process_set_id:
            return each
    raise ValueError(f"there is no process set with the id {process_set_id}")


@unconverted
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    return _node(lambda: _process_set(process_set_id).size())


@unconverted
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    return _node(lambda: _process_set(process_set_id).included())


@unconverted
def rank_op(name: str | None = None) -> tf.Tensor:
    return _node(_membership.rank)


@unconverted
def local_size_op(name: str | None = None) -> tf.Tensor:
    return _node(_membership.local_size)


@unconverted
def local_rank_op(name: str | None = None) -> tf.Tensor:
    return _node(_membership.local_rank)
