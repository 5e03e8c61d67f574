"""Training loops in plain TensorFlow, each against one process on the joint batch."""

import tempfile
import threading
from unittest import mock

import data
import numpy
import pytest
import tensorflow as tf

import gradsum.tensorflow as hvd
from gradsum.tensorflow import _transfer

v1 = tf.compat.v1


def variables_from(seed):
    named = zip(("embedding", "kernel", "bias"), data.weights(seed), strict=True)
    return [v1.Variable(each, name=name) for name, each in named] + [
        tf.Variable(1.0, name="unused")
    ]


def loss_of(variables, x, y):
    embedding, kernel, bias, _ = variables
    hidden = tf.tanh(tf.reduce_mean(tf.gather(embedding, x), 1))
    return tf.reduce_mean(tf.square(hidden @ kernel + bias - y))


def train_with_tape(batches, wrap, mode, seed=0, after_first=lambda _: None):
    variables, optimizer = variables_from(seed), v1.train.MomentumOptimizer(0.2, 0.9)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(variables, x, y)
        gradients = wrap(tape).gradient(loss, variables)
        assert gradients[3] is None
        clipped, _ = tf.clip_by_global_norm(gradients, 1.0)
        optimizer.apply_gradients(zip(clipped, variables, strict=True))

    step = tf.function(step) if mode == "function" else step
    after_first(variables)
    for x, y in batches:
        step(x, y)
    return [each.numpy() for each in variables[:3]]


def broadcast(variables):
    hvd.broadcast_variables(variables, 0)


def check_tape(mode):
    wanted = train_with_tape(data.joint_batches(), lambda tape: tape, mode)
    own = data.own_batches()
    found = train_with_tape(own, hvd.DistributedGradientTape, mode, hvd.rank(), broadcast)
    data.assert_trained_alike(found, wanted)


def train_in_session(batches, wrap, *, clips, seed=0, hooks=list):
    with tf.Graph().as_default():
        variables, step = variables_from(seed), v1.train.get_or_create_global_step()
        x, y = v1.placeholder(tf.int32, [None, 3]), v1.placeholder(tf.float32, [None, 1])
        optimizer, loss = wrap(v1.train.MomentumOptimizer(0.2, 0.9)), loss_of(variables, x, y)
        if clips:
            gradients = [each for each, _ in optimizer.compute_gradients(loss, variables)]
            gradients, _ = tf.clip_by_global_norm(list(map(dense, gradients)), 1.0)
        else:
            gradients = tf.gradients(loss, variables)
        train = optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
        with v1.train.MonitoredSession(hooks=hooks()) as session:
            for batch in batches:
                session.run(train, dict(zip((x, y), batch, strict=True)))
            assert session.run(step) == len(batches)
            return session.run(variables[:3])


def dense(gradient):
    return None if gradient is None else tf.convert_to_tensor(gradient)


def check_session(clips, passes=1):
    """What is clipped after compute_gradients() must not travel again."""
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    wanted = train_in_session(data.joint_batches(passes), lambda each: each, clips=clips)
    with mock.patch.object(_transfer, "allreduce", wraps=_transfer.allreduce) as sent:
        found = train_in_session(
            data.own_batches(passes),
            lambda each: hvd.DistributedOptimizer(each, sparse_as_dense=clips, **options),
            clips=clips,
            seed=hvd.rank(),
            hooks=lambda: [hvd.BroadcastGlobalVariablesHook(0)],
        )
    data.assert_trained_alike(found, wanted)
    assert sent.call_count == (3 if clips else 2) * data.STEPS


def check_first_use_in_a_later_trace():
    step = tf.function(lambda sums: hvd.allreduce(1, op=hvd.Sum) if sums else 1)
    assert [step(False), step(True)] == [1, 3]


def every_mode():
    check_first_use_in_a_later_trace()
    check_tape("eager")
    check_tape("function")
    check_session(clips=True)
    check_session(clips=False)
    check_session(clips=True, passes=2)


def with_the_behaviour_of_version_1():
    v1.disable_v2_behavior()
    check_session(clips=False)
    check_session(clips=True, passes=2)


def gradient_of(variable, factor, **options):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(variable * factor)
    return hvd.DistributedGradientTape(tape, **options).gradient(loss, variable).numpy()


class Halving:
    def compress(self, tensor):
        return tf.cast(tensor, tf.float16), tensor.dtype

    def decompress(self, tensor, dtype):
        return tf.cast(tensor, dtype)


def check_wire_formats():
    factors = numpy.random.default_rng(0).uniform(1, 2, (hvd.size(), 4096)).astype("float32")
    formats = hvd.Compression
    errors = {formats.none: 3e-7, formats.fp16: 2e-3, formats.bf16: 2e-2, formats.int8: 4e-2}
    for compression, most in (errors | {Halving(): 2e-3}).items():
        mean = gradient_of(tf.Variable(factors[0]), factors[hvd.rank()], compression=compression)
        error = abs(mean - factors.mean(0)).max()
        assert error < most and (most < 1e-6 or error > most / 20), (compression, error)


def check_gradients_that_ranks_lack():
    """Each of three ranks has another form of each gradient."""
    mixed, rare, unused = variables = [tf.Variable(tf.zeros([3, 2])) for _ in range(3)]
    with tf.GradientTape() as tape:
        terms = [mixed * 3, tf.gather(mixed, [1]) * 6, tf.gather(rare, [2, 2]) * 3]
        loss = tf.reduce_sum(terms[hvd.rank()])
    means = hvd.DistributedGradientTape(tape).gradient(loss, dict(enumerate(variables)))
    assert means[0].numpy().tolist() == [[1, 1], [3, 3], [1, 1]] and means[2] is None
    assert means[1].indices.numpy().tolist() == [2, 2]
    assert dense(means[1]).numpy().tolist() == [[0, 0], [0, 0], [2, 2]]


def check_sums_and_sets():
    rank, variable = hvd.rank(), tf.Variable(0.0)
    outer = hvd.add_process_set([0, 2])
    assert gradient_of(variable, rank + 1.0, process_set=outer) == 2
    assert gradient_of(variable, rank + 1.0, process_set=outer, op=hvd.Sum) == [4, 2, 4][rank]

    # A tape's sum is not summed again by an optimizer, even once it has been changed.
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), op=hvd.Sum)
    total = gradient_of(variable, rank + 1.0, op=hvd.Sum)
    optimizer.apply_gradients([(tf.constant(total) / 2, variable)])
    assert variable.numpy() == -3


def check_local_variables():
    shared, own = tf.Variable(0.0), tf.Variable(tf.fill([hvd.rank() + 1], float(hvd.rank())))
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = (shared + tf.reduce_sum(own)) * 3 * hvd.rank()
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(own)
        means = tape.gradient(loss, [shared, own])
        assert means[0] == 3 and means[1].numpy().tolist() == [hvd.rank()] * (hvd.rank() + 1)


def check_uneven_rounding():
    """TensorFlow's threads may add slices in another order on each rank."""
    table = tf.Variable(tf.ones([2000, 2]))
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, [1, 1]))
        table.scatter_sub(hvd.DistributedGradientTape(tape).gradient(loss, table))
        table.assign(table * (1 + 1e-6 * hvd.rank()))
    numpy.testing.assert_allclose(table[:2, 0], [1, -3], rtol=1e-4)


def check_checkpoint():
    """The optimizer's state is restored before it has been made."""

    def step(root):
        root.optimizer.apply_gradients([(root.weight**2, root.weight)])

    first, second = (
        tf.train.Checkpoint(weight=tf.Variable(1.0), optimizer=hvd.DistributedOptimizer(optimizer))
        for optimizer in (v1.train.AdamOptimizer(0.3), v1.train.AdamOptimizer(0.3))
    )
    with tempfile.TemporaryDirectory() as folder:
        step(first)
        second.restore(first.save(f"{folder}/state"))
        step(first)
        step(second)
    assert first.weight == second.weight


def check_overlap():
    """The backward pass waits, between two layers, until the later one's gradient has left."""
    first, last = (tf.Variable(tf.ones([1 << 20]), name=name) for name in ("first", "last"))
    has_left, sent = threading.Event(), {}

    def note(group, tensor, op, name, priority, wire):
        sent[name.split()[0]] = priority
        started = allreduce(group, tensor, op, name, priority, wire)
        has_left.set()
        return started

    @tf.custom_gradient
    def gate(x):
        def wait(gradient):
            assert has_left.wait(60)
            return gradient

        def backward(gradient):
            return tf.reshape(tf.numpy_function(wait, [gradient], x.dtype, stateful=False), x.shape)

        return x, backward

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(gate(tf.sin(first * x)) * last))
        return hvd.DistributedGradientTape(tape).gradient(loss, [last, first])

    allreduce = _transfer.allreduce
    with mock.patch.object(_transfer, "allreduce", note):
        gradients(tf.constant(1.0))
    assert list(sent) == ["last", "first"] and sent["first"] > sent["last"]


def check_no_copies():
    """The library reads the caller's memory, and writes that of the function's result."""
    given, seen = tf.range(1000.0), []

    class Noted(_transfer.Memory):
        def __init__(self, tensor):
            super().__init__(tensor)
            seen.append(self.pointer)

    with mock.patch.object(_transfer, "Memory", Noted):
        result = tf.function(hvd.allreduce)(given)
    assert seen == [_transfer.Memory(each).pointer for each in (given, result)]


def check_xla():
    variable = tf.Variable(2.0)

    def gradient(wrap):
        with tf.GradientTape() as tape:
            loss = variable * float(hvd.rank())
        return wrap(tape).gradient(loss, variable)

    with pytest.raises(ValueError, match="Give jit_compile=False"):
        tf.function(gradient, jit_compile=True)(hvd.DistributedGradientTape)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    compiled = tf.function(lambda: gradient(lambda tape: tape), jit_compile=True)

    @tf.function
    def step():
        optimizer.apply_gradients([(compiled(), variable)])

    step()
    assert variable.numpy() == 1


def check_join():
    embedding, scale = variables = tf.Variable(tf.zeros([2, 1])), tf.Variable(0.0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = 3 * (tf.reduce_sum(tf.gather(embedding, [1])) + scale)
        rows, mean = hvd.DistributedGradientTape(tape).gradient(loss, variables)
        return dense(rows)[1, 0], mean, hvd.allreduce(float(hvd.rank()), op=hvd.Min)

    for i in range(hvd.rank() + 1):
        assert [each.numpy() for each in step()] == [3 - i, 3 - i, i]
    assert hvd.join() == 2


def options():
    tf.config.threading.set_inter_op_parallelism_threads(2)
    check_wire_formats()
    check_gradients_that_ranks_lack()
    check_sums_and_sets()
    check_local_variables()
    check_uneven_rounding()
    check_checkpoint()
    check_overlap()
    check_no_copies()
    check_xla()
    check_join()
