"""Gives the library a tensor as contiguous memory of a type that it knows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsum._library import Dtype, Op

_DTYPES = {
    torch.float32: Dtype.F32,
    torch.float16: Dtype.F16,
    torch.bfloat16: Dtype.BF16,
    torch.float64: Dtype.F64,
    torch.int32: Dtype.I32,
    torch.int64: Dtype.I64,
    torch.uint8: Dtype.U8,
}
_WIDENED = {
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}

# One tensor that holds a block for each rank, or a tensor for each rank.
Blocks = Tensor | Sequence[Tensor]
Scale = float | Tensor | None


class Buffer:
    """Tensors laid end to end: the tensor's own memory where that will do, and otherwise a copy."""

    def __init__(
        self, blocks: Blocks, *, reads: bool, reduces: bool = False, scale: Scale = None
    ) -> None:
        tensors = [blocks] if isinstance(blocks, Tensor) else blocks
        for tensor in tensors:
            check_supported(tensor)
        # As with other backends, autograd is not to notice the writes.
        self._tensors = [tensor.data for tensor in tensors]
        first = self._tensors[0]
        dtype = _WIDENED.get(first.dtype, first.dtype) if reduces else first.dtype
        is_plain = first.is_contiguous() and not first.is_conj() and not first.is_neg()
        self.is_copy = len(tensors) > 1 or dtype != first.dtype or not is_plain or scale is not None
        self.memory = first
        if self.is_copy:
            self.memory = first.new_empty(sum(each.numel() for each in tensors), dtype=dtype)
            for block, tensor in self._pairs() if reads else ():
                block.copy_(tensor)
        if scale is not None:
            self.memory.mul_(scale)
        self.pointer = self.memory.data_ptr()
        # Types that the library lacks travel as their real parts, or as bytes.
        real = dtype.to_real() if dtype.is_complex else dtype
        self.dtype = _DTYPES.get(real, Dtype.U8)
        self.units = dtype.itemsize // (real.itemsize if real in _DTYPES else 1)  # in an element
        self.count = self.memory.numel() * self.units

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        blocks = self.memory.split_with_sizes([tensor.numel() for tensor in self._tensors])
        pairs = zip(blocks, self._tensors, strict=True)
        return [(block.view(tensor.shape), tensor) for block, tensor in pairs]

    def write_back(self) -> None:
        with torch.inference_mode():
            for block, tensor in self._pairs():
                # An expanded dimension has one place in memory, which copy_() will not write twice.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor[once].copy_(block[once])

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        with torch.inference_mode():
            for tensor in self.memory, *self._tensors:
                tensor.record_stream(stream)


def check_supported(tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"this operation does not take tensors of layout {tensor.layout}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"gradsum does not support tensors on {tensor.device}")


def reduction_of(op: Op, dtype: torch.dtype) -> Op:
    """The library's operation that does `op` to a Buffer of that type."""
    if dtype == torch.bool and op != Op.MEAN:
        return Op.MAX if op == Op.SUM else op
    if dtype in _DTYPES or dtype in _WIDENED or (dtype.is_complex and op in (Op.SUM, Op.MEAN)):
        return op
    raise NotImplementedError(f"gradsum does not support the {op.name} of {dtype}")
