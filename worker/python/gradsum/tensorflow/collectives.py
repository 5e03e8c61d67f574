"""Horovod's collectives, and BytePS's push_pull. They work in eager mode and in graphs.

They are differentiable, with Horovod's scaling: a broadcast and an allgather pass back the mean of
the ranks' gradients, and a reducescatter leaves out the division by their number. Every rank must
then compute that gradient. The arguments that name a device or a scope have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradsum._library import Op
from gradsum._process_sets import ProcessSet, global_process_set, group_of, position_of
from gradsum._reductions import Average, Max, Min, Product, Reduction, Sum, chosen
from gradsum.tensorflow import _graph, _operations, _transfer
from gradsum.tensorflow._averaging import weights
from gradsum.tensorflow._graph import unconverted
from gradsum.tensorflow.compression import Compression, Compressor, wire_of
from gradsum.tensorflow.job import rank_op, size_op

Tensors = list[tf.Tensor]


def _checked(values: Sequence[Any], op: Op | None = None) -> Tensors:
    tensors = [tf.convert_to_tensor(value) for value in values]
    for tensor in tensors:
        _transfer.check_supported(tensor.dtype, op)
    return tensors


def _library_op(op: Reduction) -> Op:
    if not isinstance(op, Op):
        raise NotImplementedError("gradsum has Adasum only for PyTorch; use op=Average")
    return op


def _differentiable(
    forward: Callable[..., tuple[Tensors, Callable[[Tensors], Tensors]]], tensors: Tensors
) -> Tensors:
    """`forward` returns its outputs, and the function for the gradients of its inputs."""

    def call(*inputs: tf.Tensor) -> Any:
        outputs, backward = forward(*inputs)
        return outputs, unconverted(lambda *gradients: backward(_checked(gradients)))

    return list(tf.custom_gradient(unconverted(call))(*tensors)) if tensors else []


def _shaped(outputs: Tensors, likes: Tensors, *, keeps_rows: bool = True) -> Tensors:
    for output, like in zip(outputs, likes, strict=True):
        if like.shape.rank is not None:
            output.set_shape(like.shape if keeps_rows else [None, *like.shape[1:]])
    return outputs


def scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    if factor == 1:
        return tensor
    if tensor.dtype.is_integer:
        return tf.cast(tf.cast(tensor, tf.float64) * factor, tensor.dtype)
    return tensor * factor


def _compressed(
    reduce: Callable[[Tensors, str], Tensors],
    tensors: Tensors,
    compression: Compressor,
    factors: tuple[float, float],
) -> Tensors:
    pairs = [compression.compress(scaled(tensor, factors[0])) for tensor in tensors]
    outputs = reduce([sent for sent, _ in pairs], wire_of(compression))
    return [
        scaled(compression.decompress(output, context), factors[1])
        for output, (_, context) in zip(outputs, pairs, strict=True)
    ]


# ---- Allreduce ----


def _allreduce(
    tensors: Tensors, op: Op, among: ProcessSet, name: str | None = None, wire: str = "exact"
) -> Tensors:
    def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
        return _operations.allreduce(group_of(among), name, inputs, op, wire)

    def forward(*inputs: tf.Tensor) -> Any:
        outputs = _shaped(_graph.perform(start, inputs, [t.dtype for t in inputs], name), tensors)

        def backward(gradients: Tensors) -> Tensors:
            if op not in (Min, Max, Product):
                return _allreduce(gradients, op, among, wire=wire)
            slope = _slope_of_product if op == Product else _slope_of_extreme
            triples = zip(_allreduce(gradients, Sum, among), inputs, outputs, strict=True)
            return [total * slope(own, output, among) for total, own, output in triples]

        return outputs, backward

    return _differentiable(forward, tensors)


def _slope_of_extreme(tensor: tf.Tensor, output: tf.Tensor, among: ProcessSet) -> tf.Tensor:
    """The gradient goes to the ranks that hold the minimum or maximum, in equal parts."""
    holds = tf.cast(tf.equal(tensor, output), tensor.dtype)
    return holds / _allreduce([holds], Sum, among)[0]


def _slope_of_product(tensor: tf.Tensor, _: tf.Tensor, among: ProcessSet) -> tf.Tensor:
    """The product of the other ranks' values, with no division by zero."""
    is_zero = tf.cast(tf.equal(tensor, 0), tensor.dtype)
    others_lack_zero = tf.equal(_allreduce([is_zero], Sum, among)[0], is_zero)
    factor = tensor + is_zero
    return (
        _allreduce([factor], Product, among)[0] / factor * tf.cast(others_lack_zero, factor.dtype)
    )


@unconverted
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    how, factors = _library_op(chosen(average, op)), (prescale_factor, postscale_factor)
    sparse = [each for each in tensors if isinstance(each, tf.IndexedSlices)]
    if sparse and how not in (Average, Sum):
        raise NotImplementedError(f"gradsum does not support the {how.name} of IndexedSlices")
    weights.script_reduces_slices |= bool(sparse)
    dense = _checked([each for each in tensors if not isinstance(each, tf.IndexedSlices)], how)
    reduced = iter(
        _compressed(
            lambda sent, wire: _allreduce(sent, how, process_set, name, wire),
            dense,
            compression,
            factors,
        )
    )
    parts = [part for each in sparse for part in (each.values, each.indices)]
    gathered = iter(grouped_allgather(parts, name and f"{name}_slices", process_set=process_set))

    def slices(own: tf.IndexedSlices) -> tf.IndexedSlices:
        values = scaled(next(gathered), prescale_factor * postscale_factor)
        if how == Average:
            values /= tf.cast(size_op(process_set.process_set_id or 0), values.dtype)
        return tf.IndexedSlices(values, next(gathered), own.dense_shape)

    return [slices(t) if isinstance(t, tf.IndexedSlices) else next(reduced) for t in tensors]


@unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Returns the reduction over all ranks, by default the mean. That of IndexedSlices has every
    rank's slices."""
    options = compression, op, prescale_factor, postscale_factor, process_set
    return grouped_allreduce([tensor], average, "", "", *options, name=name)[0]


@unconverted
def push_pull(
    tensor: Any,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = Compression.none,
    op: Reduction | None = None,
    enable_async: bool = False,
) -> tf.Tensor:
    """Returns the mean or the sum over all ranks, as a dense tensor."""
    if enable_async:
        raise ValueError("gradsum.tensorflow has no asynchronous training; drop enable_async")
    return allreduce(tf.convert_to_tensor(tensor), average, compression=compression, op=op)


# ---- Allgather ----


@unconverted
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
        rows = [each if each.shape.rank else each[None] for each in inputs]
        return _operations.allgather(group_of(process_set), name, rows)

    def forward(*inputs: tf.Tensor) -> Any:
        dtypes = [each.dtype for each in inputs] + [tf.int64] * len(inputs)
        results = _graph.perform(start, inputs, dtypes, name)
        outputs, offsets = results[: len(inputs)], results[len(inputs) :]

        def own_part(mean: tf.Tensor, own: tf.Tensor, offset: tf.Tensor) -> tf.Tensor | None:
            rows = tf.concat([tf.shape(own, tf.int64), [1]], 0)[0]
            first = tf.reshape(offset, [])
            return tf.reshape(mean[first : first + rows], tf.shape(own))

        def backward(gradients: Tensors) -> Tensors:
            means = _allreduce(gradients, Average, process_set)
            return list(map(own_part, means, inputs, offsets))

        return _shaped(outputs, list(inputs), keeps_rows=False), backward

    return _differentiable(forward, _checked(tensors))


@unconverted
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Joins all ranks' tensors along the first dimension, in which alone they may differ."""
    return grouped_allgather([tensor], name, process_set=process_set)[0]


# ---- Broadcast ----


@unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    scope: str = "",
) -> tf.Tensor:
    """Returns the root's tensor."""

    def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
        root = position_of(root_rank, process_set)
        return _operations.broadcast(group_of(process_set), name, inputs, root)

    def backward(gradients: Tensors) -> Tensors:
        [mean] = _allreduce(gradients, Average, process_set)
        return [tf.where(tf.equal(rank_op(), root_rank), mean, tf.zeros_like(mean))]

    def forward(own: tf.Tensor) -> Any:
        outputs = _graph.perform(start, [own], [own.dtype], name or None)
        return _shaped([tf.identity(outputs[0])], [own]), backward

    return _differentiable(forward, _checked([tensor]))[0]


# ---- All-to-all ----


@unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, or equally many to each. With `splits`, it returns the
    output and the number of its rows that came from each rank."""
    counts = tf.zeros([0], tf.int64) if splits is None else tf.convert_to_tensor(splits)
    if not counts.dtype.is_integer:
        raise ValueError(f"alltoall's splits must be integers, not {counts.dtype.name}")

    def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
        return _operations.alltoall(group_of(process_set), name, *inputs)

    def forward(own: tf.Tensor, counts: tf.Tensor) -> Any:
        output, received = _graph.perform(start, [own, counts], [own.dtype, tf.int64], name)
        received.set_shape([None])

        def backward(gradients: Tensors) -> list[tf.Tensor | None]:
            back, _ = alltoall(gradients[0], received, process_set=process_set)
            return [tf.concat([back, tf.zeros_like(own[tf.shape(back)[0] :])], 0), None]

        return [*_shaped([output], [own], keeps_rows=False), received], backward

    output, received = _differentiable(forward, [*_checked([tensor]), tf.cast(counts, tf.int64)])
    return output if splits is None else (output, tf.cast(received, tf.int32))


# ---- Reduce-scatter ----


@unconverted
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> Tensors:
    if op not in (Average, Sum):
        raise ValueError(f"reducescatter's op is Average or Sum, not {op!r}")
    how = _library_op(op)

    def backward(gradients: Tensors) -> Tensors:
        factor = size_op(process_set.process_set_id or 0) if op == Sum else 1
        parts = [each * tf.cast(factor, each.dtype) for each in gradients]
        return grouped_allgather(parts, process_set=process_set)

    def reduce(sent: Tensors, wire: str) -> Tensors:
        def start(name: str | None, *inputs: tf.Tensor) -> _graph.Pending:
            return _operations.reducescatter(group_of(process_set), name, inputs, how, wire)

        def forward(*inputs: tf.Tensor) -> Any:
            outputs = _graph.perform(start, inputs, [each.dtype for each in inputs], name)
            return _shaped(outputs, sent, keeps_rows=False), backward

        return _differentiable(forward, sent)

    factors = prescale_factor, postscale_factor
    return _compressed(reduce, _checked(tensors, how), compression, factors)


@unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = Compression.none,
    op: Reduction = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Returns this rank's rows of the reduction."""
    options = compression, op, process_set, prescale_factor, postscale_factor, name
    return grouped_reducescatter([tensor], "", *options)[0]
