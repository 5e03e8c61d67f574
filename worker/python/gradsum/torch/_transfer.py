"""Operations on tensors: gives the library contiguous memory of a type that it knows, and puts
results back where the caller wants them."""

import ctypes
import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsum._group import Group, Operation
from gradsum._library import (
    MAX_NAME_BYTES,
    MEMORY_CUDA,
    MEMORY_HOST,
    WIRES,
    Dtype,
    Error,
    Op,
    Options,
)
from gradsum.torch import _callbacks
from gradsum.torch.compression import EXACT, Wire

_DTYPES = {
    torch.float32: Dtype.F32,
    torch.float16: Dtype.F16,
    torch.bfloat16: Dtype.BF16,
    torch.float64: Dtype.F64,
    torch.int32: Dtype.I32,
    torch.int64: Dtype.I64,
    torch.uint8: Dtype.U8,
}
_WIDENED = {torch.int8: torch.int32, torch.int16: torch.int32}

# One tensor that holds a block for each rank, or a tensor for each rank.
Blocks = Tensor | Sequence[Tensor]


class _Buffer:
    """Tensors laid end to end: the tensor's own memory where that will do, and otherwise a copy."""

    def __init__(self, blocks: Blocks, *, reads: bool, reduces: bool = False) -> None:
        tensors = [blocks] if isinstance(blocks, Tensor) else blocks
        for tensor in tensors:
            _check_supported(tensor)
        # As with other backends, autograd is not to notice the writes.
        self._tensors = [tensor.data for tensor in tensors]
        first = self._tensors[0]
        dtype = _WIDENED.get(first.dtype, first.dtype) if reduces else first.dtype
        is_plain = first.is_contiguous() and not first.is_conj() and not first.is_neg()
        self.is_copy = len(tensors) > 1 or dtype != first.dtype or not is_plain
        self.memory = first
        if self.is_copy:
            self.memory = first.new_empty((len(tensors), *first.shape), dtype=dtype)
            for block, tensor in zip(self.memory, self._tensors if reads else (), strict=False):
                block.copy_(tensor.reshape(first.shape))
        self.pointer = self.memory.data_ptr()
        # Types that the library lacks travel as their real parts, or as bytes.
        real = dtype.to_real() if dtype.is_complex else dtype
        self.dtype = _DTYPES.get(real, Dtype.U8)
        self.count = self.memory.nbytes // (real.itemsize if real in _DTYPES else 1)

    def write_back(self) -> None:
        with torch.inference_mode():
            for block, tensor in zip(self.memory, self._tensors, strict=True):
                # An expanded dimension has one place in memory, which copy_() will not write twice.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(block.view(tensor.shape)[once])


@dataclass
class _Call:
    """One of gradsum.h's operations. A buffer that this rank does not use is None."""

    kind: str
    shape: Sequence[int] = ()  # what ranks must give alike
    source: _Buffer | None = None
    target: _Buffer | None = None
    op: Op | None = None
    root: int | None = None
    name: str | None = None
    priority: int = 0
    wire: Wire = EXACT

    @property
    def block(self) -> _Buffer | None:
        """The buffer that holds one rank's elements."""
        return self.target if self.kind in ("scatter", "reduce_scatter") else self.source

    def arguments(self) -> list[object]:
        if not self.block:
            return []
        sides = [self.source] if self.kind == "broadcast" else [self.source, self.target]
        name = [] if self.name is None else [_encode(self.name)]
        rest = [each for each in (self.op, self.root) if each is not None]
        pointers = [side and side.pointer for side in sides]
        return [*name, *pointers, self.block.count, self.block.dtype, *rest]


class Transfer:
    """An operation in flight. Its outputs are valid after wait(), which any thread may call."""

    def __init__(self, group: Group, call: _Call) -> None:
        self.name = call.kind
        self.device = call.block.memory.device if call.block else torch.device("cpu")
        self.earlier: list[Transfer] = []  # those that must end before this one does
        self._copy = call.target if call.target and call.target.is_copy else None
        self._lock = threading.Lock()
        self._stream = (
            torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        )
        self._copied: torch.Event | torch.cuda.Event | None = None
        self._operation: Operation
        group_name = _callbacks.running_group()
        if group_name is not None and call.name is None:
            self._operation = _finish_by_name(group, call, group_name)._operation
        else:
            self._operation = self._start(group, call)

    def _start(self, group: Group, call: _Call) -> Operation:
        options = Options(ctypes.sizeof(Options), call.priority, MEMORY_HOST)
        options.wire = WIRES.index(call.wire.name)
        options.use_count = call.wire.next_use_count(group, is_named=call.name is not None)
        options.shape = (ctypes.c_int64 * len(call.shape))(*call.shape)
        options.dimensions = len(call.shape)
        if self._stream:
            options.memory, options.stream = MEMORY_CUDA, self._stream.cuda_stream
        # An empty tensor has no pointer from which the library could tell its GPU.
        with torch.cuda.device(self.device if self._stream else -1):
            return group.start(call.kind, *call.arguments(), options=options, buffers=call)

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
                with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                    self._copy.write_back()
                    self._copied = self._stream.record_event()
            elif self._copy:
                self._copy.write_back()
            self._copy = None
        if self._copied:
            torch.cuda.current_stream(self.device).wait_event(self._copied)
        return True


def _finish_by_name(group: Group, call: _Call, group_name: str) -> Transfer:
    """A callback's collective would race with the script's for its place in their order. So it
    becomes a push_pull, and ends before the next one begins."""
    block = call.block
    elements = f"{block.count} {block.dtype.name} on {block.memory.device.type}" if block else ""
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


def _contribution(group: Group, call: _Call, block: _Buffer) -> Tensor:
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


def _check_supported(tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"gradsum does not support tensors of layout {tensor.layout}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"gradsum does not support tensors on {tensor.device}")


def _check_blocks(name: str, blocks: Blocks, one: Tensor, group: Group) -> None:
    """`blocks` must have room for a tensor like `one` from each rank."""
    size = group.size
    if isinstance(blocks, Tensor):
        tensors, count = [blocks], one.numel() * size
    else:
        tensors, count = list(blocks), one.numel()
        if len(tensors) != size:
            raise ValueError(f"{name} needs {size} tensors, one for each rank, not {len(tensors)}")
    for tensor in tensors:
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


def _reduction(op: Op, dtype: torch.dtype) -> Op:
    if dtype == torch.bool and op != Op.MEAN:
        return Op.MAX if op == Op.SUM else op
    if dtype in _DTYPES or dtype in _WIDENED or (dtype.is_complex and op in (Op.SUM, Op.MEAN)):
        return op
    raise NotImplementedError(f"gradsum does not support the {op.name} of {dtype}")


def _suitable(wire: Wire, source: _Buffer, op: Op) -> Wire:
    if not isinstance(wire, Wire):
        raise TypeError(f'wire must be like gradsum.torch.Wire("bf16"), not {wire!r}')
    return wire if source.dtype == Dtype.F32 and op in (Op.SUM, Op.MEAN) else EXACT


def _encode(name: str) -> bytes:
    encoded = name.encode()
    if len(encoded) <= MAX_NAME_BYTES:
        return encoded
    digest = hashlib.sha256(encoded).hexdigest().encode()
    return encoded[: MAX_NAME_BYTES - len(digest)].decode(errors="ignore").encode() + digest


def allreduce(
    group: Group,
    tensor: Tensor,
    output: Tensor,
    op: Op,
    name: str | None = None,
    priority: int = 0,
    wire: Wire = EXACT,
) -> Transfer:
    """With a name it is a push_pull, which ranks may submit in any order."""
    op = _reduction(op, tensor.dtype)
    source = _Buffer(tensor, reads=True, reduces=True)
    target = source if output is tensor else _Buffer(output, reads=False, reduces=True)
    kind, wire = "allreduce" if name is None else "push_pull", _suitable(wire, source, op)
    call = _Call(kind, _shape(tensor), source, target, op, None, name, priority, wire)
    return Transfer(group, call)


def reduce(group: Group, tensor: Tensor, op: Op, root: int, wire: Wire) -> Transfer:
    op = _reduction(op, tensor.dtype)
    both = _Buffer(tensor, reads=True, reduces=True)
    target, wire = both if group.rank == root else None, _suitable(wire, both, op)
    return Transfer(group, _Call("reduce", _shape(tensor), both, target, op, root, wire=wire))


def reduce_scatter(group: Group, blocks: Blocks, output: Tensor, op: Op, wire: Wire) -> Transfer:
    _check_blocks("reduce_scatter", blocks, output, group)
    op = _reduction(op, output.dtype)
    source = _Buffer(blocks, reads=True, reduces=True)
    target = _Buffer(output, reads=False, reduces=True)
    shape, wire = _shape(output, blocks), _suitable(wire, source, op)
    return Transfer(group, _Call("reduce_scatter", shape, source, target, op, wire=wire))


def broadcast(group: Group, tensor: Tensor, root: int, *, any_shape: bool = False) -> Transfer:
    both = _Buffer(tensor, reads=group.rank == root)
    shape, target = [] if any_shape else _shape(tensor), None if group.rank == root else both
    return Transfer(group, _Call("broadcast", shape, both, target, root=root))


def allgather(group: Group, tensor: Tensor, blocks: Blocks) -> Transfer:
    _check_blocks("allgather", blocks, tensor, group)
    source, target = _Buffer(tensor, reads=True), _Buffer(blocks, reads=False)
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
    source, target = _Buffer(tensor, reads=True), None
    if group.rank == root:
        _check_blocks("gather", blocks, tensor, group)
        target = _Buffer(blocks, reads=False)
    return Transfer(group, _Call("gather", _shape(tensor), source, target, root=root))


def scatter(group: Group, blocks: Blocks, output: Tensor, root: int) -> Transfer:
    source, target = None, _Buffer(output, reads=False)
    if group.rank == root:
        _check_blocks("scatter", blocks, output, group)
        source = _Buffer(blocks, reads=True)
    return Transfer(group, _Call("scatter", _shape(output), source, target, root=root))


def barrier(group: Group) -> Transfer:
    return Transfer(group, _Call("barrier"))
