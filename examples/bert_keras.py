"""Pretrains a tiny BERT with Keras 3's fit(). It also runs with KERAS_BACKEND=torch.

gradsum run --workers 2 --servers 1 -- python examples/bert_keras.py
"""

from typing import Any

import keras
from bert_batches import LENGTH, VOCABULARY, batches
from keras import layers, ops

import gradsum.keras as hvd

EPOCHS, STEPS_PER_EPOCH, BATCH = 4, 25, 16


class Embeddings(layers.Layer):
    """The table of words also decodes the output."""

    def __init__(self, vocabulary: int, length: int, width: int) -> None:
        super().__init__()
        normal = keras.initializers.TruncatedNormal
        self.words, self.positions, self.segments = (
            self.add_weight((rows, width), normal(stddev=0.02), name=name)
            for name, rows in (("words", vocabulary), ("positions", length), ("segments", 2))
        )
        self.bias = self.add_weight((vocabulary,), "zeros", name="bias")

    def call(self, inputs: Any, segments: Any = None) -> Any:
        if segments is None:
            return ops.matmul(inputs, ops.transpose(self.words)) + self.bias
        kinds = ops.matmul(ops.one_hot(segments, 2), self.segments)
        return ops.take(self.words, inputs, axis=0) + self.positions + kinds


def bert(
    vocabulary: int = VOCABULARY, length: int = LENGTH, width: int = 64, depth: int = 2
) -> keras.Model:
    inputs = {
        name: keras.Input((length,), dtype="int32", name=name) for name in ("tokens", "segments")
    }
    embeddings = Embeddings(vocabulary, length, width)
    x = layers.LayerNormalization()(embeddings(inputs["tokens"], inputs["segments"]))
    for _ in range(depth):
        attended = layers.MultiHeadAttention(width // 64, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        inner = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.Dense(width)(inner)))
    words = embeddings(layers.LayerNormalization()(layers.Dense(width, "gelu")(x)))
    is_random = layers.Dense(2)(layers.Dense(width, "tanh")(x[:, 0]))
    return keras.Model(inputs, [words, is_random])


def main() -> None:
    hvd.init()
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if gpus := tf.config.list_physical_devices("GPU"):
            tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")
    else:
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(hvd.local_rank())

    model = bert()
    optimizer = keras.optimizers.AdamW(2e-3, weight_decay=0.01, global_clipnorm=1.0)
    model.compile(
        hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.bf16),
        [keras.losses.SparseCategoricalCrossentropy(from_logits=True) for _ in model.outputs],
    )
    examples = (
        (
            {name: batch[name] for name in ("tokens", "segments")},
            (batch["words"], batch["is_random"]),
            (batch["weights"], batch["is_random"] * 0 + 1.0),
        )
        for batch in batches(BATCH, seed=hvd.rank())
    )

    def report(epoch: int, logs: dict[str, float]) -> None:
        if hvd.rank() == 0:
            print(f"step {(epoch + 1) * STEPS_PER_EPOCH}: loss {logs['loss']:.3f}")

    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=2e-3, warmup_epochs=1),
        keras.callbacks.LambdaCallback(on_epoch_end=report),
    ]
    model.fit(
        examples,
        epochs=EPOCHS,
        steps_per_epoch=STEPS_PER_EPOCH,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )


if __name__ == "__main__":
    main()
