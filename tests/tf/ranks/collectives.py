"""Horovod's collectives on three ranks."""

import numpy
import pytest
import tensorflow as tf

import gradsum
import gradsum.tensorflow as hvd

v1 = tf.compat.v1


def cases(rank):
    """Pairs of a result and its right value."""
    own = tf.constant([rank + 1.0, -2.0 * rank])
    rows = tf.fill([rank, 2], rank)
    yield hvd.allreduce(own), [2, -2]
    yield hvd.push_pull(own, "scope", average=False), [6, -6]
    yield hvd.allreduce(own, op=hvd.Min, name="least"), [1, -4]
    yield hvd.allreduce(own, op=hvd.Product, prescale_factor=2, postscale_factor=0.5), [24, 0]
    yield hvd.allreduce(tf.constant([-min(rank, 1), 127], tf.int8)), [0, 127]
    yield hvd.allreduce(tf.constant(rank + 1j, tf.complex64)), 1 + 1j
    yield tf.cast(hvd.allreduce(tf.cast(own, tf.bfloat16), op=hvd.Max), tf.float32), [3, 0]
    yield hvd.allreduce(tf.zeros([0, 2])), numpy.zeros([0, 2])
    yield hvd.allgather(rows), [[1, 1], [2, 2], [2, 2]]
    yield hvd.allgather(rank == 1), [False, True, False]
    yield hvd.broadcast(own, 2), [3, -4]
    yield hvd.alltoall(tf.range(3) + 10 * rank), [rank, 10 + rank, 20 + rank]
    uneven, counts = hvd.alltoall(tf.fill([3], rank), splits=[0, 1, 2])
    yield uneven, numpy.repeat([0, 1, 2], rank)
    yield counts, [rank] * 3
    yield hvd.reducescatter(tf.range(3.0) * rank, op=hvd.Sum), [3 * rank]
    yield hvd.reducescatter(tf.range(4.0) * rank), [[0, 1], [2], [3]][rank]
    slices = hvd.allreduce(tf.IndexedSlices(tf.constant([3.0]), tf.constant([rank // 2]), [2]))
    yield tf.convert_to_tensor(slices), [2, 1]
    yield tf.stack([hvd.rank_op(), hvd.size_op()]), [rank, 3]


def slopes(rank):
    def slope(function):
        own = tf.constant([1.0, 2.0, 3.0]) * (rank + 1)
        with tf.GradientTape() as tape:
            tape.watch(own)
            loss = tf.reduce_sum(function(own)) * (rank + 1)
        return tape.gradient(loss, own)

    yield slope(hvd.allreduce), [2] * 3
    yield slope(lambda own: hvd.allreduce(own, op=hvd.Max)), [6 * (rank == 2)] * 3
    yield slope(lambda own: hvd.allreduce(own, op=hvd.Product))[0], 36 / (rank + 1)
    yield slope(lambda own: hvd.allgather(own[: rank + 1])), [2] * (rank + 1) + [0] * (2 - rank)
    yield slope(lambda own: hvd.broadcast(own, 1)), [2 * (rank == 1)] * 3
    yield slope(hvd.alltoall), [1, 2, 3]
    yield slope(lambda own: hvd.reducescatter(own, op=hvd.Sum)), [3, 6, 9]


def build(wanted):
    results, wanted[:] = zip(*cases(hvd.rank()), *slopes(hvd.rank()), strict=True)
    return results


def in_session(wanted):
    """With one thread, ranks that fetch in different orders would block each other."""
    with tf.Graph().as_default():
        results = build(wanted)
        order = 1 if hvd.rank() % 2 else -1
        config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
        with v1.Session(config=config) as session:
            return session.run(results[::order])[::order]


def check_order_of_functions():
    """Nothing else orders two calls that only read different variables."""
    variables = tf.Variable(1.0), tf.Variable(100.0)
    inner = tf.function(lambda variable, x: hvd.allreduce(variable + 0 * x, op=hvd.Sum))

    @tf.function
    def outer(quick):
        slow = tf.reduce_sum(tf.sort(tf.random.normal([100_000])))
        delays = (slow, quick) if hvd.rank() else (quick, slow)
        return inner(variables[0], delays[0]), inner(variables[1], delays[1])

    assert [each.numpy() for each in outer(tf.constant(0.0))] == [3, 300]


def everything():
    tf.config.threading.set_inter_op_parallelism_threads(4)
    for mode in (
        build,
        lambda wanted: tf.function(lambda: build(wanted), autograph=False)(),
        in_session,
    ):
        for i, (found, right) in enumerate(zip(mode(wanted := []), wanted, strict=True)):
            assert numpy.array_equal(found, right), (mode, i, found, right)
    check_order_of_functions()

    rank = hvd.rank()
    assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
    assert hvd.broadcast_([tf.Variable(rank)], 2)[0] == 2
    with pytest.raises(gradsum.Error, match="rank 0 submitted number .* but rank 1 as"):
        hvd.allreduce(tf.zeros([rank + 1]))
    with pytest.raises(NotImplementedError, match="tensors of string"):
        hvd.broadcast("text", 0)
    assert hvd.allreduce(rank, op=hvd.Sum) == 3
