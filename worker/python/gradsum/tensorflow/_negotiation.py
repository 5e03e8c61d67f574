"""Negotiated operations on eager tensors."""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from gradsum import _negotiation
from gradsum._group import Group
from gradsum._negotiation import Negotiator, Offer, Start
from gradsum.tensorflow import _graph


class Negotiated(_negotiation.Negotiated):
    def _as_its_caller(self) -> AbstractContextManager[None]:
        """After disable_eager_execution(), every thread begins by building a graph."""
        mode: AbstractContextManager[None] = _graph.eager_mode()
        return mode


def negotiator_of(group: Group) -> Negotiator:
    return Negotiator.of(group, "TensorFlow's calls")


def submit(group: Group, name: str | None, offer: Offer, start: Start) -> _graph.Pending:
    """The operation's result must be the list of its outputs."""
    operation = Negotiated(group.job, offer.kind, start)
    negotiator_of(group).offer(name, offer, operation)
    return _graph.Pending(operation, lambda: operation.result)


def device_type(device: str) -> str:
    return str(tf.DeviceSpec.from_string(device).device_type or "CPU")


def describe(tensor: tf.Tensor, skip: int = 0) -> list[Any]:
    """All but the first `skip` dimensions."""
    return [tensor.dtype.name, tensor.shape.as_list()[skip:], device_type(tensor.backing_device)]


def filled(description: list[Any], value: float = 0) -> tf.Tensor:
    dtype, shape, device = description
    with tf.device(device):
        return tf.fill(tf.constant(shape, tf.int32), tf.constant(value, dtype))
