"""fit() against one process on the joint batch, for whichever Keras gradsum.keras has found."""

import gc
import tempfile
from unittest import mock

import data
import numpy
import pytest

import gradsum.keras as hvd
from gradsum.keras._version import keras

IS_KERAS_3 = keras.__name__ == "keras"


def model_from(seed):
    layers = keras.layers
    stack = [layers.Embedding(data.WORDS, data.WIDTH), layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, layers.Dense(1)])
    model.set_weights(data.weights(seed))
    return model


def fit(model, batches, callbacks=(), epochs=1):
    x, y = (numpy.concatenate(each) for each in zip(*batches, strict=True))
    options = {"batch_size": len(batches[0][0]), "shuffle": False, "verbose": 0}
    return model.fit(x, y, epochs=epochs, callbacks=list(callbacks), **options).history


def sgd(**options):
    return keras.optimizers.SGD(0.1, momentum=0.9, **options)


def alone(optimizer, batches):
    model = model_from(0)
    model.compile(optimizer, "mse")
    return model, fit(model, batches)


def together(optimizer, batches, callbacks=(), **options):
    model = model_from(hvd.rank())
    model.compile(optimizer, "mse", **options)
    ours = hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()
    return model, fit(model, batches, [*ours, *callbacks])


def check_fit(make=lambda: keras.optimizers.Adam(0.05, global_clipnorm=1.0), **options):
    wanted, losses = alone(make(), data.joint_batches())
    found, means = together(hvd.DistributedOptimizer(make()), data.own_batches(), **options)
    data.assert_trained_alike(found.get_weights(), wanted.get_weights())
    data.assert_close(means["loss"], losses["loss"])
    return found, wanted


def check_resuming(found, wanted):
    with tempfile.TemporaryDirectory() as folder:
        found.save(path := f"{folder}/model.keras")
        assert type(keras.models.load_model(path).optimizer) is type(wanted.optimizer)
        found = hvd.load_model(path)
    fit(found, data.own_batches())
    fit(wanted, data.joint_batches())
    data.assert_trained_alike(found.get_weights(), wanted.get_weights())


def check_accumulation():
    wanted, _ = alone(sgd(), data.joint_batches(2))
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    found, _ = together(hvd.DistributedOptimizer(sgd(), **options), data.own_batches(2))
    data.assert_trained_alike(found.get_weights(), wanted.get_weights())


def check_loss_scaling(scaler_is_outside=True):
    """One rank's second batch overflows, and every rank skips that step."""
    scaler = keras.mixed_precision.LossScaleOptimizer
    joint, own = data.joint_batches(), data.own_batches()
    joint[1][1][0] = 1e36
    if hvd.rank() == 0:
        own[1][1][0] = 1e36
    wanted, _ = alone(scaler(sgd()), joint)
    wrap = hvd.DistributedOptimizer
    found, _ = together(scaler(wrap(sgd())) if scaler_is_outside else wrap(scaler(sgd())), own)
    data.assert_trained_alike(found.get_weights(), wanted.get_weights())
    scale = found.optimizer.dynamic_scale if IS_KERAS_3 else found.optimizer.loss_scale
    assert scale.numpy() == 2**14


def basics():
    check_fit()
    check_accumulation()
    check_loss_scaling()


def check_schedules():
    """With its correction, Keras's momentum is PyTorch's, in which the rate comes last."""
    rates = []

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rates.append(float(self.model.optimizer.learning_rate.numpy()))

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([numpy.zeros([1, 1])])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.3, 0.5)), lambda _, y: y)
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.3, 1),
        hvd.callbacks.LearningRateScheduleCallback(0.3, 0.1, 1, 2),
        hvd.callbacks.LearningRateScheduleCallback(lambda e: 1 / e, 2, staircase=False),
    ]
    fit(model, [(numpy.ones([1, 1]),) * 2] * 2, [*callbacks, Note()], epochs=3)
    data.assert_close(rates, [0.2, 0.3, 0.03, 0.03, 0.15, 0.12])
    change = sum(rate * (2 - 0.5**i) for i, rate in enumerate(rates))
    data.assert_close(model.get_weights(), [-change])
    assert hvd.callbacks.LearningRateWarmupCallback(7).end_epoch == 7
    with pytest.raises(TypeError, match="by their names"):
        hvd.callbacks.LearningRateScheduleCallback(0.1, 5)


def check_sync_batch_norm():
    from gradsum.tensorflow import SyncBatchNormalization

    def trained(layer, optimizer, batches):
        layers = [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones"), layer]
        (model := keras.Sequential(layers)).compile(optimizer, "mse")
        fit(model, [(x.astype("float32"), y) for x, y in batches])
        return model

    wanted = trained(keras.layers.BatchNormalization(), sgd(), data.joint_batches())
    found = trained(SyncBatchNormalization(), hvd.DistributedOptimizer(sgd()), data.own_batches())
    data.assert_close(found.get_weights(), wanted.get_weights())
    with tempfile.TemporaryDirectory() as folder:
        found.save(path := f"{folder}/model" + ".keras" * IS_KERAS_3)  # or else a SavedModel
        assert isinstance(hvd.load_model(path).layers[-1], SyncBatchNormalization)


def check_changes_of_optimizer():
    """Only some ranks collect the one that was replaced. Then an earlier one comes back."""
    wanted, found = model_from(0), model_from(0)
    plain, kept = sgd(), hvd.DistributedOptimizer(sgd())
    accumulating = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    gc.disable()
    for stage in "mean", "sum", "kept", "accumulation", "kept":
        passes = 2 if stage == "accumulation" else 1
        if stage == "kept":
            wanted.compile(plain, "mse")
            found.compile(kept, "mse")
        else:
            options = {"mean": {}, "sum": {"op": hvd.Sum}, "accumulation": accumulating}[stage]
            rate = 0.03 / (hvd.size() if stage == "sum" else 1)
            wanted.compile(keras.optimizers.SGD(0.03), "mse")
            found.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(rate), **options), "mse")
        if hvd.rank():
            gc.collect()
        fit(wanted, data.joint_batches(passes))
        fit(found, data.own_batches(passes))
    gc.enable()
    data.assert_trained_alike(found.get_weights(), wanted.get_weights())


def check_xla():
    model = model_from(0)
    model.compile(hvd.DistributedOptimizer(sgd()), "mse", jit_compile=True)
    with pytest.raises(ValueError, match="Give jit_compile=False"):
        fit(model, data.own_batches())
    if IS_KERAS_3:
        with mock.patch("tensorflow.config.list_physical_devices", lambda *_: [mock.Mock()]):
            model.compile(sgd(), "mse")
            assert model.jit_compile
            model.compile(hvd.DistributedOptimizer(sgd()), "mse")
            assert not model.jit_compile


def the_rest():
    check_resuming(*check_fit(run_eagerly=True))
    check_fit(steps_per_execution=2)
    check_loss_scaling(scaler_is_outside=False)
    check_schedules()
    check_changes_of_optimizer()
    assert hvd.allreduce(numpy.float32(hvd.rank())) == hvd.broadcast(hvd.rank(), 1) == 1
    if IS_KERAS_3:
        check_fit(lambda: sgd(gradient_accumulation_steps=2))
    else:
        check_fit(lambda: keras.optimizers.legacy.Adam(0.05, global_clipnorm=1.0))
    if keras.backend.backend() == "tensorflow":
        check_sync_batch_norm()
        check_xla()


def without_the_wrapper():
    together(sgd(), data.own_batches())


def in_a_session():
    import tensorflow as tf

    tf.compat.v1.disable_eager_execution()
    check_fit(lambda: keras.optimizers.legacy.SGD(0.1, momentum=0.9))
