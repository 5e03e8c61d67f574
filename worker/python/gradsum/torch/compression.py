"""Narrower types for gradients on their way through the network."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What compress() returns is summed element by element, and then given to decompress()."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        narrows = self._dtype is not None and tensor.is_floating_point()
        return tensor.to(self._dtype) if narrows else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor.to(context)


class Compression:
    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
