"""Jobs that must fail on every rank."""

import os
import signal
import sys
import threading
import time
from unittest import mock

import data
import fitting
import pytest
import tensorflow as tf
import training

import gradsum.tensorflow as hvd
from gradsum import _interrupts, _membership
from gradsum.keras import callbacks


def train(mode, batches):
    if mode == "session":
        training.train_in_session(batches, hvd.DistributedOptimizer, clips=True)
    elif mode == "fit":
        model = fitting.model_from(0)
        model.compile(hvd.DistributedOptimizer(fitting.sgd()), "mse")
        steps = tf.data.Dataset.from_tensors(data.own_batches()[0]).repeat(100)
        more = iter(batches)
        each_step = fitting.keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: next(more)
        )
        model.fit(steps, callbacks=[each_step], verbose=0, shuffle=False)
    else:
        training.train_with_tape(batches, hvd.DistributedGradientTape, mode)


def lose_a_rank(mode):
    def batches():
        yield data.own_batches()[0]
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        yield from data.own_batches()

    train(mode, batches())


def press_ctrl_c(mode):
    """Rank 0 is interrupted while it waits for the others, who only watch the job."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while hvd.rank():
        _membership.current_group().job.check()
        time.sleep(0.05)
    interruptibly, pressed = _interrupts.interruptibly, threading.Event()

    def press_then(wait):
        def slice_of_wait(seconds=None):
            if not pressed.is_set():
                pressed.set()
                os.kill(os.getpid(), signal.SIGINT)
            return wait() if seconds is None else wait(seconds)

        return interruptibly(slice_of_wait)

    with (
        mock.patch.object(_interrupts, "interruptibly", press_then),
        pytest.raises(KeyboardInterrupt),
    ):
        train(mode, data.own_batches())
    sys.exit(130)


def end_early():
    train("function", data.own_batches()[: 2 if hvd.rank() == 1 else None])


def forget_the_broadcast():
    training.train_with_tape(
        data.own_batches(), hvd.DistributedGradientTape, "function", hvd.rank()
    )


def forget_the_wrapper(where):
    own = data.own_batches()
    if where == "session":
        hook = hvd.BroadcastGlobalVariablesHook(0)
        training.train_in_session(own, lambda each: each, clips=False, hooks=lambda: [hook])
    elif where == "fit":
        fitting.without_the_wrapper()
    elif where == "second compile":
        model, _ = fitting.together(hvd.DistributedOptimizer(fitting.sgd()), own)
        model.compile(fitting.keras.optimizers.SGD(1e-5), "mse")
        fitting.fit(model, own, [callbacks.BroadcastGlobalVariablesCallback(0)])
    else:
        model = TwoOptimizers(fitting.model_from(0).layers)
        model.compile(None)
        fitting.fit(model, own, [callbacks.BroadcastGlobalVariablesCallback(0)])


class TwoOptimizers(fitting.keras.Sequential):
    """That of the bias is not wrapped."""

    def __init__(self, layers):
        super().__init__(layers)
        self.parts = {
            (0, 2): hvd.DistributedOptimizer(fitting.sgd()),
            (2, 3): fitting.sgd(),
        }.items()

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(batch[0]) - batch[1]))
        pairs = list(zip(tape.gradient(loss, self.weights), self.weights, strict=True))
        for part, optimizer in self.parts:
            optimizer.apply_gradients(pairs[slice(*part)])
        return {"loss": loss}


def have_more_steps():
    fitting.together(hvd.DistributedOptimizer(fitting.sgd()), data.own_batches()[hvd.rank() :])


def differ(what):
    is_odd = hvd.rank() == 1
    used = tf.Variable(tf.zeros([2 + (is_odd and what == "shape")]), name="used")
    other = tf.Variable(0.0, name="other")
    options = {"op": hvd.Sum} if is_odd and what == "op" else {}

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(used) + (0 if is_odd and what == "none" else other)
        sources = [used] if is_odd and what == "frozen" else [used, other]
        return hvd.DistributedGradientTape(tape, **options).gradient(loss, sources)

    step()
    step()
