"""Operations on tensors: gives the library contiguous memory of a type that it knows, and puts
results back where the caller wants them."""

import ctypes
import hashlib
import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsum._job import Job
from gradsum._library import MAX_NAME_BYTES, MEMORY_CUDA, MEMORY_HOST, WIRES, Dtype, Op, Options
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


class Transfer:
    """An operation in flight. Its outputs are valid after wait(), which any thread may call."""

    def __init__(
        self,
        job: Job,
        name: str,
        *arguments: object,
        source: _Buffer | None = None,
        target: _Buffer | None = None,
        priority: int = 0,
        wire: Wire = EXACT,
    ) -> None:
        buffer = source or target
        self.name = name
        self.device = buffer.memory.device if buffer else torch.device("cpu")
        self.earlier: list[Transfer] = []  # those that must end before this one does
        self._copy = target if target and target.is_copy else None
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None
        self._copied: torch.Event | torch.cuda.Event | None = None
        options = Options(ctypes.sizeof(Options), priority, MEMORY_HOST)
        options.wire = WIRES.index(wire.name)
        options.use_count = wire.next_use_count(job, is_named=name == "push_pull")
        if self.device.type == "cuda":
            self._stream = torch.cuda.current_stream(self.device)
            options.memory, options.stream = MEMORY_CUDA, self._stream.cuda_stream
        # An empty tensor has no pointer from which the library could tell its GPU.
        with torch.cuda.device(self.device if self._stream else -1):
            self._operation = job.start(name, *arguments, options=options, buffers=(source, target))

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


def _check_supported(tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"gradsum does not support tensors of layout {tensor.layout}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"gradsum does not support tensors on {tensor.device}")


def _check_blocks(name: str, blocks: Blocks, one: Tensor, size: int) -> None:
    """`blocks` must have room for `size` tensors like `one`."""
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
    job: Job,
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
    call = ("allreduce",) if name is None else ("push_pull", _encode(name))
    arguments = (*call[1:], source.pointer, target.pointer, source.count, source.dtype, op)
    wire = _suitable(wire, source, op)
    return Transfer(
        job, call[0], *arguments, source=source, target=target, priority=priority, wire=wire
    )


def reduce(job: Job, tensor: Tensor, op: Op, root: int, wire: Wire) -> Transfer:
    op = _reduction(op, tensor.dtype)
    both = _Buffer(tensor, reads=True, reduces=True)
    arguments = (both.pointer, both.pointer, both.count, both.dtype, op, root)
    target = both if job.rank == root else None
    wire = _suitable(wire, both, op)
    return Transfer(job, "reduce", *arguments, source=both, target=target, wire=wire)


def reduce_scatter(job: Job, blocks: Blocks, output: Tensor, op: Op, wire: Wire) -> Transfer:
    _check_blocks("reduce_scatter", blocks, output, job.size)
    op = _reduction(op, output.dtype)
    source = _Buffer(blocks, reads=True, reduces=True)
    target = _Buffer(output, reads=False, reduces=True)
    arguments = (source.pointer, target.pointer, target.count, target.dtype, op)
    wire = _suitable(wire, source, op)
    return Transfer(job, "reduce_scatter", *arguments, source=source, target=target, wire=wire)


def broadcast(job: Job, tensor: Tensor, root: int) -> Transfer:
    both = _Buffer(tensor, reads=job.rank == root)
    arguments = (both.pointer, both.count, both.dtype, root)
    target = None if job.rank == root else both
    return Transfer(job, "broadcast", *arguments, source=both, target=target)


def allgather(job: Job, tensor: Tensor, blocks: Blocks) -> Transfer:
    _check_blocks("allgather", blocks, tensor, job.size)
    source, target = _Buffer(tensor, reads=True), _Buffer(blocks, reads=False)
    arguments = (source.pointer, target.pointer, source.count, source.dtype)
    return Transfer(job, "allgather", *arguments, source=source, target=target)


def gather(job: Job, tensor: Tensor, blocks: Blocks, root: int) -> Transfer:
    source, target = _Buffer(tensor, reads=True), None
    if job.rank == root:
        _check_blocks("gather", blocks, tensor, job.size)
        target = _Buffer(blocks, reads=False)
    arguments = (source.pointer, target and target.pointer, source.count, source.dtype, root)
    return Transfer(job, "gather", *arguments, source=source, target=target)


def scatter(job: Job, blocks: Blocks, output: Tensor, root: int) -> Transfer:
    source, target = None, _Buffer(output, reads=False)
    if job.rank == root:
        _check_blocks("scatter", blocks, output, job.size)
        source = _Buffer(blocks, reads=True)
    arguments = (source and source.pointer, target.pointer, target.count, target.dtype, root)
    return Transfer(job, "scatter", *arguments, source=source, target=target)


def barrier(job: Job) -> Transfer:
    return Transfer(job, "barrier")
