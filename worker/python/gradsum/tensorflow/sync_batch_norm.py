"""Batch normalization over all ranks' batches."""

from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context

from gradsum._reductions import Sum
from gradsum.tensorflow import collectives
from gradsum.tensorflow._graph import unconverted

_BatchNormalization: Any = tf.keras.layers.BatchNormalization
_IS_KERAS_2 = hasattr(_BatchNormalization, "_USE_V2_BEHAVIOR")


def _moments(inputs: tf.Tensor, axes: list[int], mask: tf.Tensor | None) -> list[tf.Tensor]:
    """They keep the reduced dimensions. The variance takes a second pass, for its precision."""
    weights = tf.ones_like(inputs)
    if mask is not None:
        ones = [1] * (inputs.shape.rank - mask.shape.rank)
        weights *= tf.reshape(tf.cast(mask, inputs.dtype), tf.concat([tf.shape(mask), ones], 0))

    def totals(*terms: tf.Tensor) -> list[tf.Tensor]:
        own = [tf.reduce_sum(each, axes, keepdims=True) for each in terms]
        if in_save_context():  # a SavedModel's graphs run outside the job
            return own
        return collectives.grouped_allreduce(own, op=Sum)

    count, total = totals(weights, weights * inputs)
    mean = tf.math.divide_no_nan(total, count)
    [squares] = totals(weights * tf.square(inputs - tf.stop_gradient(mean)))
    return [mean, tf.math.divide_no_nan(squares, count)]


@tf.keras.utils.register_keras_serializable("gradsum")
class SyncBatchNormalization(_BatchNormalization):
    """The ranks' batches may differ in size."""

    def __init__(self, fused: bool = False, **options: Any) -> None:
        if fused:
            raise ValueError("SyncBatchNormalization needs fused=False")
        super().__init__(**options, **({"fused": False} if _IS_KERAS_2 else {}))
        self.supports_jit = False

    if _IS_KERAS_2:

        @unconverted
        def _moments(self, inputs: Any, axes: Any, keep_dims: bool, mask: Any = None) -> Any:
            moments = _moments(inputs, axes, mask)
            return moments if keep_dims else [tf.squeeze(each, axes) for each in moments]
    else:

        @unconverted
        def _moments(self, inputs: Any, mask: Any) -> Any:  # type: ignore[misc]
            axes = list(self._reduction_axes)
            return [tf.squeeze(each, axes) for each in _moments(inputs, axes, mask)]
