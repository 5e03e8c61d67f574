"""Pretrains a tiny BERT in the style of Google's code: a TensorFlow 1 graph, an optimizer class of
its own, and gradients that are clipped by their global norm.

gradsum run --workers 2 --servers 1 -- python examples/bert_tf1.py
"""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf
from bert_batches import LENGTH, VOCABULARY, batches

import gradsum.tensorflow as hvd

STEPS, WARMUP_STEPS, BATCH, WIDTH, DEPTH = 100, 10, 16, 64, 2


class AdamWithDecay(tf.train.Optimizer):
    """As in BERT, it has no bias correction, and decays only matrices."""

    def __init__(self, rate: tf.Tensor, decay: float) -> None:
        super().__init__(use_locking=False, name="AdamWithDecay")
        self._rate, self._decay = rate, decay

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        updates = []
        for gradient, weight in grads_and_vars:
            gradient = tf.convert_to_tensor(gradient)
            mean, square = (
                tf.get_variable(
                    f"{weight.op.name}/{kind}", weight.shape, None, tf.zeros, trainable=False
                )
                for kind in ("mean", "square")
            )
            mean = mean.assign(0.9 * mean + 0.1 * gradient)
            square = square.assign(0.999 * square + 0.001 * gradient**2)
            change = mean / (tf.sqrt(square) + 1e-6)
            if weight.shape.rank > 1:
                change += self._decay * weight
            updates.append(weight.assign_sub(self._rate * change))
        with tf.control_dependencies(updates):
            return tf.group(global_step.assign_add(1), name=name)


def matrix(name: str, rows: int, columns: int) -> tf.Variable:
    normal = tf.truncated_normal_initializer(stddev=0.02)
    return tf.get_variable(name, [rows, columns], initializer=normal)


def dense(x: tf.Tensor, width: int, name: str) -> tf.Tensor:
    bias = tf.get_variable(f"{name}/bias", [width], initializer=tf.zeros)
    return x @ matrix(f"{name}/kernel", x.shape[-1], width) + bias


def normalize(x: tf.Tensor, name: str) -> tf.Tensor:
    gain = tf.get_variable(f"{name}/gamma", [WIDTH], initializer=tf.ones)
    bias = tf.get_variable(f"{name}/beta", [WIDTH], initializer=tf.zeros)
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, bias, gain, 1e-12)


def gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (1 + tf.erf(x / 2**0.5)) / 2


def layer(x: tf.Tensor) -> tf.Tensor:
    """It has one head."""
    query, key, value = (dense(x, WIDTH, name) for name in ("query", "key", "value"))
    attention = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / WIDTH**0.5)
    x = normalize(x + dense(attention @ value, WIDTH, "attention"), "attention_norm")
    return normalize(x + dense(gelu(dense(x, 4 * WIDTH, "inner")), WIDTH, "output"), "output_norm")


def pretraining_loss(batch: dict[str, tf.Tensor]) -> tf.Tensor:
    words = matrix("words", VOCABULARY, WIDTH)
    x = tf.gather(words, batch["tokens"]) + matrix("positions", LENGTH, WIDTH)
    x = normalize(x + tf.gather(matrix("segments", 2, WIDTH), batch["segments"]), "norm")
    for i in range(DEPTH):
        with tf.variable_scope(f"layer_{i}"):
            x = layer(x)
    decoded = normalize(gelu(dense(x, WIDTH, "transform")), "transform_norm")
    logits = tf.matmul(decoded, words, transpose_b=True)
    pooled = dense(tf.tanh(dense(x[:, 0], WIDTH, "pooler")), 2, "is_random")
    entropy = tf.losses.sparse_softmax_cross_entropy
    return entropy(batch["words"], logits, batch["weights"], reduction="weighted_mean") + entropy(
        batch["is_random"], pooled
    )


def main() -> None:
    tf.disable_eager_execution()
    hvd.init()
    config = tf.ConfigProto()
    config.gpu_options.visible_device_list = str(hvd.local_rank())

    examples = batches(BATCH, seed=hvd.rank())
    batch = {name: tf.placeholder(each.dtype, each.shape) for name, each in next(examples).items()}
    loss = pretraining_loss(batch)

    global_step = tf.train.get_or_create_global_step()
    rate = 1e-3 * tf.minimum(1.0, tf.cast(global_step + 1, tf.float32) / WARMUP_STEPS)
    optimizer = hvd.DistributedOptimizer(AdamWithDecay(rate, decay=0.01), sparse_as_dense=True)
    # Unlike tf.gradients(), this returns the means, so the whole batch's gradient is clipped.
    gradients, weights = zip(*optimizer.compute_gradients(loss), strict=True)
    clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
    train = optimizer.apply_gradients(zip(clipped, weights, strict=True), global_step)
    mean_loss = hvd.allreduce(loss)

    hooks = [hvd.BroadcastGlobalVariablesHook(root_rank=0)]
    with tf.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
        for step in range(STEPS + 1):
            feed = {batch[name]: each for name, each in next(examples).items()}
            _, mean = session.run([train, mean_loss], feed)
            if step % 25 == 0 and hvd.rank() == 0:
                print(f"step {step}: loss {mean:.3f}")


if __name__ == "__main__":
    main()
