"""Starts the library's operations on eager tensors, which it reads and writes where they lie.

TensorFlow's tensors may share their memory, so every result goes into a new one.
"""

import ctypes
import itertools
import math
from collections.abc import Sequence

import tensorflow as tf

from gradsum import _host
from gradsum._group import Group, Operation
from gradsum._library import MEMORY_CUDA, WIRES, Dtype, Op
from gradsum._negotiation import Started, Waitable

_DTYPES = {
    tf.float32: Dtype.F32,
    tf.float16: Dtype.F16,
    tf.bfloat16: Dtype.BF16,
    tf.float64: Dtype.F64,
    tf.int32: Dtype.I32,
    tf.int64: Dtype.I64,
    tf.uint8: Dtype.U8,
}
_DLPACK_CPU, _DLPACK_CUDA = 1, 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """Its first fields. TensorFlow's are always contiguous, and have no offset."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int))


class Memory:
    """Keeps a tensor's memory alive. For a GPU, TensorFlow first waits for the work that it has
    enqueued, so the library needs no stream."""

    def __init__(self, tensor: tf.Tensor) -> None:
        self._capsule = tf.experimental.dlpack.to_dlpack(tensor)
        described = _DLTensor.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        if described.device_type not in (_DLPACK_CPU, _DLPACK_CUDA):
            raise NotImplementedError(f"gradsum does not support tensors on {tensor.device}")
        self.pointer: int = described.data or 0
        self.is_cuda = described.device_type == _DLPACK_CUDA
        self.shape: list[int] = tensor.shape.as_list()
        self.bytes: int = math.prod(self.shape) * tensor.dtype.size
        self.row_bytes: int = math.prod(self.shape[1:]) * tensor.dtype.size


def check_supported(dtype: tf.DType, op: Op | None = None) -> None:
    is_plain = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
    if not is_plain or (dtype.is_floating and dtype not in _DTYPES):
        raise NotImplementedError(f"gradsum does not support tensors of {dtype.name}")
    is_sum = op in (Op.SUM, Op.MEAN)
    if op is not None and (dtype.is_bool or dtype == tf.uint64 or dtype.is_complex > is_sum):
        raise NotImplementedError(f"gradsum does not support the {op.name} of {dtype.name}")


def _empty(like: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    with tf.device(like.backing_device):
        if like.dtype.is_floating:
            return tf.raw_ops.Empty(shape=tf.constant(shape, tf.int32), dtype=like.dtype)
        # The kernel above lacks some types. Unlike tf.zeros(), this one never returns a constant.
        return tf.raw_ops.Fill(dims=tf.constant(shape, tf.int32), value=tf.zeros([], like.dtype))


def _start(
    group: Group,
    kind: str,
    *arguments: object,
    held: Sequence[Memory],
    shape: Sequence[int] = (),
    priority: int = 0,
    wire: str = "exact",
) -> Operation:
    options = _host.options_for(shape, priority)
    options.wire = WIRES.index(wire)
    if held[0].is_cuda:
        options.memory = MEMORY_CUDA
    return group.start(kind, *arguments, options=options, buffers=held)


def allreduce(
    group: Group,
    tensor: tf.Tensor,
    op: Op,
    name: str | None = None,
    priority: int = 0,
    wire: str = "exact",
) -> Started:
    """With a name it is a push_pull, which ranks may submit in any order."""
    dtype = tensor.dtype
    if dtype.is_integer and op == Op.MEAN:  # Horovod rounds towards zero, and the library down
        total = allreduce(group, tf.cast(tensor, tf.int64), Op.SUM, name, priority)
        return Started(
            total.transfers, lambda: tf.cast(tf.truncatediv(total.finish(), group.size), dtype)
        )
    if dtype.real_dtype not in _DTYPES:
        wide = allreduce(group, tf.cast(tensor, tf.int64), op, name, priority)
        return Started(wide.transfers, lambda: tf.cast(wide.finish(), dtype))
    output = _empty(tensor, tensor.shape.as_list())
    source, target = held = Memory(tensor), Memory(output)
    if not source.bytes:  # it has no pointer from which the library could tell its GPU
        return Started(finish=lambda: output)
    kind, *named = ("allreduce",) if name is None else ("push_pull", _host.encode_name(name))
    count, element = source.bytes // dtype.real_dtype.size, _DTYPES[dtype.real_dtype]
    wire = wire if dtype == tf.float32 and op in (Op.SUM, Op.MEAN) else "exact"
    arguments = *named, source.pointer, target.pointer, count, element, op
    operation = _start(
        group, str(kind), *arguments, held=held, shape=source.shape, priority=priority, wire=wire
    )
    return Started([operation], lambda: output)


def broadcast(group: Group, tensor: tf.Tensor, root: int) -> Started:
    output = tensor if group.rank == root else _empty(tensor, tensor.shape.as_list())
    both = Memory(output)
    arguments = both.pointer, both.bytes, Dtype.U8, root
    transfers = [_start(group, "broadcast", *arguments, held=[both])] if both.bytes else []
    return Started(transfers, lambda: output)


def allgather(group: Group, rows: tf.Tensor, counts: Sequence[int]) -> Started:
    """`counts` has each rank's number of rows."""
    if len(set(counts)) > 1:
        likes = [rows if count == len(rows) else _empty_rows(rows, count) for count in counts]
        parts = [broadcast(group, like, root) for root, like in enumerate(likes)]
        return Started(transfers_of(parts), lambda: tf.concat([p.finish() for p in parts], 0))
    output = _empty_rows(rows, sum(counts))
    source, target = held = Memory(rows), Memory(output)
    arguments = source.pointer, target.pointer, source.bytes, Dtype.U8
    transfers = [_start(group, "allgather", *arguments, held=held)] if source.bytes else []
    return Started(transfers, lambda: output)


def _empty_rows(like: tf.Tensor, count: int) -> tf.Tensor:
    return _empty(like, [count, *like.shape.as_list()[1:]])


def all_to_all(
    group: Group, rows: tf.Tensor, sent: Sequence[int], received: Sequence[int]
) -> Started:
    output = _empty_rows(rows, sum(received))
    source, target = held = Memory(rows), Memory(output)
    array = ctypes.c_uint64 * group.size
    out, back = (array(*(count * source.row_bytes for count in side)) for side in (sent, received))
    arguments = source.pointer, out, target.pointer, back, Dtype.U8
    return Started([_start(group, "all_to_all_uneven", *arguments, held=held)], lambda: output)


def reduce_scatter(group: Group, tensor: tf.Tensor, op: Op, wire: str) -> Started:
    """The first ranks get a row more than the others, if the rows do not divide evenly."""
    each, extra = divmod(len(tensor), group.size)
    first, count = each * group.rank + min(group.rank, extra), each + (group.rank < extra)
    if extra or not tensor.dtype.is_floating or not tensor.shape.num_elements():
        whole = allreduce(group, tensor, op, wire=wire)
        return Started(whole.transfers, lambda: whole.finish()[first : first + count])
    output = _empty_rows(tensor, count)
    source, target = held = Memory(tensor), Memory(output)
    arguments = source.pointer, target.pointer, math.prod(target.shape), _DTYPES[tensor.dtype], op
    wire = wire if tensor.dtype == tf.float32 else "exact"
    operation = _start(group, "reduce_scatter", *arguments, held=held, wire=wire)
    return Started([operation], lambda: output)


def transfers_of(parts: Sequence[Started]) -> list[Waitable]:
    return list(itertools.chain.from_iterable(part.transfers for part in parts))


def together(parts: Sequence[Started]) -> Started:
    """Its result is the list of theirs."""
    return Started(transfers_of(parts), lambda: [part.finish() for part in parts])
