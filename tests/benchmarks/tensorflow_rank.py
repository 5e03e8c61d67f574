"""tensorflow_rank.py ring|gradsum|cost ITERATIONS: one rank of tensorflow_links.py's jobs.

A step lasts from a barrier until the slowest rank has finished. Rank 0 prints the median.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy
import tensorflow as tf

import gradsum.tensorflow as hvd

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))

from bert_keras import bert

WARM_UPS, VOCABULARY = 2, 30522

Step = Callable[[], object]


def make_step(model: keras.Model, optimizer: Any, batch: int, seed: int) -> Step:
    shape = batch, model.inputs[0].shape[1]
    tokens = tf.constant(numpy.random.default_rng(seed).integers(VOCABULARY, size=shape), tf.int32)
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
    optimizer.build(model.trainable_variables)

    def step() -> None:
        with tf.GradientTape() as tape:
            words, pairs = model({"tokens": tokens, "segments": tokens % 2}, training=True)
            losses = entropy(tokens, words), entropy(tokens[:, 0] % 2, pairs)
            loss = sum(map(tf.reduce_mean, losses))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(list(map(tf.convert_to_tensor, gradients)), model.trainable_variables)

    return step


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def time_steps(model: keras.Model, step: Step, gather: Callable[[float], Any], count: int) -> None:
    """`gather` returns every rank's number."""

    def checksum() -> float:
        return sum(float(each.numpy().sum(dtype="float64")) for each in model.trainable_variables)

    times, sums = [], [checksum()]
    for _ in range(WARM_UPS + count):
        gather(0)
        times.append(float(max(gather(seconds_of(step)))))
        sums.append(checksum())
        if len(set(gather(sums[-1]))) != 1 or sums[-1] == sums[-2]:
            sys.exit("the ranks' weights differ, or did not change")
    print(json.dumps({"median_s": statistics.median(times[WARM_UPS:])}))


def mini() -> keras.Model:
    return bert(VOCABULARY, length=32, width=256, depth=4)


def ring(iterations: int) -> None:
    kinds = tf.distribute.experimental
    options = kinds.CommunicationOptions(implementation=kinds.CommunicationImplementation.RING)
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    with strategy.scope():
        model = mini()
        step = make_step(model, keras.optimizers.AdamW(1e-4), 1, strategy.cluster_resolver.task_id)
    collect = tf.function(lambda own: strategy.gather(strategy.run(tf.identity, (own,)), axis=0))

    def gather(number: float) -> Any:
        return collect(tf.constant([number], tf.float64)).numpy()

    time_steps(model, tf.function(lambda: strategy.run(step)), gather, iterations)


def gradsum(iterations: int) -> None:
    hvd.init()
    model = mini()
    step = make_step(model, hvd.DistributedOptimizer(keras.optimizers.AdamW(1e-4)), 1, hvd.rank())
    hvd.broadcast_variables(model.weights, 0)
    time_steps(model, tf.function(step), hvd.allgather_object, iterations)


class Idle(tf.compat.v1.train.Optimizer):
    def apply_gradients(self, *arguments: object) -> None:
        """Leaves a step nothing but gradsum's nodes."""


def cost(iterations: int) -> None:
    """The two kinds of step take turns, so that a change in the machine's speed affects both."""
    hvd.init()
    model = bert(VOCABULARY, length=128, width=768, depth=12)
    optimizers = (
        keras.optimizers.AdamW(1e-4),
        hvd.DistributedOptimizer(keras.optimizers.AdamW(1e-4)),
    )
    steps = [tf.function(make_step(model, each, 2, 0)) for each in optimizers]
    pairs = []
    for i in range(WARM_UPS + iterations):
        times = {which: seconds_of(steps[which]) for which in ((0, 1) if i % 2 else (1, 0))}
        pairs.append((times[0], times[1]))
    plain, wrapped = zip(*pairs[WARM_UPS:], strict=True)

    idle, variables = hvd.DistributedOptimizer(Idle(False, "idle")), model.trainable_variables
    apply = tf.function(lambda given: idle.apply_gradients(zip(given, variables, strict=True)))
    gradients = [tf.ones(each.shape) for each in variables]
    alone = [seconds_of(lambda: apply(gradients)) for _ in range(WARM_UPS + iterations)]
    results = {
        "plain_s": statistics.median(plain),
        "wrapped_s": statistics.median(wrapped),
        "cost": statistics.median(b / a - 1 for a, b in zip(plain, wrapped, strict=True)),
        "nodes_s": statistics.median(alone[WARM_UPS:]),
    }
    print(json.dumps(results))


if __name__ == "__main__":
    {"ring": ring, "gradsum": gradsum, "cost": cost}[sys.argv[1]](int(sys.argv[2]))
