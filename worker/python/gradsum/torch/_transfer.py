"""Starts the library's operations on tensors, and puts results where the caller wants them."""

import contextlib
import ctypes
import functools
import hashlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsum._group import Group, Operation
from gradsum._host import encode_name
from gradsum._library import (
    ANY_SOURCE,
    MEMORY_CUDA,
    MEMORY_HOST,
    WIRES,
    Dtype,
    Error,
    Op,
    Options,
)
from gradsum._tasks import threads
from gradsum.torch import _callbacks
from gradsum.torch._buffer import Blocks, Buffer, Scale, reduction_of
from gradsum.torch._feedback import Message
from gradsum.torch.compression import EXACT, Wire

_CALLBACK_TAG = -(2**63)


@dataclass
class _Call:
    """One of gradsum.h's operations. A buffer that this rank does not use is None."""

    kind: str
    shape: Sequence[int] = ()  # what ranks must give alike
    source: Buffer | None = None
    target: Buffer | None = None
    op: Op | None = None
    root: int | None = None
    name: str | None = None
    priority: int = 0
    wire: Wire = EXACT
    tag: int | None = None  # of a message, whose peer is `root`
    sender: ctypes.c_int | None = None  # which a recv fills in
    counts: Sequence[list[int]] = ()  # of an all-to-all's input and output blocks, in elements

    @property
    def block(self) -> Buffer | None:
        """The buffer that holds one rank's elements."""
        return self.target if self.kind in ("scatter", "reduce_scatter", "recv") else self.source

    def arguments(self) -> list[object]:
        if not self.block:
            return []
        if self.counts and self.source and self.target:
            units, array = self.block.units, ctypes.c_uint64 * len(self.counts[0])
            sent, received = (array(*(count * units for count in side)) for side in self.counts)
            return [self.source.pointer, sent, self.target.pointer, received, self.block.dtype]
        has_one = self.kind in ("broadcast", "send", "recv")
        sides = [self.block] if has_one else [self.source, self.target]
        name = [] if self.name is None else [encode_name(self.name)]
        rest = [each for each in (self.op, self.root, self.tag, self.sender) if each is not None]
        pointers = [side and side.pointer for side in sides]
        return [*name, *pointers, self.block.count, self.block.dtype, *rest]


class Transfer:
    """An operation in flight. Its outputs are valid after wait(), which any thread may call."""

    def __init__(self, group: Group, call: _Call) -> None:
        self.name = call.kind.removesuffix("_uneven")
        self._sender = call.sender
        self.device = call.block.memory.device if call.block else torch.device("cpu")
        self.earlier: list[Transfer] = []  # those that must end before this one does
        self._copy = call.target if call.target and call.target.is_copy else None
        self._lock = threading.Lock()
        self._stream = (
            torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        )
        self._call = call
        self._ready: torch.Event | torch.cuda.Event | None = None  # at which the outputs are valid
        # It is set once there is no more to wait for on the host. A send holds the host, or a slow
        # receiver would make it pin ever more memory.
        self._settled = threading.Event() if self._stream and call.tag is None else None
        self._tasks: set[str] = set()  # that have been started to set it
        self._operation: Operation
        group_name = _callbacks.running_group()
        if group_name is not None and call.name is None and call.tag is None:
            self._operation = _finish_by_name(group, call, group_name)._operation
        else:
            self._operation = self._start(group, call)

    def _start(self, group: Group, call: _Call) -> Operation:
        options = Options(ctypes.sizeof(Options), call.priority, MEMORY_HOST)
        options.wire = WIRES.index(call.wire.name)
        options.use_count = call.wire.next_use_count(group, is_named=call.name is not None)
        if isinstance(call.source, Message):
            options.wire, options.use_count = (
                call.source.options.wire,
                call.source.options.use_count,
            )
        options.shape = (ctypes.c_int64 * len(call.shape))(*call.shape)
        options.dimensions = len(call.shape)
        if self._stream:
            options.memory, options.stream = MEMORY_CUDA, self._stream.cuda_stream
        # An empty tensor has no pointer from which the library could tell its GPU.
        with torch.cuda.device(self.device if self._stream else -1):
            return group.start(call.kind, *call.arguments(), options=options, buffers=call)

    @property
    def source(self) -> int | None:
        """For a recv that has finished, the sender's rank."""
        return None if self._sender is None else self._sender.value

    @property
    def needs_wait(self) -> bool:
        """Whether its results reach the outputs only through wait()."""
        return self._copy is not None or any(each.needs_wait for each in self.earlier)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it finished in time. If so, work on the current CUDA stream sees the outputs."""
        if not self._operation.wait(seconds):
            return False
        for transfer in self.earlier:
            transfer.wait()
        with self._lock:
            if self._copy and self._stream:
                self._hand_over(self._stream)
            elif self._copy:
                self._copy.write_back()
            self._drop_buffers()
        if self._ready:
            torch.cuda.current_stream(self.device).wait_event(self._ready)
        return True

    def order(self, seconds: float = math.inf) -> bool:
        """As wait(), but for a collective on a GPU only the current stream waits. That may stop the
        whole GPU, so it is only for a place where the script itself waits."""
        return self._settle("order", self._enqueue_wait, seconds)

    def follow(self, seconds: float = math.inf) -> bool:
        """For threads that run beside the script: as wait(), but it also ends with an order()."""
        return self._settle("follow", lambda _: self._operation.wait(), seconds)

    def _settle(
        self, way: str, task: Callable[[torch.cuda.Stream], object], seconds: float
    ) -> bool:
        """The task runs on another thread, since it heeds neither a deadline nor Ctrl-C."""
        settled, deadline = self._settled, time.monotonic() + seconds
        if not settled or self._operation.wait(0):
            return self.wait(seconds)
        stream = torch.cuda.current_stream(self.device)
        with self._lock:
            if way not in self._tasks and not settled.is_set():
                self._tasks.add(way)
                threads.run(functools.partial(_run_then_set, task, stream, settled))
        if not settled.wait(min(seconds, threading.TIMEOUT_MAX)):
            return False
        if not self._ready:
            return self.wait(max(0, deadline - time.monotonic()))
        stream.wait_event(self._ready)
        return all(getattr(each, way)(max(0, deadline - time.monotonic())) for each in self.earlier)

    def _enqueue_wait(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.device(self.device):
            if not self._operation.hold_stream(stream.cuda_stream):
                return
        with self._lock:
            if self._ready:
                return
            self._hand_over(stream)
            # PyTorch reuses freed memory at once on its own stream, which may not have waited.
            for buffer in () if stream == self._stream else (self._call.source, self._call.target):
                if buffer:
                    buffer.record_stream(stream)
            self._drop_buffers()

    def _hand_over(self, stream: torch.cuda.Stream) -> None:
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            if self._copy:
                self._copy.write_back()
            self._ready = stream.record_event()

    def _drop_buffers(self) -> None:
        """The group keeps the call until the operation has ended, which may be layers later."""
        self._copy = self._call.source = self._call.target = None


def _run_then_set(
    task: Callable[[torch.cuda.Stream], object], stream: torch.cuda.Stream, done: threading.Event
) -> None:
    with contextlib.suppress(Exception):  # each waiter meets it again in wait()
        task(stream)
    done.set()


def _joint(transfers: list[Transfer]) -> Transfer:
    """One that ends when all have."""
    last = transfers.pop()
    last.earlier = transfers
    return last


def _finish_by_name(group: Group, call: _Call, group_name: str) -> Transfer:
    """A callback's collective would race with the script's for its place in their order. So it
    becomes a push_pull, and ends before the next one begins."""
    block = call.block
    count = block.count if block and not call.counts else ""
    elements = f"{count} {block.dtype.name} on {block.memory.device.type}" if block else ""
    words = call.kind, list(call.shape), elements, call.op, call.root, call.wire.name
    description = f"in a callback of group {group_name}: {words}"
    digest = torch.tensor(list(hashlib.sha256(description.encode()).digest()), device="cpu")
    extremes = torch.stack([digest, -digest])
    transfer = allreduce(group, extremes, extremes, Op.MAX, f"callbacks of group {group_name}")
    transfer.wait()
    if not extremes[0].equal(-extremes[1]):
        raise Error(f"ranks started different collectives in a callback; this one a {words}")
    if not block:
        return transfer

    if call.counts and call.target:
        _exchange_blocks(group, block.memory, call.target.memory, call.counts).wait()
        return transfer

    whole = _contribution(group, call, block)
    op = Op.SUM if call.op is None else call.op
    transfer = allreduce(group, whole, whole, op, description, wire=call.wire)
    transfer.wait()
    if call.target:
        result = whole if block is call.source else whole.tensor_split(group.size)[group.rank]
        as_bytes(call.target.memory).copy_(as_bytes(result))
        if result.is_cuda:
            torch.cuda.current_stream(result.device).synchronize()
    return transfer


def _exchange_blocks(
    group: Group, source: Tensor, target: Tensor, counts: Sequence[list[int]]
) -> Transfer:
    """An all-to-all that is outside call order."""
    sent = enumerate(source.view(-1).split_with_sizes(counts[0]))
    received = enumerate(target.view(-1).split_with_sizes(counts[1]))
    sends = [send(group, block, peer, _CALLBACK_TAG) for peer, block in sent]
    return _joint(sends + [recv(group, block, peer, _CALLBACK_TAG) for peer, block in received])


def _contribution(group: Group, call: _Call, block: Buffer) -> Tensor:
    """This rank's term in a reduction whose result holds every rank's output."""
    if call.op is not None and call.source:
        return call.source.memory.flatten().clone()
    blocks = 1 if call.kind == "broadcast" else group.size
    whole = block.memory.new_zeros(blocks, block.memory.nbytes, dtype=torch.uint8)
    if call.kind in ("gather", "allgather"):
        whole[group.rank] = as_bytes(block.memory)
    elif call.root == group.rank and call.source:
        whole.view(-1).copy_(as_bytes(call.source.memory))
    return whole


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def _shape(one: Tensor, blocks: Blocks = ()) -> list[int]:
    """PyTorch lets the ranks' blocks differ in shape, if every rank lists them alike."""
    shapes = [] if isinstance(blocks, Tensor) else [block.shape for block in blocks]
    if len(set(shapes)) > 1:
        return [size for shape in shapes for size in (len(shape), *shape)]
    return list(one.shape) or [1]


def _are_uneven(blocks: Blocks) -> bool:
    return not isinstance(blocks, Tensor) and len({block.numel() for block in blocks}) > 1


def _check_length(name: str, blocks: Blocks, group: Group) -> None:
    if not isinstance(blocks, Tensor) and len(blocks) != group.size:
        raise ValueError(f"{name} needs {group.size} tensors, one for each rank, not {len(blocks)}")


def _check_blocks(
    name: str, blocks: Blocks, one: Tensor, group: Group, *, may_differ: bool = False
) -> None:
    """`blocks` must have room for a tensor like `one` from each rank, or at least from this one."""
    _check_length(name, blocks, group)
    for tensor in [blocks] if isinstance(blocks, Tensor) else blocks:
        count = tensor.numel() if may_differ else one.numel()
        count = one.numel() * group.size if tensor is blocks else count
        if (tensor.numel(), tensor.dtype, tensor.device) != (count, one.dtype, one.device):
            raise ValueError(
                f"{name} needs {count} elements of {one.dtype} on {one.device}, "
                f"not {tensor.numel()} of {tensor.dtype} on {tensor.device}"
            )
    if not isinstance(blocks, Tensor) and _layout(blocks[group.rank]) != _layout(one):
        raise ValueError(
            f"{name} needs this rank's tensor in the list to have the shape {list(one.shape)}, "
            f"not {list(blocks[group.rank].shape)}"
        )


def _layout(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _suitable(wire: Wire, source: Buffer, op: Op) -> Wire:
    if not isinstance(wire, Wire):
        raise TypeError(f'wire must be like gradsum.torch.Wire("bf16"), not {wire!r}')
    return wire if source.dtype == Dtype.F32 and op in (Op.SUM, Op.MEAN) else EXACT


def allreduce(
    group: Group,
    tensor: Tensor,
    output: Tensor,
    op: Op,
    name: str | None = None,
    priority: int = 0,
    wire: Wire = EXACT,
    scale: Scale = None,
) -> Transfer:
    """With a name it is a push_pull, which ranks may submit in any order. The input is multiplied
    by `scale` first."""
    op = reduction_of(op, tensor.dtype)
    source = Buffer(tensor, reads=True, reduces=True, scale=scale)
    target = source if output is tensor else Buffer(output, reads=False, reduces=True)
    kind, wire = "allreduce" if name is None else "push_pull", _suitable(wire, source, op)
    if name is None:
        wire.check_needs_no_name("a sum without a name")
    elif wire.residuals and group.size == 1:
        wire = EXACT
    elif wire.residuals:
        source = target = Message(wire.residuals, group, name, source, output)
    call = _Call(kind, _shape(tensor), source, target, op, None, name, priority, wire)
    return Transfer(group, call)


def reduce(
    group: Group, tensor: Tensor, op: Op, root: int, wire: Wire, scale: Scale = None
) -> Transfer:
    return _reduce(group, tensor, tensor, op, root, wire, scale)


def _reduce(
    group: Group, tensor: Tensor, output: Tensor, op: Op, root: int, wire: Wire, scale: Scale
) -> Transfer:
    op = reduction_of(op, tensor.dtype)
    source, target = Buffer(tensor, reads=True, reduces=True, scale=scale), None
    if group.rank == root:
        target = source if output is tensor else Buffer(output, reads=False, reduces=True)
    wire = _suitable(wire, source, op)
    return Transfer(group, _Call("reduce", _shape(tensor), source, target, op, root, wire=wire))


def reduce_scatter(
    group: Group, blocks: Blocks, output: Tensor, op: Op, wire: Wire, scale: Scale = None
) -> Transfer:
    _check_blocks("reduce_scatter", blocks, output, group, may_differ=True)
    if _are_uneven(blocks):
        each = enumerate(blocks)
        return _joint([_reduce(group, one, output, op, root, wire, scale) for root, one in each])
    op = reduction_of(op, output.dtype)
    source = Buffer(blocks, reads=True, reduces=True, scale=scale)
    target = Buffer(output, reads=False, reduces=True)
    shape, wire = _shape(output, blocks), _suitable(wire, source, op)
    return Transfer(group, _Call("reduce_scatter", shape, source, target, op, wire=wire))


def broadcast(group: Group, tensor: Tensor, root: int, *, any_shape: bool = False) -> Transfer:
    both = Buffer(tensor, reads=group.rank == root)
    shape, target = [] if any_shape else _shape(tensor), None if group.rank == root else both
    return Transfer(group, _Call("broadcast", shape, both, target, root=root))


def allgather(group: Group, tensor: Tensor, blocks: Blocks) -> Transfer:
    _check_blocks("allgather", blocks, tensor, group, may_differ=True)
    if _are_uneven(blocks):
        blocks[group.rank].data.copy_(tensor.data.reshape(blocks[group.rank].shape))
        return _joint([broadcast(group, block, root) for root, block in enumerate(blocks)])
    source, target = Buffer(tensor, reads=True), Buffer(blocks, reads=False)
    return Transfer(group, _Call("allgather", _shape(tensor, blocks), source, target))


def allgather_rows(group: Group, rows: Tensor) -> list[Tensor]:
    """Waits for each rank's tensor. They may differ in their first dimension."""
    lengths = torch.empty(group.size, dtype=torch.int64, device="cpu")
    allgather(group, lengths.new_tensor(len(rows)), lengths).wait()
    blocks = rows.new_zeros(group.size, int(lengths.max()), *rows.shape[1:])
    blocks[group.rank, : len(rows)] = rows
    allgather(group, blocks[group.rank], blocks).wait()
    return [block[:length] for block, length in zip(blocks, lengths.tolist(), strict=True)]


def allgather_bytes(group: Group, data: bytes) -> list[bytes]:
    rows = allgather_rows(group, torch.frombuffer(bytearray(data), dtype=torch.uint8))
    return [ctypes.string_at(row.data_ptr(), row.nbytes) for row in rows]


def gather(group: Group, tensor: Tensor, blocks: Blocks, root: int) -> Transfer:
    source, target = Buffer(tensor, reads=True), None
    if group.rank == root:
        _check_blocks("gather", blocks, tensor, group)
        target = Buffer(blocks, reads=False)
    return Transfer(group, _Call("gather", _shape(tensor), source, target, root=root))


def scatter(group: Group, blocks: Blocks, output: Tensor, root: int) -> Transfer:
    source, target = None, Buffer(output, reads=False)
    if group.rank == root:
        _check_blocks("scatter", blocks, output, group)
        source = Buffer(blocks, reads=True)
    return Transfer(group, _Call("scatter", _shape(output), source, target, root=root))


def _block_counts(blocks: Blocks, splits: Sequence[int], group: Group) -> list[int]:
    _check_length("all_to_all", blocks, group)
    if not isinstance(blocks, Tensor):
        return [block.numel() for block in blocks]
    rows, *row = blocks.shape or [1]
    if not splits and rows % group.size:
        raise ValueError(f"all_to_all cannot split {rows} rows evenly among {group.size} ranks")
    splits = splits or [rows // group.size] * group.size
    if len(splits) != group.size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(
            f"all_to_all cannot split {rows} rows among {group.size} ranks as {list(splits)}"
        )
    return [split * math.prod(row) for split in splits]


def all_to_all(
    group: Group,
    inputs: Blocks,
    outputs: Blocks,
    input_splits: Sequence[int] = (),
    output_splits: Sequence[int] = (),
) -> Transfer:
    """One tensor is split along its first dimension, evenly if no splits are given."""
    counts = (
        _block_counts(inputs, input_splits, group),
        _block_counts(outputs, output_splits, group),
    )
    sides = ([side] if isinstance(side, Tensor) else side for side in (inputs, outputs))
    if len(kinds := {f"{each.dtype} on {each.device}" for side in sides for each in side}) > 1:
        raise ValueError(f"all_to_all needs one kind of tensor, not {' and '.join(sorted(kinds))}")
    source, target = Buffer(inputs, reads=True), Buffer(outputs, reads=False)
    if source.memory.untyped_storage().data_ptr() == target.memory.untyped_storage().data_ptr():
        source = Buffer(source.memory.clone(), reads=True)
    return Transfer(group, _Call("all_to_all_uneven", (), source, target, counts=counts))


def send(group: Group, tensor: Tensor, peer: int, tag: int) -> Transfer:
    return Transfer(group, _Call("send", source=Buffer(tensor, reads=True), root=peer, tag=tag))


def recv(group: Group, tensor: Tensor, peer: int | None, tag: int) -> Transfer:
    """With no peer, it takes a message from any rank."""
    target, root = Buffer(tensor, reads=False), ANY_SOURCE if peer is None else peer
    return Transfer(group, _Call("recv", target=target, root=root, tag=tag, sender=ctypes.c_int()))


def barrier(group: Group) -> Transfer:
    return Transfer(group, _Call("barrier"))
