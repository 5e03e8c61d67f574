"""What a graph says about its gradients: when each is ready, and whether it is a mean already."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_MARK = "_gradsum_averaged"
_READS = ("ReadVariableOp", "VariableV2")


def depths(tensors: Sequence[tf.Tensor]) -> list[int]:
    """The longest chain of nodes that leads to each."""
    known: dict[tf.Operation, int] = {}
    for node in tf.compat.v1.get_default_graph().get_operations():
        known[node] = 1 + max((known.get(each.op, 0) for each in node.inputs), default=0)
    return [known.get(each.op, 0) if tf.is_symbolic_tensor(each) else 0 for each in tensors]


def _values(gradients: Sequence[Any]) -> list[Any]:
    present = (each for each in gradients if each is not None)
    return [each.values if isinstance(each, tf.IndexedSlices) else each for each in present]


def mark_averaged(gradients: Sequence[Any]) -> None:
    for tensor in _values(gradients):
        setattr(tensor, _MARK, True)


def are_averaged(gradients: Sequence[Any]) -> bool:
    """Whether they follow from averaged gradients, constants and scalar variables alone, as after
    clipping or unscaling. Eager tensors have no history, so they must be the means themselves."""
    unseen, seen, has_mean = _values(gradients), set(), False
    while unseen:
        tensor = unseen.pop()
        if getattr(tensor, _MARK, False):
            has_mean = True
        elif not tf.is_symbolic_tensor(tensor):
            return False
        elif (node := tensor.op) not in seen:
            seen.add(node)
            if (sources := _sources(node)) is None:
                return False
            unseen += sources
    return has_mean


def _sources(node: tf.Operation) -> list[tf.Tensor] | None:
    """None for a node whose value may be this rank's own."""
    if node.type in _READS:
        return [] if node.outputs[0].shape.rank == 0 else None
    if node.type.startswith("Placeholder"):
        captures = getattr(node.graph, "captures", ())
        return [outer for outer, inner in captures if inner is node.outputs[0]] or None
    return None if node.op_def.is_stateful else list(node.inputs)
