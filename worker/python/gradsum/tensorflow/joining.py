"""Horovod's join(), for ranks that have different amounts of data."""

import tensorflow as tf

from gradsum import _membership
from gradsum._group import Group
from gradsum._negotiation import Offer
from gradsum.tensorflow import _graph, _negotiation, _operations
from gradsum.tensorflow._averaging import round


def _start(_: str | None) -> _graph.Pending:
    group = _membership.current_group()

    def stand_in(among: Group, offer: Offer) -> None:
        with _graph.eager_mode():
            if offer.kind == round.KIND:
                round.stand_in(group, among)
            else:
                _operations.stand_in(among, offer)

    operation = _negotiation.negotiator_of(group).join(stand_in)
    return _graph.Pending(operation, lambda: [tf.constant(operation.result)])


@_graph.unconverted
def join() -> tf.Tensor:
    """Contributes nothing to the other ranks' allreduces and gradients until all have called it.
    Returns the rank that was last, which alone is sure to have the latest weights."""
    return tf.reshape(_graph.perform(_start, [], [tf.int32], None)[0], [])
